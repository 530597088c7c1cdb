"""Memory as a gate: attention over 16 tokens, times the sigmoid of Titans' output."""

from typing import Any

from assignments.checks import check, expect


def build(widths: tuple[int, ...] = (32,)) -> Any:
    import torch

    import model

    expect("memgate" in model.MIXERS, 'model.MIXERS has no "memgate"')
    gpt = model.GPT(model.Config(257, 16, 2, widths, "memgate", context=32, chunk=8)).double()
    torch.manual_seed(0)
    for weight in gpt.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return gpt


def mixer_and_input(memory_says: Any = None) -> tuple[Any, Any]:
    """With `memory_says`, the Titans inside gives that constant."""
    import torch

    import model

    mixer = build().blocks[0].mixer
    memories = [m for m in mixer.modules() if isinstance(m, model.Titans)]
    expect(len(memories) == 1, "the mixer must hold one Titans")
    if memory_says is not None:
        memories[0].register_forward_hook(lambda _, x, y: 0 * y.detach() + memory_says)
    return mixer, torch.randn(1, 60, 16, dtype=torch.float64, requires_grad=True)


def reach(mixer: Any, u: Any, t: int) -> list[int]:
    """The positions whose input moves the output at t."""
    import torch

    (gradient,) = torch.autograd.grad(mixer(u)[0, t].square().sum(), u)
    return (gradient[0].abs().sum(-1) > 1e-14).nonzero().flatten().tolist()


@check(3)
def the_window_is_16_tokens() -> None:
    for t in 5, 16, 50:
        seen = reach(*mixer_and_input(0), t)
        fault = f"with the memory held still, position {t} reads positions {seen}"
        expect(seen == list(range(max(0, t - 15), t + 1)), fault)


@check(2)
def the_memory_carries_what_lies_beyond() -> None:
    seen = reach(*mixer_and_input(), 50)
    expect(0 in seen and 20 in seen, "nothing from beyond the window reaches position 50")
    expect(max(seen) == 50, "a later token reaches position 50")


@check(2)
def the_gate_and_rope_are_as_set() -> None:
    import torch

    import model

    # In the first 16 tokens the window hides nothing, so the heads are plain attention's.
    says = torch.linspace(-2, 2, 16)
    mixer, u = mixer_and_input(says)
    heads, y = model.Attention.heads(mixer, u[:, :16], None), mixer(u)[:, :16]
    right = torch.allclose(y, mixer.out(heads * says.sigmoid()), atol=1e-5)
    expect(right, "the first 16 tokens differ from attention's heads, gated, then through `out`")


@check(3)
def generation_matches_and_keeps_only_a_window() -> None:
    import torch

    def size(cache: Any) -> int:
        kept = [value for state in cache.values() for value in state.values()]
        tuples = all(isinstance(x, tuple | list) and all(map(torch.is_tensor, x)) for x in kept)
        expect(tuples, "all that the state keeps, the position too, must be tuples of tensors")
        return sum(x.numel() for tensors in kept for x in tensors)

    mixer_and_input()
    gpt, tokens = build((32, 16)), torch.randint(257, (2, 80))
    for pieces in [1] * 80, [3, 30, 1, 46]:
        cache: Any = {}
        stepwise = torch.cat([gpt(piece, cache) for piece in tokens.split(pieces, 1)], 1)
        same = torch.allclose(stepwise, gpt(tokens), atol=1e-4)
        expect(same, "feeding a sequence in pieces gives other logits than one pass")
    before = size(cache)
    gpt(tokens, cache)
    expect(size(cache) <= before, "the cache goes on growing with the sequence")
