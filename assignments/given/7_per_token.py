"""Assignment 7: what model.titans_step must compute, one token at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor


def f(x: Tensor, W1: Tensor, W2: Tensor) -> Tensor:
    """The memory."""
    return x + F.layer_norm(F.gelu(x @ W1) @ W2, x.shape[-1:], eps=1e-4)


def titans_step(
    q: Tensor, chunk: tuple[Tensor, ...], memory: tuple[Tensor, ...], write: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    k, v, theta, log_mu, log_lam = chunk  # (B, H, C, D) twice, then (B, H, C, 1)
    W1, W2, S1, S2 = memory
    first = [W.clone().requires_grad_() for W in (W1, W2)]  # every gradient is taken here
    answered = k.size(-2) - q.size(-2)  # in generation, q has only the chunk's newest tokens
    ys = []
    for t in range(k.size(-2)):
        now = ..., slice(t, t + 1), slice(None)
        loss = (f(k[now], *first) - v[now]).square().sum() / 2
        grad1, grad2 = torch.autograd.grad(loss, first, create_graph=True)  # k_t^T g1_t, z_t^T g2_t
        mu, lam = log_mu[now].exp(), log_lam[now].exp()
        S1, S2 = mu * S1 - theta[now] * grad1, mu * S2 - theta[now] * grad2
        W1, W2 = lam * W1 + S1, lam * W2 + S2
        if t >= answered:
            ys.append(f(q[..., t - answered, None, :], W1, W2))
    return torch.cat(ys, dim=-2), (W1, W2, S1, S2) if write else memory
