"""The paper's experiments, with error bars. Flags that are not listed here go to train.py.

    python -m experiments.sweep groups --seeds 3 --data my_books --vocab 4096

Arms are paired: for each seed they share their batches, and every weight that has the same shape.
"""

import ast
import contextlib
import csv
import hashlib
import io
import itertools
import json
import math
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

import model
import prepare_data
import taper
import tapered_lm
import train
from experiments import report
from taper import UserError
from tapered_lm.console import Parser, between, command, say
from tapered_lm.files import write_whole
from tapered_lm.machine import pick_device
from tapered_lm.runs import Diverged
from tapered_lm.settings import Settings, new_settings, read_flags
from tapered_lm.tokens import open_tokens


class Arm(NamedTuple):
    name: str
    flags: str
    paper: float | None = None  # the paper's loss minus its baseline's, in nats
    baseline: str = "uniform"


def versus_uniform(perplexity: float | None) -> float | None:
    return None if perplexity is None else math.log(perplexity / 16.28)


def tapered(schedule: str, start: float) -> Arm:
    # Table 1's validation perplexities. Linear's 15.64 and the cell after it may be swapped.
    table = {
        "cosine": [15.18, 14.59, 14.44, 14.59, 15.49],
        "linear": [15.96, 15.80, 15.64, 15.96, 16.28],
        "sigmoid": [16.44, 16.44, 16.12, 15.96, 17.12],
    }
    perplexity = dict(zip(STARTS, table.get(schedule, []), strict=False)).get(start)
    name, flags = f"{schedule} {start:g} to {2 - start:g}", f"--taper {schedule} --start {start:g}"
    return Arm(name, flags, versus_uniform(perplexity))


def backbone(mixer: str) -> list[Arm]:
    # Table 2's WikiText perplexities at 760M, tapered over uniform. These are nats a word.
    ratios = dict(
        attention=21.42 / 21.86, gated=19.98 / 20.74, titans=20.77 / 21.58, hope=20.5 / 20.62
    )
    paper = math.log(ratios[mixer]) if mixer in ratios else None
    uniform = f"{mixer} uniform"
    return [
        Arm(uniform, f"--mixer {mixer} {UNIFORM.flags}", None, uniform),
        Arm(f"{mixer} cosine", f"--mixer {mixer} {BEST.flags}", paper, uniform),
    ]


STARTS = [1.25, 1.375, 1.5, 1.625, 1.75]
UNIFORM = Arm("uniform", "--taper uniform")
BEST, REVERSED = tapered("cosine", 1.5), tapered("cosine", 0.5)
EXPERIMENTS = {
    "headline": [UNIFORM, BEST, REVERSED],
    "groups": [
        UNIFORM,
        Arm("wider early", "--groups 1.5 1 0.5", versus_uniform(15.96)),
        Arm("wider middle", "--groups 0.5 2 0.5", versus_uniform(16.61)),
        Arm("wider late", "--groups 0.5 1 1.5", versus_uniform(17.29)),
    ],
    "schedules": [UNIFORM, *(tapered(s, x) for s in taper.SCHEDULES for x in STARTS), REVERSED],
    "mixers": [arm for mixer in model.MIXERS for arm in backbone(mixer)],
}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def code_hash() -> str:
    """Of what decides a loss, given the widths and the tokens. Comments and layout do not count."""
    package = sorted(Path(tapered_lm.__file__).parent.glob("*.py"))
    sources = [path.read_bytes() for path in (Path(model.__file__), Path(train.__file__), *package)]
    return digest([torch.__version__, *(ast.dump(ast.parse(source)) for source in sources)])


def parse(argv: list[str]) -> Settings:
    return new_settings(read_flags(argv, train.PRESETS), train.PRESETS)


def identity(args: Settings, data_hash: str, code: str) -> str:
    """Equal for two runs only if their settings, widths, data and code are."""
    settings = {
        k: v for k, v in asdict(args).items() if k not in ("taper", "start", "end", "groups")
    }
    machine = str(pick_device(args.device))
    return digest([settings | {"data": data_hash}, args.model_config().widths, code, machine])


def finish(args: list[str], folder: Path) -> dict[str, Any]:
    """A run's result: stored, resumed or new. A run that diverged has a loss of NaN."""
    if (folder / "diverged.txt").exists():
        return {"val_loss": math.nan, "tokens_per_s": math.nan}
    if not (folder / "result.json").exists():
        if (folder / "ckpt.pt").exists():
            args = [*args, "--resume", str(folder)]
        torch.compiler.reset()
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            with (folder.parent / "latest.txt").open("w", encoding="utf-8") as output:
                with contextlib.redirect_stdout(output):
                    train.train([*args, "--out", str(folder)])
        except Diverged as error:
            (folder / "diverged.txt").write_text(str(error), encoding="utf-8")
            return finish(args, folder)
    return json.loads((folder / "result.json").read_bytes())


def add_row(path: Path, row: report.Row) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, report.COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows([*(report.read_rows(path) if path.exists() else []), row])
    write_whole(path, [text.getvalue().encode()])


def sweep(
    experiment: str, label: str | None, seeds: int, flags: list[str], runs: Path, path: Path
) -> str:
    """Add the experiment's missing rows to the CSV at `path`. Returns the name they go under."""
    base, arms = parse(flags), EXPERIMENTS[experiment]
    data = open_tokens(base, prepare_data.prepare)
    data_hash, code, jobs = data.hash, code_hash(), []
    widths = {arm: taper.from_flags(parse(flags + arm.flags.split())).widths for arm in arms}
    name = label or f"{experiment}-{digest([flags, [*widths.values()], data_hash, code])[:6]}"
    rows = report.read_rows(path) if path.exists() else []
    stored = {(row["arm"], row["seed"]): row for row in rows if row["experiment"] == name}
    # Seed by seed, so that an unfinished sweep is still paired.
    for seed, arm in itertools.product(map(str, range(seeds)), arms):
        argv = [*flags, *arm.flags.split(), "--seed", seed]
        args = [*argv, "--data", str(data.path), "--vocab", str(data.vocab_size)]
        row = dict(experiment=name, arm=arm.name, seed=seed, baseline=arm.baseline, code=code)
        row |= dict(paper="" if arm.paper is None else f"{arm.paper:.4f}", data_hash=data_hash)
        row["widths"] = " ".join(map(str, widths[arm]))
        row["command"] = shlex.join(["python", "train.py", *argv])
        old = stored.get((arm.name, seed))
        if old is None:
            jobs.append((args, runs / identity(parse(args), data_hash, code), row))
        elif any(old[key] != value for key, value in row.items()):
            raise UserError(f"{path} has {name} with other flags, data or code: change --label")

    new = [folder for _, folder, _ in jobs if not (folder / "result.json").exists()]
    say(f"{name}: {seeds * len(arms)} runs, {len(new)} of them still to train")
    say(f"the current run's output is in {runs / 'latest.txt'}")
    began = time.monotonic()
    for args, folder, row in jobs:
        result = finish(args, folder)
        row["val_loss"] = f"{result['val_loss']:.5f}"
        row["tokens_per_s"] = f"{result['tokens_per_s']:.0f}"
        add_row(path, row)
        loss = "DIVERGED" if math.isnan(result["val_loss"]) else row["val_loss"]
        line = f"{row['arm']}, seed {row['seed']}: {loss} in {folder.name}"
        if folder in new:
            done = new.index(folder) + 1
            minutes = (time.monotonic() - began) / done * (len(new) - done) / 60
            line += f" ({done}/{len(new)}, {minutes:.0f} min left)"
        say(line)
    return name


@command(memory_flag="--micro-batch")
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Run an experiment over paired seeds. Other flags go to train.py.")
    add = parser.add_argument
    add("experiment", choices=EXPERIMENTS)
    add("--seeds", type=between(1, 1000), default=3, help="seeds 0 to N - 1 (default: 3)")
    add("--label", help="the name of these rows (default: the experiment and a hash of its set-up)")
    add("--out", type=Path, default="runs/sweep", help="for runs and figures (default: runs/sweep)")
    add("--csv", type=Path, help="rows are added to this file (default: results.csv under --out)")
    args, flags = parser.parse_known_args(argv)
    if args.label and not re.fullmatch(r"[A-Za-z][\w.-]*", args.label, re.ASCII):
        parser.error("--label must be a letter, then letters, digits, dots, dashes or underscores")
    given = read_flags(flags, train.PRESETS)
    ours = ["taper", "start", "end", "groups", "seed", "resume", "out"]
    for name in [*ours, "mixer"] if args.experiment == "mixers" else ours:
        if name in given:
            parser.error(f"the experiment sets --{name} itself")
    path = args.csv or args.out / "results.csv"
    name = sweep(args.experiment, args.label, args.seeds, flags, args.out, path)
    report.main([str(path), name, "--figure", str(args.out / f"{name}.png")])


if __name__ == "__main__":
    main()
