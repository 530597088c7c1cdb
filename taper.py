"""How wide each layer's MLP is: the schedules and the budget fix-up (section 2 of the paper).

    n_layer   L          the number of blocks
    d_ff      d_ff       the uniform baseline's MLP width; the budget is n_layer * d_ff
    start     w_start    the first layer's width, as a multiple of d_ff
    end       w_end      the last layer's, likewise

An MLP's parameters and FLOPs are linear in its width, so keeping the sum of widths keeps both.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# s(x) falls from 1 to 0 as the depth x goes from 0 to 1. Add a line, and flags and tests follow.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "sigmoid": lambda x: 1 / (1 + math.exp(10 * (x - 0.5))),
}


def ends(start: float | None, end: float | None) -> tuple[float, float]:
    """One end implies the other, so that they average to 1. Neither means the paper's best."""
    if start is None:
        start = 1.5 if end is None else 2 - end
    if end is None:
        end = 2 - start
    return start, end


def curve(schedule: str, n_layer: int, d_ff: int, start: float, end: float) -> list[float]:
    # w(l) = w_end + (w_start - w_end) s(l / (L - 1))
    s = SCHEDULES[schedule]
    return [d_ff * (end + (start - end) * s(layer / (n_layer - 1))) for layer in range(n_layer)]


def fix_up(ideal: Sequence[float], budget: int, low: int, high: int, multiple: int) -> list[int]:
    """The multiples in [low, high] that sum to the budget and lie closest to `ideal` (2.3).

    OURS: we do not know which layers the paper moves. We always move the one that rounding left
    furthest behind. Squared error is convex, so this greedy rule finds its minimum.
    """
    result = [min(max(round(width / multiple) * multiple, low), high) for width in ideal]
    while missing := budget - sum(result):
        step = multiple if missing > 0 else -multiple
        movable = [i for i, width in enumerate(result) if low <= width + step <= high]
        furthest_behind = max(movable, key=lambda i: (ideal[i] - result[i]) * step)
        result[furthest_behind] += step
    return result


def widths(
    schedule: str,
    n_layer: int,
    d_ff: int,
    start: float | None = None,
    end: float | None = None,
    multiple: int = 16,
) -> list[int]:
    """Monotone widths on the grid, with both ends pinned, that sum to n_layer * d_ff."""
    if schedule == "uniform":
        check_grid(n_layer, d_ff, multiple)
        return [d_ff] * n_layer
    if schedule not in SCHEDULES:
        raise UserError(f"no schedule {schedule!r}: choose from uniform, {', '.join(SCHEDULES)}")
    if n_layer < 2:
        raise UserError("a taper needs at least 2 layers; a single layer can only be uniform")
    start, end = ends(start, end)
    check_grid(n_layer, d_ff, multiple, [start, end])
    first, last = (round(x * d_ff / multiple) * multiple for x in (start, end))
    low, high = sorted((first, last))
    inner_budget = n_layer * d_ff - first - last
    if not low * (n_layer - 2) <= inner_budget <= high * (n_layer - 2):
        advice = possible_ends(n_layer, d_ff, first, multiple)
        raise UserError(
            f"no monotone widths from {start:g} to {end:g} average 1 over {n_layer} layers: "
            f"{advice}choose ends that average 1"
        )
    check_falls(schedule)
    ideal = curve(schedule, n_layer, d_ff, start, end)
    inner = fix_up(ideal[1:-1], inner_budget, low, high, multiple)
    return [first, *sorted(inner, reverse=first > last), last]  # sorting only settles ties


def group_widths(
    multipliers: Sequence[float], n_layer: int, d_ff: int, multiple: int = 16
) -> list[int]:
    """Equal groups of layers with one width each, as in the experiment of section 1."""
    check_grid(n_layer, d_ff, multiple, multipliers)
    groups = len(multipliers)
    if not groups or n_layer % groups:
        raise UserError(f"{n_layer} layers need a number of groups that divides it, not {groups}")
    mean = sum(multipliers) / groups
    if abs(mean - 1) > 0.005:  # thirds may be typed to two decimals
        scaled = " ".join(f"{multiplier / mean:.4g}" for multiplier in multipliers)
        raise UserError(f"group multipliers must average 1 to keep the budget: {scaled} do")
    ideal, budget = [x * d_ff for x in multipliers], groups * d_ff
    fixed = fix_up(ideal, budget, low=multiple, high=budget, multiple=multiple)
    return [width for width in fixed for _ in range(n_layer // groups)]


# ---- Refusals


class UserError(ValueError):
    """A mistake in the flags or the files. It gets one line; other errors keep their traceback."""


def check_grid(n_layer: int, d_ff: int, multiple: int, multipliers: Sequence[float] = ()) -> None:
    if not (1 <= n_layer <= 1024 and 1 <= d_ff <= 2**17 and multiple >= 1):
        raise UserError("--layers goes from 1 to 1,024, --d-ff to 131,072, and --multiple from 1")
    if d_ff % multiple:
        above = math.ceil(d_ff / multiple) * multiple
        raise UserError(f"d_ff {d_ff} is not a multiple of {multiple}: {above} is")
    for multiplier in multipliers:
        if not multiple / 2 < multiplier * d_ff <= n_layer * d_ff:
            raise UserError(
                f"a layer cannot be {multiplier:g} x {d_ff} wide: use multipliers from "
                f"{multiple / d_ff:.3g} up that average about 1, such as 1.5 and 0.5"
            )


def check_falls(schedule: str) -> None:
    values = [SCHEDULES[schedule](i / 1000) for i in range(1001)]
    if not all(later <= earlier + 1e-9 for earlier, later in itertools.pairwise(values)):
        raise UserError(f"{schedule} rises somewhere, but a taper is monotone (2.3): use --widths")


def possible_ends(n_layer: int, d_ff: int, first: int, multiple: int) -> str:
    """The limits: every inner layer as wide as the first, or every one as wide as the last."""
    rest = n_layer * d_ff - first
    limits = sorted((rest - (n_layer - 2) * first, rest / (n_layer - 1)))
    least, most = (max(limit, multiple) / d_ff for limit in limits)
    return f"the end must be from {least:.3g} to {most:.3g}, or " if least < most else ""


# ---- The command


class Profile(NamedTuple):
    name: str
    widths: list[int]
    note: str  # what a reader of the chart should know


def add_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that this script and train.py share."""
    add = parser.add_argument_group("MLP widths").add_argument
    add("--taper", choices=["uniform", *SCHEDULES], help="uniform, or cosine if an end is given")
    add("--start", type=float, help="first layer's width / d_ff (2 - end, or 1.5)")
    add("--end", type=float, help="last layer's width / d_ff (2 - start)")
    add("--groups", type=float, nargs="+", help="multipliers of equal groups, e.g. 1.5 1 0.5")
    add("--widths", type=int, nargs="+", help="any profile: the width of each layer")
    add("--layers", type=int, help="number of blocks")
    add("--d-ff", type=int, help="mean MLP width")
    add("--multiple", type=int, help="every width is a multiple of this (16)")


def from_flags(args: Any) -> Profile:
    """`args` has an attribute for each of those flags."""
    has_ends = args.start is not None or args.end is not None
    name = args.taper or ("cosine" if has_ends else "uniform")
    note = ""
    if bool(args.taper or has_ends) + bool(args.groups) + bool(args.widths) > 1:
        raise UserError("give only one of --widths, --groups, and --taper with its ends")
    if args.widths:
        name, result = "widths", list(args.widths)
        check_grid(args.layers, args.d_ff, 1)
        if len(result) != args.layers or not all(1 <= width <= 2**20 for width in result):
            raise UserError(f"--widths needs {args.layers} widths, each from 1 to 1,048,576")
        note = f"; {sum(result) / (args.layers * args.d_ff) - 1:+.1%} against uniform"
    elif args.groups:
        name, result = "groups", group_widths(args.groups, args.layers, args.d_ff, args.multiple)
    else:
        result = widths(name, args.layers, args.d_ff, args.start, args.end, args.multiple)
    if name in SCHEDULES:
        start, end = ends(args.start, args.end)
        ideal = curve(name, args.layers, args.d_ff, start, end)
        moved = max(abs(width - target) for width, target in zip(result, ideal, strict=True))
        note = f"; widths moved up to {moved:.0f} off the curve"
        if abs(sum(ideal) - sum(result)) > args.multiple:
            note += f", since it sums to {sum(ideal):,.0f}"
    elif has_ends:
        note = "; --start and --end have no effect on it"
    return Profile(name, result, note)


def chart(profile: Profile, d_ff: int) -> str:
    name, result, note = profile
    bars = [f"layer {i:2} {w:6} {'#' * round(40 * w / max(result))}" for i, w in enumerate(result)]
    budget = f"{name}: budget {sum(result):,} (uniform {len(result) * d_ff:,}){note}"
    return "\n".join([*bars, budget])


def main() -> None:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, allow_abbrev=False)
    parser.description = "Show a width profile."
    add_flags(parser)
    parser.set_defaults(d_ff=2048, multiple=16)
    args = parser.parse_args()
    if args.layers is None:
        args.layers = len(args.widths) if args.widths else 12
    try:
        print(chart(from_flags(args), args.d_ff))
    except UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
