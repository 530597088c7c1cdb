"""The backbones again: one row, one head and one token at a time, with gradients from autograd.

Each function takes a module of model.py for its weights, and one row of inputs, (T, d_model).
"""

import torch
import torch.nn.functional as F


def unit(x):
    return x / (x @ x + 1e-6).sqrt()


def attention(m, u):
    T, D = len(u), u.size(-1) // m.n_head
    q, k, v = m.qkv(u).view(T, 3, m.n_head, D).unbind(1)

    def rope(x, t):  # channels (i, i + D/2) are one complex number, turned by an angle
        angle = t / 10000 ** (torch.arange(0, D, 2, dtype=u.dtype) / D)
        return torch.complex(*x.chunk(2)) * (1j * angle).exp()

    def head(t, h):
        scores = [torch.vdot(rope(q[t, h], t), rope(k[j, h], j)).real for j in range(t + 1)]
        return (torch.stack(scores) / D**0.5).softmax(0) @ v[: t + 1, h]

    y = torch.stack([torch.cat([head(t, h) for h in range(m.n_head)]) for t in range(T)])
    return m.out(y * m.gate(u).sigmoid() if hasattr(m, "gate") else y)


def titans(m, u):
    def f(W, x):  # the memory
        return x + F.layer_norm(F.gelu(x @ W[0]) @ W[1], x.shape, eps=1e-4)

    x = torch.cat([m.persistent, u])
    T, H = len(x), m.n_head
    filters = m.conv.T[:, None]
    qkv = F.silu(F.conv1d(F.pad(m.qkv(x).T, (3, 0)), filters, groups=len(filters)).T)
    q, k, v = qkv.reshape(T, 3, H, -1).unbind(1)
    theta, mu, lam = m.rates(x).sigmoid().view(T, 3, H).unbind(1)
    heads = []
    for h in range(H):
        W, S, ys = [m.w1[h], m.w2[h]], [0, 0], []
        for t in range(T):
            if t % m.chunk == 0:
                W_start = [w.clone() for w in W]  # where this chunk's gradients are taken
            loss = (f(W_start, unit(k[t, h])) - v[t, h]).square().sum() / 2
            grads = torch.autograd.grad(loss, W_start, create_graph=True)
            for i in range(2):
                S[i] = mu[t, h] * S[i] - m.max_theta * theta[t, h] * grads[i]
                W[i] = lam[t, h] * W[i] + S[i]
            ys.append(m.norm(f(W, unit(q[t, h]))))
        heads.append(torch.stack(ys))
    return m.out(torch.cat(heads, dim=-1)[-len(u) :] * m.gate(u).sigmoid())


def hope_level(m, x):
    D = x.new_zeros(m.down.weight.T.shape).requires_grad_()
    key, chunk, added = x.new_zeros(len(D)), [], []
    for x_t in x:
        u = m.norm(x_t)
        a = F.silu(m.gate(u)) * m.up(u)
        added.append(m.down(a) + m.gamma * (unit(a) @ D))
        chunk.append((key, u, m.eta(u).sigmoid()[0]))
        key = unit(a)
        if len(chunk) == m.period:
            D = D.clone()  # a node of its own, so that autograd gives the partial derivative
            loss = sum(eta * (k @ D - u).square().sum() / 2 for k, u, eta in chunk)
            (grad,) = torch.autograd.grad(loss, D, create_graph=True)
            size = sum((eta * (k @ other)) ** 2 for k, _, eta in chunk for other, _, _ in chunk)
            D, chunk = D - grad / (size.sqrt() if size > 1 else 1), []
    return torch.stack(added)


def hope(m, z):
    x = z + hope_level(m.fast, z)
    return x + hope_level(m.slow, x) - z
