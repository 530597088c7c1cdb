"""Experiments with error bars: the paper's, or your own. Flags not listed here go to train.py.

    python -m experiments.sweep groups --seeds 3 --data books --vocab 4096
    python -m experiments.sweep custom --arm "adamw=" --arm "muon=--optimizer muon"

Arms are paired: for each seed they share their batches, and the first weights that both have.
"""

import argparse
import ast
import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import model
import prepare_data
import tapered_lm
import train
from experiments import controls, report, workers
from experiments.arms import EXPERIMENTS, Arm, Experiment
from experiments.results import read_experiments, read_rows
from experiments.workers import Job
from taper import UserError
from tapered_lm.console import Parser, between, command, say
from tapered_lm.corpora import HUGE
from tapered_lm.machine import pick_device, refuse_too_big
from tapered_lm.settings import (
    MACHINE_FLAGS,
    WIDTH_FLAGS,
    Settings,
    Values,
    flag_of,
    new_settings,
    read_flags,
)
from tapered_lm.tokens import open_tokens


def digest(value: Any) -> str:
    """It starts with a letter, or a spreadsheet might take it for a number."""
    return "h" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:11]


def code_of(path: Path) -> str:
    """Without its comments and layout."""
    return ast.dump(ast.parse(path.read_bytes()))


def code_hash() -> str:
    """Of what decides a loss, given the widths and the tokens."""
    package = sorted(Path(tapered_lm.__file__).parent.glob("*.py"))
    paths = [Path(model.__file__), Path(train.__file__), *package]
    return digest([torch.__version__, *map(code_of, paths)])


def identity(arm: Arm, settings: Settings, *context: str) -> str:
    """Equal for two runs only if they differ by no more than how their sums are rounded."""
    left_out = {*WIDTH_FLAGS, *MACHINE_FLAGS, "preset", "data", "multiple", "val_every"} - {"dtype"}
    values = {name: x for name, x in asdict(settings).items() if name not in left_out}
    if arm.control:
        values["control"] = arm.control, code_of(Path(controls.__file__))
    return digest([values, settings.model_config().widths, *context])


def custom_arms(texts: list[str]) -> list[Arm]:
    arms: list[Arm] = []
    for name, equals, flags in (text.partition("=") for text in texts):
        name = name.strip()
        is_plain = re.fullmatch(r"[^\W_][\w .,+-]*", name) and "--" not in name
        if not (equals and is_plain) or name in (arm.name for arm in arms):
            rule = '--arm must be "NAME=FLAGS", with a new name of plain words'
            raise UserError(f"{rule}, not {name!r}")
        arms.append(Arm(name, flags, None, arms[0].name if arms else name))
    if len(arms) < 2:
        raise UserError('custom needs two or more of --arm "NAME=FLAGS": the first is the baseline')
    return arms


def flags_of(arms: list[Arm], common: Values, custom: bool) -> dict[Arm, Values]:
    try:
        own = {arm: read_flags(shlex.split(arm.flags), train.PRESETS) for arm in arms}
    except ValueError as error:
        raise UserError(f"in an --arm: {error}") from None
    by_arms = {name for flags in own.values() for name in flags}
    ours = {"seed", "out", "resume", "init_from"}
    for name in sorted(common.keys() & (ours if custom else {*ours, *WIDTH_FLAGS, *by_arms})):
        raise UserError(f"the experiment sets {flag_of(name)} itself")
    shared = {*ours, "preset", "data", "vocab", "context", "val_tokens", *MACHINE_FLAGS}
    for name in sorted(by_arms & shared - {"dtype", "micro_batch"}):
        raise UserError(f"no arm can set {flag_of(name)}: all must be measured alike")
    return {arm: common | flags for arm, flags in own.items()}


def sweep(args: argparse.Namespace, arms: list[Arm], common: Values) -> str:
    """Add the experiment's missing rows to the CSV. Returns the name that they go under."""
    flags = flags_of(arms, common, args.experiment == "custom")
    settings = {arm: new_settings(flags[arm], train.PRESETS) for arm in arms}
    rows = read_rows(args.csv) if args.csv.exists() else []
    longest = max(settings.values(), key=lambda s: s.steps * s.batch_tokens)
    refuse_too_big(
        max(model.count_parameters(s.model_config()) for s in settings.values()), longest.device
    )
    data = open_tokens(longest, prepare_data.prepare)
    settings = {arm: replace(s, vocab=data.vocab_size) for arm, s in settings.items()}
    sizes = {arm: model.count_parameters(s.model_config()) for arm, s in settings.items()}
    if args.experiment == "custom" and len(set(map(identity, arms, settings.values()))) < len(arms):
        raise UserError("two arms would train the same run: give each --arm its own flags")
    code = code_hash()
    context = data.hash, code, pick_device(longest.device).type
    set_up = [(arm.name, identity(arm, settings[arm], *context)) for arm in arms]
    name = args.label or f"{args.experiment}-{digest([args.first_seed, *set_up])[1:7]}"

    largest = max(arms, key=sizes.__getitem__)
    plan = settings[largest], sizes[largest]
    devices = workers.worker_devices(*plan, args.jobs, args.seeds * len(arms))
    machine = workers.fix_machine(args.out / f"{name}.json", *plan, len(devices), args.seeds)

    def job(arm: Arm, seed: int) -> Job:
        given: Values = machine | flags[arm] | {"seed": seed}
        if longest.data in HUGE:  # by name, a shorter arm would fetch less of it
            given["data"] = str(data.path)
        folder = args.out / identity(
            arm, replace(settings[arm], seed=seed, dtype=given["dtype"]), *context
        )
        row = dict(experiment=name, arm=arm.name, seed=str(seed), baseline=arm.baseline, code=code)
        row |= dict(data_hash=data.hash, params=str(sizes[arm]), vocab=str(data.vocab_size))
        row["paper"] = "" if arm.paper is None or data.vocab_size == 257 else f"{arm.paper:.4f}"
        row["widths"] = " ".join(map(str, settings[arm].model_config().widths))
        row["settings"] = identity(arm, replace(settings[arm], dtype=None))
        row["run"] = re.sub(r"^(?=[^\w/.])", "./", folder.as_posix())  # no formula in a spreadsheet
        return Job(row, given, str(data.path), arm.control)

    by_name = {arm.name: arm for arm in arms}
    for old in (row for row in rows if row["experiment"] == name):
        new = job(by_name[old["arm"]], int(old["seed"])).row if old["arm"] in by_name else old
        same_run = Path(new["run"]).name == Path(old["run"]).name
        if old["code"] != code or old["baseline"] != new["baseline"] or not same_run:
            raise UserError(f"{args.csv} has {name} with other flags, data or code: change --label")

    jobs = [job(arm, args.first_seed + i) for i in range(args.seeds) for arm in arms]
    new_runs = sum(not job.is_stored for job in workers.missing(jobs, args.csv))
    threads = (machine | common)["threads"]
    plan = replace(settings[largest], threads=threads), sizes[largest]
    devices = workers.worker_devices(*plan, args.jobs, max(1, new_runs))
    say(f"{name}: {len(jobs)} runs, {new_runs} of them still to train, {len(devices)} at a time")
    say(f"each run's output is in a .log file in {args.out}, and its row goes to {args.csv}")
    with workers.helpers(jobs, args.csv, devices[1:]):
        workers.work(jobs, args.csv, devices[0], to_the_end=True)
    return name


@command(memory_flag="--jobs or --micro-batch")
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Run an experiment over paired seeds. Other flags go to train.py.")
    add = parser.add_argument
    add("experiment", choices=[*EXPERIMENTS, "custom"])
    add(
        "--arm", action="append", metavar="NAME=FLAGS", help="for custom; the first is the baseline"
    )
    add("--seeds", type=between(1, 1000), help="how many (default: the experiment's own)")
    add("--first-seed", type=between(0, 10**9), default=0, help="default: 0")
    add(
        "--jobs", type=between(1, 1024), help="runs at a time (default: one to a GPU, or to a core)"
    )
    add("--label", help="the name of these rows (default: the experiment and a hash of its set-up)")
    add("--out", type=Path, default="runs/sweep", help="for runs and figures (default: runs/sweep)")
    add("--csv", type=Path, help="rows are added to this file (default: results.csv under --out)")
    args, flags = parser.parse_known_args(argv)
    if args.label and not re.fullmatch(r"[A-Za-z][\w.-]*", args.label, re.ASCII):
        parser.error("--label must be a letter, then letters, digits, dots, dashes or underscores")
    if args.arm and args.experiment != "custom":
        parser.error(f"{args.experiment} has its own arms: --arm goes with custom")
    args.csv = args.csv or args.out / "results.csv"
    experiment = EXPERIMENTS.get(args.experiment) or Experiment(custom_arms(args.arm or []))
    args.seeds = args.seeds or experiment.seeds
    common = read_flags([*experiment.flags.split(), *flags], train.PRESETS)
    name = sweep(args, experiment.arms, common)
    rows = read_experiments(args.csv)[name]
    rows = [row for row in rows if int(row["seed"]) >= args.first_seed]
    report.report({name: rows}, args.out / f"{name}.png")


if __name__ == "__main__":
    main()
