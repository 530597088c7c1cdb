"""Drawing. matplotlib is optional, and pyplot is never imported: a notebook keeps its backend."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from taper import UserError
from tapered_lm import checkpoints
from tapered_lm.console import say
from tapered_lm.files import replacing


def panels(n: int, width: float, height: float, **options: Any) -> Sequence[Any]:
    """n axes side by side, or none if matplotlib is missing."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        say("no figure drawn: pip install matplotlib")
        return []
    figure = Figure(figsize=(width, height), layout="constrained")
    axes = list(figure.subplots(1, n, squeeze=False, **options)[0])
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return axes


def save(axes: Sequence[Any], path: Path) -> None:
    figure = axes[0].figure
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise UserError(f"{path} must end in the name of a picture format, such as .png or .pdf")
    with replacing(path) as partial:
        figure.savefig(partial, dpi=110)
    say(f"figure: {path}")


def plain(label: str) -> str:
    """matplotlib would read $ as mathematics, and hide a label that starts with _."""
    return (" " if label.startswith("_") else "") + label.replace("$", r"\$")


class Curves(NamedTuple):
    name: str
    widths: list[int]
    log: list[dict[str, Any]]
    args: dict[str, Any]
    data_hash: str

    def of(self, key: str) -> dict[int, float]:
        """By the number of tokens trained on."""
        rows = [row for row in self.log if key in row]
        return {row["step"] * self.args["batch_tokens"]: row[key] for row in rows}


def read_curves(run: Path) -> Curves:
    if not ((run / "result.json").exists() and (run / "log.jsonl").exists()):  # not finished
        c = checkpoints.load(run)
        return Curves(str(run), c["config"]["widths"], c["log"], c["args"], c["data_hash"])
    try:
        result = json.loads((run / "result.json").read_bytes())
        log = [json.loads(x) for x in (run / "log.jsonl").read_bytes().splitlines() if x.strip()]
        return Curves(str(run), result["widths"], log, result["config"], result["data_hash"])
    except (ValueError, KeyError):
        raise UserError(f"{run} has a damaged result.json or log.jsonl: --resume it") from None


def draw_curves(runs: Sequence[Curves], left: Any, right: Any) -> None:
    """Widths on the left, and both losses on the right."""
    for i, run in enumerate(runs):
        style, training, validation = dict(color=f"C{i}"), run.of("loss"), run.of("val_loss")
        left.plot(run.widths, marker="o", markersize=4, label=plain(run.name), **style)
        right.plot(training.keys(), training.values(), alpha=0.4, linewidth=1, **style)
        right.plot(validation.keys(), validation.values(), marker=".", **style)
    left.set(xlabel="layer", ylabel="MLP width", title="Widths", ylim=0)
    left.locator_params(axis="x", integer=True)
    left.legend(frameon=False, fontsize=8)
    right.set(xlabel="tokens", ylabel="nats a token", title="Training (faint) and validation loss")
    right.ticklabel_format(axis="x", scilimits=(0, 3))  # or the long numbers run together
