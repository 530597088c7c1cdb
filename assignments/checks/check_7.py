"""Titans' chunked update, against autograd one token at a time."""

from typing import Any

from assignments.checks import check, expect


def inputs(size: int, decay: float = 1) -> tuple[Any, tuple[Any, ...], tuple[Any, ...]]:
    import torch

    def draw(*shape: int) -> Any:
        return torch.randn(2, 3, *shape, dtype=torch.float64, requires_grad=True)

    torch.manual_seed(0)
    rates = (
        0.1 * draw(size, 1).sigmoid(),
        -decay * draw(size, 1).abs(),
        -decay * draw(size, 1).abs() / 9,
    )
    memory = draw(4, 16), draw(16, 4), draw(4, 16), draw(16, 4)
    return draw(size, 4), (draw(size, 4), draw(size, 4), *rates), memory


def slow(q: Any, chunk: tuple[Any, ...], memory: tuple[Any, ...]) -> tuple[Any, list[Any]]:
    import torch
    import torch.nn.functional as F

    def f(x: Any, W: list[Any]) -> Any:
        return x + F.layer_norm(F.gelu(x @ W[0]) @ W[1], [4], eps=1e-4)

    W, S, ys, first = list(memory[:2]), list(memory[2:]), [], [w.clone() for w in memory[:2]]
    for q_t, k, v, theta, mu, lam in zip(*(x.split(1, -2) for x in (q, *chunk)), strict=True):
        grads = torch.autograd.grad((f(k, first) - v).square().sum() / 2, first, create_graph=True)
        S = [mu.exp() * s - theta * grad for s, grad in zip(S, grads, strict=True)]
        W = [lam.exp() * w + s for w, s in zip(W, S, strict=True)]
        ys.append(f(q_t, W))
    return torch.cat(ys, -2), W + S


def close(ours: Any, theirs: Any) -> bool:
    return ours.shape == theirs.shape and bool(ours.allclose(theirs.to(ours), atol=1e-7))


def fast(*args: Any) -> Any:
    """The hand-in's step, once it is known not to loop over the tokens."""
    from torch.utils._python_dispatch import TorchDispatchMode

    import model

    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            self.calls += 1
            return op(*args, **(kwargs or {}))

    counts = []
    for request in inputs(8), inputs(64):
        with Counter() as counter:
            model.titans_step(*request, True)
        counts.append(counter.calls)
    fault = f"8 tokens take {counts[0]} operations and 64 take {counts[1]}: it loops over them"
    expect(counts[1] < counts[0] + 56, fault)
    return model.titans_step(*args)


@check(3)
def reads_match() -> None:
    for size in 1, 2, 9:
        request = inputs(size)
        expect(close(slow(*request)[0], fast(*request, True)[0]), f"y is wrong for {size} token(s)")


@check(3)
def writes_match() -> None:
    request = inputs(9)
    for write, memory in (True, slow(*request)[1]), (False, request[2]):
        for name, *pair in zip(
            ["W1", "W2", "S1", "S2"], memory, fast(*request, write)[1], strict=True
        ):
            expect(close(*pair), f"{name} is wrong after a chunk with write={write}")


@check(2)
def gradients_match_when_the_rates_are_tiny() -> None:
    import torch

    request = q, chunk, memory = inputs(32, decay=60)
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), [q, *chunk, *memory], materialize_grads=True)
        for y in (slow(*request)[0], fast(*request, True)[0])
    )
    expect(all(x.isfinite().all() for x in theirs), "a gradient is not finite: something overflows")
    expect(all(map(close, ours, theirs)), "the gradients are wrong")


@check(2)
def generation_matches() -> None:
    q, chunk, memory = inputs(9)
    y = fast(q[..., -2:, :], chunk, memory, False)[0]
    expect(close(slow(q, chunk, memory)[0][..., -2:, :], y), "y is wrong if q is shorter than k")
