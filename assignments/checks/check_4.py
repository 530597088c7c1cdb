"""A detector of leaks, tried on models that leak in different ways and on some that do not."""

from collections.abc import Callable
from typing import Any

from assignments.checks import check, expect


def build(
    mixer: str = "attention", peek: Callable[[Any], Any] | None = None, fresh: bool = False
) -> Any:
    """With `peek`, the first mixer's input gets peek(u) added to it."""
    import torch

    import model

    init = "zero" if fresh else "plain"
    gpt = model.GPT(model.Config(257, 16, 2, [32, 16], mixer, context=32, chunk=8, init=init))
    torch.manual_seed(0)
    if peek:
        first: Any = gpt.blocks[0]
        first.mixer.register_forward_pre_hook(lambda _, x: (x[0] + peek(x[0]), *x[1:]))
    return gpt


def verdict(gpt: Any) -> bool:
    import causality

    return bool(causality.leaks(gpt))


def expect_caught(gpt: Any, kind: str) -> None:
    expect(not verdict(build()), "it calls a sound model leaky, so what it catches does not count")
    expect(verdict(gpt), f"it passes a model in which {kind}")


def next_token(u: Any) -> Any:
    return u.roll(-1, 1).index_fill(1, u.new_tensor([u.size(1) - 1]).long(), 0)


@check(2)
def passes_sound_models() -> None:
    for mixer in "attention", "gated", "titans", "hope":
        for fresh in False, True:
            expect(not verdict(build(mixer, fresh=fresh)), f"it calls our {mixer} leaky")


@check(2)
def catches_a_shifted_mask() -> None:
    expect_caught(build(peek=next_token), "each token sees the next")


def with_one_leak(place: int, seen: int) -> Any:
    """One token goes straight to one earlier position's logits, and to no others."""
    gpt = build()
    features = gpt.features

    def leaky(tokens: Any, cache: Any = None) -> Any:
        here = (tokens.new_tensor(range(tokens.size(1))) == place)[:, None]
        later = gpt.embed(tokens[:, seen : seen + 1]).sum(1, keepdim=True)
        return features(tokens, cache) + 10 * here * later

    gpt.features = leaky
    return gpt


@check(2)
def catches_a_leak_in_one_place() -> None:
    for place, seen in (0, 1), (7, 8), (18, 19), (30, 31), (3, 27):
        expect_caught(with_one_leak(place, seen), "just one position sees just one later token")


@check(2)
def catches_a_leak_between_rows() -> None:
    expect_caught(build(peek=lambda u: u.mean(0, keepdim=True)), "a row sees the others")


@check(2)
def catches_a_leak_in_a_new_model() -> None:
    expect_caught(build(peek=next_token, fresh=True), "the mixer leaks, but has not been trained")
