"""Several runs' widths and losses in one figure, with each one's difference from the first.

python -m experiments.curves runs/uniform runs/cosine --figure curves.png
"""

from collections.abc import Sequence
from pathlib import Path

from taper import UserError
from tapered_lm import figures
from tapered_lm.console import Parser, command, say
from tapered_lm.figures import Curves


def difference(run: Curves, first: Curves) -> tuple[str, dict[int, float]]:
    """Of losses that were measured on the same tokens: validation's, or else the same batches'."""

    def same(*names: str) -> bool:
        alike = all(run.args.get(name) == first.args.get(name) for name in ("context", *names))
        return alike and run.data_hash == first.data_hash

    for key, needs in ("val_loss", ["val_sample"]), ("loss", ["seed", "batch_tokens"]):
        ours, theirs = run.of(key), first.of(key)
        if same(*needs) and (both := {x: ours[x] - theirs[x] for x in ours if x in theirs}):
            return "validation" if key == "val_loss" else "training", both
    return "", {}


@command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Draw the widths and losses of some runs.")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, help="run folders, finished or not")
    add("--figure", type=Path, default="runs/curves.png", help="default: runs/curves.png")
    args = parser.parse_args(argv)
    first, *others = runs = [figures.read_curves(run) for run in args.runs]
    differences = [difference(run, first) for run in others]
    n = 3 if any(points for _, points in differences) else 2
    if not (axes := figures.panels(n, 4.6 * n, 3.6)):
        raise UserError("this command needs matplotlib")
    figures.draw_curves(runs, *axes[:2])
    for i, (run, (kind, points)) in enumerate(zip(others, differences, strict=True), 1):
        if not points:
            say(f"no difference is drawn for {run.name}: it was measured on other tokens")
            continue
        label = figures.plain(f"{run.name} ({kind})")
        axes[2].plot(points.keys(), points.values(), marker=".", color=f"C{i}", label=label)
    if n == 3:
        axes[2].axhline(0, color="C0", linewidth=1)
        axes[2].set(xlabel="tokens", title=figures.plain(f"Loss minus that of {first.name}"))
        axes[2].ticklabel_format(axis="x", scilimits=(0, 3))
        axes[2].legend(frameon=False, fontsize=8)
    figures.save(axes, args.figure)


if __name__ == "__main__":
    main()
