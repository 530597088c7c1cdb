"""Inside a sweep's models: how alike the tokens start out, and what each MLP is worth at the end.

    python -m experiments.inside runs/sweep/results.csv why --figure inside.png

It reads the run folders, so call it from where the sweep ran.
"""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from experiments import controls
from experiments.report import markdown
from experiments.results import Row, read_experiments
from model import GPT
from taper import UserError
from tapered_lm import checkpoints, figures
from tapered_lm.console import Parser, between, command, progress, say
from tapered_lm.machine import pick_device
from tapered_lm.tokens import TokenFolder
from tapered_lm.validation import validate

Measures = tuple[list[float], list[float]]  # a model's likeness and removal costs, by layer


@torch.no_grad()
def likeness(gpt: GPT, rows: Tensor) -> list[float]:
    """After each block, the mean cosine of two tokens in one row. At 1, they are all the same."""
    h, T, result = gpt.embed(rows), rows.size(1), []
    for block in gpt.blocks:
        h = block(h)
        # For unit vectors, |sum_t u_t|^2 = T + sum_{s != t} u_s . u_t
        total = F.normalize(h, dim=-1).sum(1).square().sum(-1)
        result.append(((total - T) / (T * (T - 1))).mean().item())
    return result


def removal_costs(gpt: GPT, data: TokenFolder, tokens: int) -> list[float]:
    """How far the validation loss rises without each MLP in turn. Nothing is trained again."""
    whole, result = validate(gpt, data, tokens, "fp32").loss, []
    for block in gpt.blocks:
        with block.get_submodule("mlp").register_forward_hook(lambda _, x, y: 0 * y):
            result.append(validate(gpt, data, tokens, "fp32").loss - whole)
    return result


def measure(
    row: Row, tokens: int, device: torch.device, open_folder: Callable[[Path], TokenFolder]
) -> Measures:
    if not row["run"] or not Path(row["run"], "result.json").exists():
        raise UserError(f"{row['arm']} with seed {row['seed']} has no finished run at {row['run']}")
    checkpoint = checkpoints.load(Path(row["run"]))
    data = open_folder(Path(checkpoint["args"]["data"]))
    if data.hash != checkpoint["data_hash"]:
        raise UserError(f"the tokens in {data.path} have changed since {row['run']} was trained")
    trained = checkpoints.trained_model(checkpoint).to(device)
    control = "".join(re.findall(r"experiments\.controls (\S+)", row["command"]))
    fresh = controls.redraw(GPT(trained.config), control).to(device)  # the seed gives them again
    context = trained.config.context
    rows = data.read_windows("val", range(min(32, data.count_windows("val", context))), context)
    start = likeness(fresh, torch.from_numpy(rows[:, :-1]).to(device))
    return start, removal_costs(trained, data, tokens)


def cells_of(arm: str, alike: np.ndarray, costs: np.ndarray) -> dict[str, str]:
    cells = {"arm": arm, "likeness at the top": f"{alike[-1]:.3f}", "first MLP": f"{costs[0]:.3f}"}
    thirds = zip(["early", "middle", "late"], np.array_split(costs[1:], 3), strict=True)
    return cells | {f"{name} MLPs": f"{x.mean():.4f}" for name, x in thirds if len(x)}


def draw(means: dict[str, list[np.ndarray]], path: Path) -> None:
    if not (axes := figures.panels(2, 11.5, 3.9)):
        return
    left, right = axes
    for arm, (alike, costs) in means.items():
        left.plot(alike, label=figures.plain(arm))
        right.plot(costs)
    left.set(xlabel="layer", ylabel="mean cosine of two tokens", title="Before training")
    right.set(xlabel="layer", ylabel="rise in loss without its MLP (nats)", title="After training")
    right.set_yscale("symlog", linthresh=0.01)
    left.figure.legend(frameon=False, fontsize=8, loc="outside right center")
    figures.save(axes, path)


@command(memory_flag="--tokens")
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Look inside an experiment's models. Figures are means over its seeds.")
    add = parser.add_argument
    add("csv", type=Path)
    add("experiment")
    add("--tokens", type=between(1, 10**9), default=4096, help="for each loss (default: 4096)")
    add("--figure", type=Path, help="draw every layer in this file")
    add("--device", help="default: cuda, mps or cpu, whichever is there")
    args = parser.parse_args(argv)
    (rows,) = read_experiments(args.csv, [args.experiment]).values()
    device, advance = pick_device(args.device), progress(args.experiment, len(rows))
    open_folder = functools.cache(TokenFolder)  # opening one hashes all its tokens
    by_arm: dict[str, list[Measures]] = {}
    for row in rows:
        by_arm.setdefault(row["arm"], []).append(measure(row, args.tokens, device, open_folder))
        advance(1)
    means = {arm: list(np.mean(seeds, axis=0)) for arm, seeds in by_arm.items()}
    say(markdown([cells_of(arm, *means[arm]) for arm in means]))
    if args.figure:
        draw(means, args.figure)


if __name__ == "__main__":
    main()
