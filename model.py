"""One GPT, four backbones. The paper's idea is one line of GPT: each block gets its own width.

Shapes: B rows, T tokens, H heads of D channels, C tokens in a chunk, V vocabulary entries.
Vectors are rows, so a layer is x W. The paper's symbols (section 2):

    h          h_l    the residual stream as it enters block l, (B, T, d_model)
    mixer      Mix    the token mixer: attention, gated attention or Titans' memory
    mlp        F_l    the part that is tapered
    widths[l]  w(l)   its hidden width

OURS marks a choice that the papers leave open, or a place where we depart from them.
"""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from taper import UserError


@dataclass
class Config:
    vocab_size: int
    d_model: int
    n_head: int
    widths: Sequence[int]  # one per block
    mixer: str = "attention"
    context: int = 128  # the training length. It sets Hope's periods; any length runs
    chunk: int = 32  # tokens between writes to Titans' memory
    tied: bool = True  # the output layer is the embedding
    init: str = "zero"  # the first weights: zero, fixed, gpt2 or plain; see initialise
    seed: int = 0

    def __post_init__(self) -> None:
        if self.mixer not in MIXERS:
            raise UserError(f"no mixer {self.mixer!r}: choose from {', '.join(MIXERS)}")
        if self.d_model % (2 * self.n_head):
            raise UserError(f"d_model {self.d_model} is not {self.n_head} heads of an even size")


# Training needs no cache. To continue a sequence without reading it again, pass the same one,
# at first {}, to each call: every module keeps its State there, as tensors with B rows first.
State = dict[str, tuple[Tensor, ...]]
Cache = dict[nn.Module, State]


# ---- The model (section 2)


def linear(d_in: int, d_out: int) -> nn.Linear:
    return nn.Linear(d_in, d_out, bias=False)


def rms_norm(d: int) -> nn.RMSNorm:
    return nn.RMSNorm(d, eps=1e-6)


class SwiGLU(nn.Module):
    """F(z), with its norm: 3 d w parameters, linear in the width w."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        d = config.d_model
        self.norm = rms_norm(d)
        self.gate, self.up, self.down = linear(d, width), linear(d, width), linear(width, d)

    def hidden(self, u: Tensor) -> Tensor:
        return F.silu(self.gate(u)) * self.up(u)

    def forward(self, z: Tensor, cache: Cache | None = None) -> Tensor:
        return self.down(self.hidden(self.norm(z)))


class Block(nn.Module):
    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        mixer, mlp = MIXERS[config.mixer]  # by default, Attention and SwiGLU
        self.norm = rms_norm(config.d_model)  # the mixer's; the MLP has its own
        self.mixer, self.mlp = mixer(config), mlp(config, width)

    def forward(self, h: Tensor, cache: Cache | None = None) -> Tensor:
        z = h + self.mixer(self.norm(h), cache)  # z  = h + Mix(h)
        return z + self.mlp(z, cache)  #           h' = z + F(z)


class GPT(nn.Module):
    @torch.random.fork_rng(devices=[])  # the caller's random numbers are left as they were
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        # Seeded anew for each block, in case a module draws weights that `initialise` keeps.
        torch.default_generator.manual_seed(seed_for("GPT", config))
        self.embed = nn.Embedding(config.vocab_size, config.d_model)
        self.blocks = nn.ModuleList()
        for layer, width in enumerate(config.widths):
            self.blocks.append(Block(config, width))  # the taper
            torch.default_generator.manual_seed(seed_for(f"after block {layer}", config))
        self.norm = rms_norm(config.d_model)
        self.head = linear(config.d_model, config.vocab_size)
        if config.tied:
            self.head.weight = self.embed.weight
        if not self.embed.weight.is_meta:  # a model on the meta device has only shapes
            initialise(self, config)

    def features(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """(B, T) -> (B, T, d_model): everything but the output layer."""
        h = self.embed(tokens)
        for block in self.blocks:
            h = block(h, cache)
        return self.norm(h)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        h = self.features(tokens, cache)
        return padded(self.head, h) if h.is_cuda else self.head(h)  # (B, T, V)


def padded(layer: nn.Linear, x: Tensor) -> Tensor:
    """layer(x). A GPU's matmul is fastest if the number of outputs is a multiple of 64."""
    n = layer.out_features
    return F.linear(x, F.pad(layer.weight, (0, 0, 0, -n % 64)))[..., :n]


# ---- Transformer++ and Gated Attention


def state_of(module: nn.Module, cache: Cache | None) -> State:
    return {} if cache is None else cache.setdefault(module, {})


def after(past: Sequence[Tensor] | None, new: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Each new tensor appended to its past. Time is always the last axis but one."""
    if past is None:
        return tuple(new)
    return tuple(torch.cat(pair, dim=-2) for pair in zip(past, new, strict=True))


def tokens_seen(state: State) -> int:
    return state["keys, values"][0].size(-2) if state else 0


def split_heads(x: Tensor, n_head: int) -> Tensor:
    return x.unflatten(-1, (n_head, -1)).transpose(1, 2)  # (B, T, H * D) -> (B, H, T, D)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # (B, H, T, D) -> (B, T, H * D)


def attend(q: Tensor, k: Tensor, v: Tensor, state: State) -> Tensor:
    """softmax(q k^T / sqrt(D)) v over each token's past, earlier calls included."""
    past = tokens_seen(state)
    k, v = state["keys, values"] = after(state.get("keys, values"), (k, v))
    # The fused kernel never holds the (T, T) scores, but on a CPU that pays only past T = 512.
    fused = q.device.type != "cpu" or q.size(-2) > 512
    if fused and not past and not q.is_mps:  # there is_causal can leak: pytorch issue 195910
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    future = q.new_full((q.size(-2), k.size(-2)), -torch.inf).triu(past + 1)
    if fused:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=future)
    return (q * q.size(-1) ** -0.5 @ k.mT + future).softmax(-1) @ v


def rope_table(start: int, stop: int, head_dim: int) -> Tensor:
    """The cosines and sines that turn channels (i, i + D/2) by t / 10000^(2i/D): (2, T, D)."""
    frequency = 10000 ** (-torch.arange(0, head_dim, 2) / head_dim)
    angle = torch.arange(start, stop)[:, None] * torch.cat([-frequency, frequency])
    return torch.stack([angle.cos(), angle.sin()])


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """(a, b) -> (a cos - b sin, b cos + a sin), where a and b are the halves of a head."""
    (cos, sin), (a, b) = table.to(x), x.chunk(2, dim=-1)
    return x * cos + torch.cat([b, a], dim=-1) * sin


class Attention(nn.Module):
    rope: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.n_head, d = config.n_head, config.d_model
        self.qkv, self.out = linear(d, 3 * d), linear(d, d)
        table = rope_table(0, config.context, d // self.n_head)
        self.register_buffer("rope", table, persistent=False)

    def heads(self, u: Tensor, cache: Cache | None) -> Tensor:
        state = state_of(self, cache)
        q, k, v = (split_heads(x, self.n_head) for x in self.qkv(u).chunk(3, dim=-1))
        start = tokens_seen(state)
        stop = start + u.size(1)
        in_table = stop <= self.rope.size(1)
        rope = self.rope[:, start:stop] if in_table else rope_table(start, stop, q.size(-1))
        return merge_heads(attend(rotate(q, rope), rotate(k, rope), v, state))

    def forward(self, u: Tensor, cache: Cache | None = None) -> Tensor:
        return self.out(self.heads(u, cache))


class GatedAttention(Attention):
    """Qiu et al., arXiv 2505.06708, section 2.2: one sigmoid gate per head and channel."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.gate = linear(config.d_model, config.d_model)

    def forward(self, u: Tensor, cache: Cache | None = None) -> Tensor:
        return self.out(self.heads(u, cache) * self.gate(u).sigmoid())


# ---- What Titans and Hope share: a memory that is read and written chunk by chunk


def unit(x: Tensor) -> Tensor:
    """x / |x|, with the sum of squares in at least fp32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * (wide.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def with_history(x: Tensor, n: int, state: State) -> Tensor:
    """x behind the n rows that came before it, which are zeros at the start: (B, n + T, d)."""
    zeros = x.new_zeros(x.size(0), n, x.size(2))
    (x,) = after(state.get("history", [zeros]), [x])
    state["history"] = (x[:, -n:].clone(),)  # a view would keep all of x alive
    return x


def recomputed(step: Callable[..., Any], *inputs: Any) -> Any:
    """step(*inputs), keeping only the inputs for backward, which runs the step again."""
    return checkpoint(step, *inputs, use_reentrant=False, preserve_rng_state=False)


# torch.compile skips this loop and compiles `step`, so its time does not grow with the length.
@torch.compiler.disable(recursive=False)
def scan(
    step: Callable[..., tuple[Tensor, tuple[Tensor, ...]]],
    queries: Tensor,
    inputs: Sequence[Tensor],
    memory: tuple[Tensor, ...],
    size: int,
    state: State,
) -> Tensor:
    """Read and write a memory one chunk at a time: step(queries, chunk, memory, write).

    The last chunk is read but stays open. The next call finishes it, so chunk borders fall in the
    same places however a sequence is fed.
    """
    memory = state.get("memory", memory)
    inputs = after(state.get("open chunk"), inputs)
    chunks = list(zip(*(x.split(size, dim=-2) for x in inputs), strict=True))
    lengths = [chunk[0].size(-2) for chunk in chunks]
    lengths[0] -= sum(lengths) - queries.size(-2)  # these rows were answered by an earlier call
    if queries.requires_grad and queries.size(-2) > 2048:  # long sequences trade time for memory
        step = functools.partial(recomputed, step)
    reads = []
    for q, chunk in zip(queries.split(lengths, dim=-2), chunks, strict=True):
        write = chunk is not chunks[-1]
        read, memory = step(q, chunk, memory, write)
        reads.append(read)
    state["memory"], state["open chunk"] = memory, tuple(x.clone() for x in chunks[-1])
    return torch.cat(reads, dim=-2)


# ---- Titans (Behrouz et al., arXiv 2501.00663, sections 3 and 4.4)
#
#   f_W(x) = x + LN(gelu(x W1) W2)                   the memory: an MLP for each head and row
#   loss_t = |f_W(k_t) - v_t|^2 / 2
#   S_t    = mu_t S_{t-1} - theta_t grad loss_t      surprise, with momentum
#   W_t    = lam_t W_{t-1} + S_t                     forgetting
#   y_t    = f_{W_t}(q_t)
#
# Within a chunk every gradient is taken at the chunk's first W. That unrolls into matmuls.


def decays(log_rate: Tensor) -> tuple[Tensor, Tensor]:
    """prod_{i<=t} rate_i, (C, 1), and the matrix of prod_{j<i<=t} rate_i, 0 for j > t, (C, C)."""
    total = log_rate.cumsum(-2)
    # The first tril keeps exp from overflowing where j > t.
    return total.exp(), (total - total.mT).tril().exp().tril()


def layer_norm(o: Tensor) -> tuple[Tensor, Tensor]:
    """Written out, since its gradient needs the deviation."""
    centred = o - o.mean(-1, keepdim=True)
    std = (centred.square().mean(-1, keepdim=True) + 1e-4).sqrt()
    return centred / std, std


def titans_step(
    q: Tensor, chunk: tuple[Tensor, ...], memory: tuple[Tensor, ...], write: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    k, v, theta, log_mu, log_lam = chunk  # (B, H, C, D) twice, then (B, H, C, 1)
    W1, W2, S1, S2 = memory  # always fp32, whatever precision the matmuls take

    # Backpropagation by hand. Token j's gradient for a layer is z_j^T g_j, where z_j is the
    # layer's input and g_j the gradient at its output. No per-token matrix is ever built.
    a = k @ W1
    z = F.gelu(a)
    n, std = layer_norm((z @ W2).to(W2.dtype))
    r = k + n - v  # f_W(k) - v, the gradient at LN's output
    g2 = (r - r.mean(-1, keepdim=True) - n * (r * n).mean(-1, keepdim=True)) / std
    g1 = torch.ops.aten.gelu_backward(g2 @ W2.mT, a)  # (g2 W2^T) * gelu'(a)

    # Unrolled, with (e, E) the products of mu and (p, P) those of lam:
    #   S_t = e_t S         - sum_j A[t, j] z_j^T g_j            A = E diag(theta)
    #   W_t = p_t W + c_t S - sum_j G[t, j] z_j^T g_j            G = P A,  c = P e
    (e, E), (p, P) = decays(log_mu), decays(log_lam)
    A = E * theta.mT
    G, c = P @ A, (P * e.mT).sum(-1, keepdim=True)

    def read(x: Tensor, W: Tensor, S: Tensor, z: Tensor, g: Tensor) -> Tensor:
        """x_t W_t. In generation, x has only the newest of the chunk's tokens."""
        p_t, c_t, G_t = (m[..., k.size(-2) - q.size(-2) :, :] for m in (p, c, G))
        return p_t * (x @ W) + c_t * (x @ S) - (G_t * (x @ z.mT)) @ g

    hidden = F.gelu(read(q, W1, S1, k, g1))
    y = q + F.layer_norm(read(hidden, W2, S2, z, g2), q.shape[-1:], eps=1e-4)
    if write:  # W and S at t = C
        p, c, e, G, A = (m[..., -1:, :] for m in (p, c, e, G, A))
        W1, S1 = p * W1 + c * S1 - (G * k.mT) @ g1, e * S1 - (A * k.mT) @ g1
        W2, S2 = p * W2 + c * S2 - z.mT @ (G.mT * g2), e * S2 - z.mT @ (A.mT * g2)
    return y, (W1, W2, S1, S2)


class Titans(nn.Module):
    """OURS: the memory-only variant (LMM), with one theta, mu and lam per token and head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        d, H, D = config.d_model, config.n_head, config.d_model // config.n_head
        self.n_head, self.chunk = H, config.chunk
        # OURS: C equal keys step C times along one stale gradient, so the cap falls as 1/C.
        self.max_theta = 4 / (config.chunk * D)
        self.persistent = nn.Parameter(torch.empty(4, d))
        self.qkv, self.gate, self.out = linear(d, 3 * d), linear(d, d), linear(d, d)
        self.conv = nn.Parameter(torch.empty(4, 3 * d))
        self.rates = nn.Linear(d, 3 * H)
        self.w1 = nn.Parameter(torch.empty(H, D, 4 * D))  # the memory is never tapered
        self.w2 = nn.Parameter(torch.empty(H, 4 * D, D))
        self.norm = rms_norm(D)

    def forward(self, u: Tensor, cache: Cache | None = None) -> Tensor:
        state, (B, T, _) = state_of(self, cache), u.shape
        if not state:  # persistent memory: learned vectors before every sequence
            u = torch.cat([self.persistent.expand(B, -1, -1), u], dim=1)
        x = with_history(self.qkv(u), 3, state)
        # A causal depthwise convolution: each channel mixes its last four values.
        taps = [w * x[:, i : i + u.size(1)] for i, w in enumerate(self.conv.to(x.dtype))]
        x = F.silu(sum(taps[1:], taps[0]))
        q, k, v = (split_heads(part, self.n_head) for part in x.chunk(3, dim=-1))
        q, k = unit(q), unit(k)
        theta, mu, lam = split_heads(self.rates(u).to(u.dtype), 3 * self.n_head).chunk(3, dim=1)
        inputs = k, v, self.max_theta * theta.sigmoid(), F.logsigmoid(mu), F.logsigmoid(lam)
        W1, W2 = self.w1.repeat(B, 1, 1, 1), self.w2.repeat(B, 1, 1, 1)
        memory = W1, W2, 0 * W1, 0 * W2  # S = 0, as a tensor like later ones: one compile serves
        y = scan(titans_step, q, inputs, memory, self.chunk, state)
        return self.out(merge_heads(self.norm(y[:, :, -T:])) * self.gate(u[:, -T:]).sigmoid())


# ---- Hope-attention (Behrouz et al., Nested Learning, arXiv 2512.24695, sections 7.1 and 8.3)
#
# Attention, then a chain of MLPs that each go on learning in context, at their own period.
# OURS, two departures. There, whole MLPs descend the next-token loss, which takes a backward pass
# through the network after every chunk. Here (1) the loss is local to the layer: from one token's
# features, predict the next token's input; and (2) only the down-projection adapts, by a matrix D.


def hope_step(
    q: Tensor, chunk: tuple[Tensor, ...], memory: tuple[Tensor, ...], write: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    (k, u, eta), (D,) = chunk, memory  # (B, C, m), (B, C, d), (B, C, 1) and (B, m, d)
    read = q @ D  # before writing, or a token would see the rest of its chunk
    if write:
        # D += K^T H (U - K D) / max(1, |H K K^T|), H = diag(eta): a gradient step on
        # sum_t eta_t |k_t D - u_t|^2 / 2. Without the divisor, a repeated token blows D up.
        divisor = (eta * (k @ k.mT)).square().sum((1, 2), keepdim=True).clamp(min=1).sqrt()
        D = D + k.mT @ (eta / divisor * (u - k @ D))
    return read, (D,)


class HopeLevel(SwiGLU):
    def __init__(self, config: Config, width: int, period: int) -> None:
        super().__init__(config, width)
        self.period = period
        self.eta = nn.Linear(config.d_model, 1)
        self.gamma = nn.Parameter(torch.zeros(config.d_model))  # 0 switches the memory off

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        state = state_of(self, cache)
        u = self.norm(x)
        a = self.hidden(u)
        q = unit(a)
        k = with_history(q, 1, state)[:, :-1]  # k_t = q_{t-1}: D learns what came next
        eta = self.eta(u).to(u.dtype).sigmoid()
        D = u.new_zeros(u.size(0), a.size(-1), u.size(-1))
        return self.down(a) + self.gamma * scan(hope_step, q, (k, u, eta), (D,), self.period, state)


class Hope(nn.Module):
    """OURS: two levels of half the width each, so parameters and FLOPs stay linear in the width."""

    def __init__(self, config: Config, width: int) -> None:
        super().__init__()
        if width < 2:
            raise UserError("Hope halves each width, so it must be at least 2")
        self.fast = HopeLevel(config, width // 2, period=max(1, config.context // 8))
        self.slow = HopeLevel(config, width - width // 2, period=max(2, config.context // 2))

    def forward(self, z: Tensor, cache: Cache | None = None) -> Tensor:
        fast = self.fast(z, cache)
        return fast + self.slow(z + fast, cache)


# ---- The four backbones, and their first weights

# name: (token mixer, MLP). List a new class here, and flags and tests follow.
MIXERS: dict[str, tuple[Callable[[Config], nn.Module], Callable[[Config, int], nn.Module]]] = {
    "attention": (Attention, SwiGLU),
    "gated": (GatedAttention, SwiGLU),
    "titans": (Titans, SwiGLU),
    "hope": (Attention, Hope),
}


def seed_for(name: str, config: Config) -> int:
    """A random stream per name. With just one, a wider first MLP would change all later weights."""
    return zlib.crc32(f"{config.seed} {name}".encode())


@torch.no_grad()
def initialise(model: nn.Module, config: Config) -> None:
    """OURS, all of it. A parameter that is not named here keeps the value that its module chose."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}

    def draw(p: Tensor, std: float) -> Tensor:
        rng = torch.Generator(p.device).manual_seed(seed_for(names[p], config))
        return p.normal_(0, std, generator=rng)

    # With a fixed deviation an MLP's output grows as sqrt(width), so a taper would also taper each
    # branch's strength. Zeros in the projections into the residual stream remove that confound.
    plain = 0.64 / config.d_model**0.5  # the usual 0.02 at d_model = 1024
    depth = (2 * len(config.widths)) ** 0.5
    out_std = dict(zero=0, fixed=0.02 / depth, gpt2=plain / depth, plain=plain)[config.init]
    for name, m in model.named_modules():
        if isinstance(m, nn.Linear):
            role = name.split(".")[-1]
            std = plain if config.init in ("gpt2", "plain") else 0.5 * m.in_features**-0.5
            draw(m.weight, out_std if role in ("out", "down") else std)
            if role == "down":
                # Deal the numbers out by column: hidden unit i then gets the same at any width.
                m.weight.copy_(m.weight.view(m.in_features, -1).T.clone())
            if m.bias is not None:
                m.bias.zero_()
    for m in model.modules():  # the exceptions
        if isinstance(m, GPT):
            draw(m.head.weight, 0.02)
            draw(m.embed.weight, 0.02 if config.tied else 0.5)  # tied, it sets the logits' size
        elif isinstance(m, HopeLevel):
            draw(m.eta.weight, 0.02)
        elif isinstance(m, Titans):
            draw(m.rates.weight, 0.02)
            # theta at half its cap, mu 0.5, lam 0.998
            m.rates.bias.copy_(torch.tensor([0.0, 0.0, 6.0]).repeat_interleave(m.n_head))
            draw(m.conv, 0.3)[-1] += 1  # mostly the token itself
            draw(m.persistent, 1)
            draw(m.w1, 1)  # keys have length 1, so k W1 has variance 1
            draw(m.w2, m.w2.size(-2) ** -0.5)


def count_parameters(config: Config) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in GPT(config).parameters())


# ---- Using a model


class LanguageModel(Protocol):
    """What scoring and generation need. GPT has it, and so does the pretrained GPT-2."""

    @property
    def head(self) -> Any: ...

    def features(self, tokens: Tensor, cache: Cache | None = None) -> Tensor: ...


def log_probs(model: LanguageModel, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """For (N, d_model) features: each target's log-probability, and whether it is the argmax."""
    scores, greedy = [], []
    # A few rows at a time: a long context never holds its whole (T, V) matrix.
    for h, target in zip(features.split(512), targets.split(512), strict=True):
        logits = model.head(h).float()
        scores.append(-F.cross_entropy(logits, target, reduction="none"))
        greedy.append(logits.gather(1, target[:, None])[:, 0] == logits.amax(1))
    return torch.cat(scores), torch.cat(greedy)


@torch.no_grad()
def next_tokens(
    model: LanguageModel,
    tokens: Tensor,
    n: int,
    temperature: float = 0.0,
    window: int | None = None,
    seed: int = 0,
    top_k: int | None = None,
) -> Iterator[Tensor]:
    """n more tokens for each row, (B, 1) at a time, greedily at temperature 0.

    With a window, the model never sees more tokens than that: it restarts from the newer half.
    """
    rng = torch.Generator(tokens.device).manual_seed(seed)
    window = window or tokens.size(1) + n
    cache: Cache = {}
    unread, seen = tokens[:, -window:], 0
    for _ in range(n):
        if seen == window:
            half = (window + 1) // 2
            cache, unread, seen = {}, tokens[:, -half:], 0
        logits = model.head(model.features(unread, cache)[:, -1]).float()
        seen += unread.size(1)
        if top_k and top_k < logits.size(-1):  # only the k likeliest may be drawn
            logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
        if temperature > 1e-6:
            unread = torch.multinomial((logits / temperature).softmax(-1), 1, generator=rng)
        else:
            unread = logits.argmax(-1, keepdim=True)
        tokens = torch.cat([tokens[:, -window:], unread], dim=1)
        yield unread


def generate(model: LanguageModel, tokens: Tensor, n: int, *how: Any, **options: Any) -> Tensor:
    """next_tokens, all at once: (B, n)."""
    return torch.cat([tokens[:, :0], *next_tokens(model, tokens, n, *how, **options)], dim=1)
