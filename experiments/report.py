"""Tables and a figure from a sweep's CSV: paired differences with 95% t-intervals.

python -m experiments.report docs/results.csv headline groups --figure results.png
"""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.intervals import holm, interval, p_value, rank_correlation, seeds_to_settle
from experiments.results import Row, read_experiments
from taper import UserError
from tapered_lm import figures
from tapered_lm.console import Parser, command, padded, say


class Summary(NamedTuple):
    rows: list[Row]  # the arm's, one for each seed
    pairs: list[float]  # its loss minus its baseline's, for the seeds that both have
    verdict: str
    seeds_to_settle: float | None = None

    @property
    def row(self) -> Row:
        return self.rows[0]

    @property
    def is_baseline(self) -> bool:
        return self.row["arm"] == self.row["baseline"]

    @property
    def paper(self) -> float:
        """The paper's figure, if it is in our unit: Table 1's are nats a subword."""
        vocab = self.row["vocab"] or "".join(re.findall(r"--vocab (\d+)", self.row["command"])[-1:])
        comparable = int(vocab or 257) > 257 and self.row["baseline"] == "uniform"
        return float(self.row["paper"]) if self.row["paper"] and comparable else math.nan


def check_comparable(rows: list[Row], by_arm: dict[str, list[Row]]) -> None:
    groups = [(rows, "data_hash"), (rows, "code")]
    groups += itertools.product(by_arm.values(), ["widths", "settings", "baseline"])
    for group, column in groups:
        if len(values := {row.get(column) for row in group} - {"", None}) > 1:
            raise UserError(
                f"rows of {rows[0]['experiment']} that would be compared differ in {column} "
                f"({', '.join(sorted(map(str, values)))}): give each kind its own experiment name"
            )


def against(baseline: str, rows: list[Row]) -> list[Row]:
    """The rows with this arm as every arm's baseline."""
    if baseline not in (arms := dict.fromkeys(row["arm"] for row in rows)):
        raise UserError(f"{rows[0]['experiment']} has no arm {baseline}, only {'; '.join(arms)}")
    return [row | {"baseline": baseline} for row in rows]


def summarise(rows: list[Row]) -> list[Summary]:
    by_arm: dict[str, list[Row]] = {}
    for row in rows:
        by_arm.setdefault(row["arm"], []).append(row)
    check_comparable(rows, by_arm)
    loss = {(row["arm"], row["seed"]): float(row["val_loss"]) for row in rows}
    pairs: dict[str, list[float]] = {r["arm"]: [] for r in rows if r["arm"] != r["baseline"]}
    for row in rows:
        if row["arm"] in pairs and (twin := (row["baseline"], row["seed"])) in loss:
            pairs[row["arm"]].append(float(row["val_loss"]) - loss[twin])
    corrected = dict(zip(pairs, holm([p_value(x) for x in pairs.values()]), strict=True))
    summaries = []
    for arm, mine in by_arm.items():
        difference, margin = interval(pairs.get(arm, []))  # NaN if any diverged: none is dropped
        settle = None
        if diverged := [row["seed"] for row in mine if math.isnan(float(row["val_loss"]))]:
            verdict = f"DIVERGED with seed {', '.join(diverged)}"
        elif arm not in pairs:
            verdict = "baseline"
        elif math.isnan(difference):
            verdict = "its baseline diverged or is missing"
        elif corrected[arm] < 0.05:
            verdict = "better" if difference < 0 else "worse"
        else:
            verdict = "inconclusive" + (" (Holm)" if abs(difference) > margin else "")
            settle = seeds_to_settle(pairs[arm], len(pairs)) if len(pairs[arm]) > 1 else None
        summaries.append(Summary(mine, pairs.get(arm, []), verdict, settle))
    return summaries


def mean_of(rows: list[Row], column: str) -> float:
    return float(np.mean([float(row[column] or "nan") for row in rows]))


def size_of(row: Row) -> tuple[str, int]:
    """Files from the first release have the widths, but no count of parameters."""
    if row["params"]:
        return "parameters", int(row["params"])
    return "MLP width", sum(map(int, re.findall(r"\d+", row["widths"])))


def cells_of(s: Summary, baseline: Row | None) -> dict[str, str]:
    difference, margin = interval(s.pairs)
    seeds, speed = len(s.rows if s.is_baseline else s.pairs), mean_of(s.rows, "tokens_per_s")
    cells = {"arm": s.row["arm"], "seeds": str(seeds), "loss": f"{mean_of(s.rows, 'val_loss'):.4f}"}
    cells["difference"] = "" if s.is_baseline else f"{difference:+.4f}"
    known = math.isfinite(margin)
    cells["95% interval"] = f"{difference - margin:+.4f} to {difference + margin:+.4f}" * known
    cells["verdict"], settle = s.verdict, s.seeds_to_settle
    cells["seeds to settle"] = "" if not settle else f"{settle}" if settle <= 1000 else "over 1,000"
    (unit, ours), (other_unit, theirs) = size_of(s.row), size_of(baseline or s.row)
    differs = unit == other_unit and 0 != ours != theirs != 0
    cells["size"] = f"{ours / theirs - 1:+.2%} {unit}" if differs else ""
    cells["paper"] = "" if math.isnan(s.paper) else f"{s.paper:+.3f}"
    cells["tokens/s"] = "" if math.isnan(speed) else f"{speed:,.0f}"
    return cells


def table(summaries: list[Summary]) -> str:
    first_rows = {s.row["arm"]: s.row for s in summaries}
    return markdown([cells_of(s, first_rows.get(s.row["baseline"])) for s in summaries])


def markdown(rows: list[dict[str, str]]) -> str:
    """Without the columns that would be empty."""
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    cells = [[" ".join(row[t].replace("|", r"\|").split()) for t in titles] for row in rows]
    lines = padded([titles, *cells])
    lines.insert(1, ["-" * len(title) for title in lines[0]])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(summaries: list[Summary], path: Path) -> None:
    """Each arm's widths, beside its difference from its baseline."""
    compared = [s for s in summaries if not s.is_baseline]
    if not compared or not (axes := figures.panels(2, 10, max(3.4, 1 + 0.3 * len(compared)))):
        return
    left, right = axes
    profiles = dict.fromkeys(s.row["widths"] for s in compared)
    colours = {profile: f"C{i}" for i, profile in enumerate(profiles)}
    for profile in dict.fromkeys(s.row["widths"] for s in summaries):
        style = (
            dict(marker=".", color=colours[profile])
            if profile in colours
            else dict(color="k", linestyle="--")
        )
        left.plot([int(width) for width in re.findall(r"\d+", profile)], **style)
    left.set(xlabel="layer", ylabel="MLP width", title="Widths (dashed: baseline)", ylim=0)
    labels, several = [], len({s.row["experiment"] for s in compared}) > 1
    for y, s in enumerate(compared):
        (difference, margin), colour = interval(s.pairs), colours[s.row["widths"]]
        margin = margin if math.isfinite(margin) else 0
        right.errorbar(difference, y, xerr=margin, fmt="o", capsize=3, color=colour)
        prefix = f"{s.row['experiment']}: " if several else ""
        labels.append(figures.plain(f"{prefix}{s.row['arm']} (n = {len(s.pairs)})"))
    if any(math.isfinite(s.paper) for s in compared):
        right.plot([s.paper for s in compared], range(len(compared)), "kx", label="the paper")
        right.figure.legend(frameon=False, loc="outside lower right")
    right.locator_params(axis="x", nbins=5)
    right.axvline(0, color="grey", linewidth=1)
    right.set_yticks(range(len(labels)), labels)
    right.set(xlabel="validation loss minus the baseline's (nats)", ylim=(len(labels) - 0.5, -0.5))
    right.set_title("Paired differences, 95% intervals")
    figures.save(axes, path)


def compare_with_paper(summaries: list[Summary]) -> None:
    differences = [(s.paper, interval(s.pairs)[0]) for s in summaries]
    known = [pair for pair in differences if np.isfinite(pair).all()]
    if len(known) >= 5:
        rho = rank_correlation(*zip(*known, strict=True))
        say(f"rank correlation with the paper, over {len(known)} arms: {rho:.2f}\n")


def report(experiments: dict[str, list[Row]], figure: Path | None) -> None:
    everything = []
    for name, rows in experiments.items():
        summaries = summarise(rows)
        say(f"\n{name}\n\n{table(summaries)}\n")
        compare_with_paper(summaries)
        for s in summaries:
            if folders := [f"{row['seed']} {row['run']}" for row in s.rows if row["run"]]:
                say(f"{s.row['arm']}, by seed: {', '.join(folders)}")
        everything += summaries
    if any(s.seeds_to_settle for s in everything):
        say("\nTo settle an open arm, fix the number first and use new seeds (--first-seed).")
    if figure:
        draw(everything, figure)


@command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Report on sweeps.")
    parser.add_argument("csv", type=Path)
    parser.add_argument("experiments", nargs="*", help="default: all in the file")
    parser.add_argument("--figure", type=Path, help="draw them all in this file")
    parser.add_argument("--baseline", metavar="ARM", help="pair every arm with this one")
    args = parser.parse_args(argv)
    experiments = read_experiments(args.csv, args.experiments)
    if args.baseline:
        experiments = {name: against(args.baseline, rows) for name, rows in experiments.items()}
    report(experiments, args.figure)


if __name__ == "__main__":
    main()
