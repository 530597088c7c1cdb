"""Tables and a figure from a sweep's CSV: paired differences with 95% t-intervals.

python -m experiments.report docs/results.csv headline groups --figure results.png
"""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.figures import pyplot
from taper import UserError
from tapered_lm.console import Parser, command, padded, say
from tapered_lm.text import read_text

COLUMNS = ["experiment", "arm", "seed", "baseline", "val_loss", "paper", "tokens_per_s"]
COLUMNS += ["widths", "data_hash", "code", "command"]  # what reproduces a row
Row = dict[str, str]
UNIFORM_STYLE = dict(linestyle="--", color="black")


def t_critical(dof: int) -> float:
    """The t within which Student's distribution has 95% of its mass."""
    # With t = sqrt(dof) tan(x), the density is proportional to cos(x)^(dof - 1).
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (dof - 1))
    return math.sqrt(dof) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def interval(differences: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% interval: t s / sqrt(n). One pair says nothing."""
    n = len(differences)
    if n < 2:
        return differences[0] if n else math.nan, math.inf
    return float(np.mean(differences)), t_critical(n - 1) * np.std(differences, ddof=1) / n**0.5


class Summary(NamedTuple):
    row: Row  # the arm's first
    seeds: int
    loss: float
    difference: float
    margin: float
    verdict: str
    tokens_per_s: float


def summarise(rows: list[Row]) -> list[Summary]:
    loss = {(row["arm"], row["seed"]): float(row["val_loss"]) for row in rows}
    summaries = []
    for arm in dict.fromkeys(row["arm"] for row in rows):
        mine = [row for row in rows if row["arm"] == arm]
        baseline, seeds = mine[0]["baseline"], [row["seed"] for row in mine]
        pairs = [loss[arm, s] - loss[baseline, s] for s in seeds if (baseline, s) in loss]
        difference, margin = interval(pairs)  # NaN if any seed diverged: none is dropped
        if diverged := [seed for seed in seeds if math.isnan(loss[arm, seed])]:
            verdict = f"DIVERGED with seed {', '.join(diverged)}"
        elif arm == baseline:
            verdict = "baseline"
        elif math.isnan(difference):
            verdict = "its baseline diverged or is missing"
        elif abs(difference) <= margin:
            verdict = "inconclusive"
        else:
            verdict = "better" if difference < 0 else "worse"
        mean = float(np.mean([loss[arm, seed] for seed in seeds]))
        speed = float(np.mean([float(row["tokens_per_s"]) for row in mine]))
        summaries.append(Summary(mine[0], len(mine), mean, difference, margin, verdict, speed))
    return summaries


def table(summaries: list[Summary]) -> str:
    lines = [
        ["arm", "seeds", "loss", "minus uniform", "95% interval", "verdict", "paper", "tokens/s"]
    ]
    for s in summaries:
        low, high = s.difference - s.margin, s.difference + s.margin
        paired = [f"{s.difference:+.4f}", f"{low:+.4f} to {high:+.4f}"]
        paired = ["", ""] if s.row["arm"] == s.row["baseline"] else paired
        paper = s.row["paper"] and f"{float(s.row['paper']):+.3f}"
        cells = [str(s.seeds), f"{s.loss:.4f}", *paired, s.verdict, paper, f"{s.tokens_per_s:,.0f}"]
        lines.append([s.row["arm"], *cells])
    lines = padded(lines)
    lines.insert(1, ["-" * len(title) for title in lines[0]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(summaries: list[Summary], path: Path) -> None:
    """Each arm's widths, beside its difference from uniform."""
    compared = [s for s in summaries if s.row["arm"] != s.row["baseline"]]
    size = 10, max(3.4, 1 + 0.3 * len(compared))
    figure, (left, right) = pyplot().subplots(1, 2, figsize=size, layout="constrained")
    profiles = list(dict.fromkeys(s.row["widths"] for s in compared))
    few, spectrum = pyplot().get_cmap("tab10"), pyplot().get_cmap("turbo", len(profiles))
    colours = {p: (few if len(profiles) < 8 else spectrum)(i) for i, p in enumerate(profiles)}
    for profile in dict.fromkeys(s.row["widths"] for s in summaries):
        style = dict(marker=".", color=colours[profile]) if profile in colours else UNIFORM_STYLE
        left.plot([int(width) for width in profile.split()], **style)
    left.set(xlabel="layer", ylabel="MLP width", title="Equal budgets (dashed: uniform)", ylim=0)
    labels, several = [], len({s.row["experiment"] for s in compared}) > 1
    for y, s in enumerate(compared):
        margin = s.margin if math.isfinite(s.margin) else 0
        colour = colours[s.row["widths"]]
        right.errorbar(s.difference, y, xerr=margin, fmt="o", capsize=3, color=colour)
        prefix = f"{s.row['experiment']}: " if several else ""
        labels.append(f"{prefix}{s.row['arm']} (n = {s.seeds})")
    paper = [float(s.row["paper"] or "nan") for s in compared]
    right.plot(paper, range(len(paper)), "kx", label="the paper (we know of no intervals)")
    right.locator_params(axis="x", nbins=5)
    right.axvline(0, color="grey", linewidth=1)
    right.set_yticks(range(len(labels)), labels)
    right.set(xlabel="validation loss minus uniform's (nats)", ylim=(len(labels) - 0.5, -0.5))
    right.set_title("Paired differences, 95% intervals")
    figure.legend(frameon=False, loc="outside lower right")
    figure.savefig(path, dpi=110)


def read_rows(path: Path) -> list[Row]:
    reader = csv.DictReader(io.StringIO(read_text(path)))
    rows = list(reader)
    if reader.fieldnames != COLUMNS or any(None in [*row, *row.values()] for row in rows):
        raise UserError(f"{path} is not a sweep's CSV, whose columns are {','.join(COLUMNS)}")
    return rows


@command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Report on sweeps.")
    parser.add_argument("csv", type=Path)
    parser.add_argument("experiments", nargs="*", help="default: all in the file")
    parser.add_argument("--figure", type=Path, help="draw them all in this file")
    args = parser.parse_args(argv)
    rows, everything = read_rows(args.csv), []
    for name in args.experiments or dict.fromkeys(row["experiment"] for row in rows):
        summaries = summarise([row for row in rows if row["experiment"] == name])
        if not summaries:
            raise UserError(f"{args.csv} has no experiment {name}")
        say(f"\n{name}\n\n{table(summaries)}")
        everything += summaries
    if args.figure and pyplot():
        args.figure.parent.mkdir(parents=True, exist_ok=True)
        draw(everything, args.figure)
        say(f"\nrows: {args.csv}, figure: {args.figure}")


if __name__ == "__main__":
    main()
