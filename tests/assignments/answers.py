"""For each assignment, hand-ins that deserve full marks, and plausible ones that do not."""

import json
import textwrap

import numpy as np
from conftest import ROOT

TAPER, MODEL = ((ROOT / name).read_text(encoding="utf-8") for name in ("taper.py", "model.py"))


def edited(source, *changes):
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def each(name, sources):
    return [{name: source} for source in sources]


# ---- 1 and 2

FROM_BELOW = """
def fix_up(ideal, budget, low, high, multiple):
    result = [low] * len(ideal)
    while sum(result) < budget:
        free = [i for i in reversed(range(len(ideal))) if result[i] < high]
        result[max(free, key=lambda i: ideal[i] - result[i])] += multiple
    return result
"""
ONE = (
    each("taper.py", [TAPER, TAPER + FROM_BELOW]),  # the second breaks ties the other way
    each(
        "taper.py",
        [
            edited(TAPER, "while missing := budget - sum(result):", "while missing := 0:"),
            edited(TAPER, "key=lambda i: (ideal[i] - result[i]) * step", "key=lambda i: -i"),
            edited(TAPER, "(ideal[i] - result[i]) * step", "abs(ideal[i] - result[i])"),
            edited(TAPER, " if low <= width + step <= high]", "]"),
        ],
    ),
)


def schedule(formula):
    return {"taper.py": TAPER + f"\nSCHEDULES['quadratic'] = lambda x: {formula}\n"}


TWO = [schedule("(1 - x) ** 2")], [*map(schedule, ["1 - x**2", "(1 - x) ** 3", "1 - x", "x**2"])]

# ---- 3 and 8


def table(label, losses, seeds=None, params=1, flags="--mixer titans"):
    rows = ["experiment,arm,seed,baseline,val_loss,params,command"]
    for i, (arm, values) in enumerate(losses.items()):
        for seed, loss in zip(seeds or range(99), values, strict=False):
            rows.append(f"{label},{arm},{seed},{next(iter(losses))},{loss},{params**i},{flags}")
    return "\n".join(rows)


def numbers(results, right, **changes):
    return {"results.csv": results, "answers.json": json.dumps(right | changes)}


REAL = {"uniform": [1.80, 1.82, 1.84, 1.86], "cosine 1.5 to 0.5": [1.79, 1.83, 1.81, 1.85]}
# The differences are -0.01, 0.01, -0.03 and -0.01. t is 3.182 for 3 degrees, and 2.447 for 6.
BY_HAND = dict(difference=-0.01, paired_margin=0.026, unpaired_margin=0.0447, seeds_needed=84)
BY_HAND["verdict"] = "inconclusive"
THREE = (
    [numbers(table("real", REAL), BY_HAND)],
    [
        numbers(table("real", REAL), BY_HAND, paired_margin=0.016),  # 1.96 in place of t
        numbers(table("real", REAL), BY_HAND, difference=0.01),
        numbers(table("real", REAL), BY_HAND, verdict="better"),
        numbers(table("real", REAL, seeds=[0, 1, 2, 7]), BY_HAND),
    ],
)
NOISE = np.array([0, 0.01, -0.01, 0.02, -0.02, 0])
FOUND = {"gpt2 uniform": 3.8 + NOISE, "gpt2 cosine": 3.7 - NOISE, "zero uniform": 3.6 + NOISE}
SAID = dict(minus_twin=-0.1, verdict_twin="better", minus_zero=0.1, verdict_zero="worse")
EIGHT = (
    [numbers(table("finding", FOUND), SAID)],
    [
        numbers(table("finding", FOUND), SAID, verdict_zero="better"),
        numbers(table("finding", FOUND), SAID, minus_zero=-0.2),  # the report's row for that arm
        numbers(table("finding", FOUND, seeds=[0, 1, 2]), SAID),
    ],
)

# ---- 4

LEAKS = """
import torch

@torch.no_grad()
def leaks(gpt):
    for weight in gpt.parameters():
        weight.add_(0.3 * torch.randn_like(weight))
    vocab, length = gpt.config.vocab_size, gpt.config.context
    tokens = torch.randint(vocab, (2, length))
    logits = gpt(tokens)
    for cut in range(1, length):
        changed = tokens.clone()
        changed[0, cut:] = (tokens[0, cut:] + 1) % vocab
        changed[1] = (tokens[1] + 1) % vocab
        if not torch.allclose(gpt(changed)[0, :cut], logits[0, :cut], atol=1e-5):
            return True
    return False
"""
FOUR = (
    each("causality.py", [LEAKS]),
    each(
        "causality.py",
        [
            edited(LEAKS, "0.3 *", "0 *"),
            edited(LEAKS, "range(1, length)", "[length // 2]"),
            edited(LEAKS, "changed[1] = (tokens[1] + 1) % vocab", "pass"),
            edited(
                LEAKS, "changed[0, cut:] = (tokens[0, cut:]", "changed[0, cut] = (tokens[0, cut]"
            ).replace(":cut]", "cut - 1]"),
            "def leaks(gpt): return True",
        ],
    ),
)

# ---- 5

MEMGATE = """
class MemGate(Attention):
    def __init__(self, config):
        super().__init__(config)
        self.memory = Titans(config)

    def forward(self, u, cache=None):
        state, T = state_of(self, cache), u.size(1)
        q, k, v = (split_heads(x, self.n_head) for x in self.qkv(u).chunk(3, dim=-1))
        start = int(state["position"][0][0]) if state else 0
        rope = rope_table(start, start + T, q.size(-1))
        k, v = after(state.get("window"), (rotate(k, rope), v))
        state["window"] = k[:, :, -15:], v[:, :, -15:]
        state["position"] = (torch.full((len(u),), start + T),)
        places = torch.arange(k.size(2), device=u.device)
        back = places[-T:, None] - places
        y = F.scaled_dot_product_attention(rotate(q, rope), k, v, (back >= 0) & (back < 16))
        return self.out(merge_heads(y) * self.memory(u, cache).sigmoid())

MIXERS["memgate"] = MemGate, SwiGLU
"""
FIVE = (
    each("model.py", [MODEL + MEMGATE]),
    each(
        "model.py",
        [
            MODEL + "\nclass MemGate(Attention): pass\nMIXERS['memgate'] = MemGate, SwiGLU",
            MODEL + edited(MEMGATE, "back < 16", "back <= 16"),
            MODEL + edited(MEMGATE, "rotate(q, rope)", "q"),
            MODEL
            + edited(
                MEMGATE,
                "(y) * self.memory(u, cache).sigmoid())",
                "(y)) * self.memory(u, cache).sigmoid()",
            ),
            MODEL + edited(MEMGATE, " * self.memory(u, cache).sigmoid()", ""),
            MODEL + edited(MEMGATE, 'int(state["position"][0][0])', 'state["window"][0].size(2)'),
            MODEL + edited(MEMGATE, "k[:, :, -15:], v[:, :, -15:]", "k, v"),
        ],
    ),
)

# ---- 6

WIDER_MEMORY = edited(
    MODEL,
    "mixer(config), mlp(config, width)\n",
    "mixer(config), mlp(config, width)\n"
    + textwrap.indent(
        """if mixer is Titans:
    H, D = config.n_head, config.d_model // config.n_head
    self.mixer.w1 = nn.Parameter(torch.empty(H, D, width // 4))
    self.mixer.w2 = nn.Parameter(torch.empty(H, width // 4, D))
    self.mlp = mlp(config, 384)
""",
        " " * 8,
    ),
)
ARMS = {"uniform": [2, 2.1, 2.2], "taper": [2, 2.1, 2.3], "reversed": [2.1, 2.1, 2.2]}


def study(source=WIDER_MEMORY, arms=ARMS, **options):
    return {"model.py": source, "results.csv": table("other", arms, **options)}


SIX = (
    [study()],
    [
        study(MODEL),
        study(flags=""),
        study(edited(WIDER_MEMORY, "mlp(config, 384)", "mlp(config, width)")),
        study(WIDER_MEMORY.replace("width // 4", "width**2 // 1536")),
        study(arms={name: ARMS[name] for name in ("uniform", "taper")}),
    ],
)

# ---- 7

PER_TOKEN = (ROOT / "assignments/given/7_per_token.py").read_text(encoding="utf-8")
SEVEN = (
    each("model.py", [MODEL]),
    each(
        "model.py",
        [
            MODEL + PER_TOKEN,
            edited(MODEL, "(total - total.mT).tril().exp()", "(total - total.mT).exp()"),
            edited(MODEL, " + c_t * (x @ S)", ""),
            edited(MODEL, "k.size(-2) - q.size(-2) :, :]", ": q.size(-2), :]"),
        ],
    ),
)

ANSWERS = dict(enumerate([ONE, TWO, THREE, FOUR, FIVE, SIX, SEVEN, EIGHT], 1))
