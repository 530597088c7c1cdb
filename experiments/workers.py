"""Doing a sweep's runs. Any number of workers, on any machines that share its folder, split them.

There is no scheduler. A worker takes the first run that has no result and that nobody has locked,
so a killed worker's run is taken up by the next one that looks.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import train
from experiments import controls
from experiments.results import Row, add_row, key, read_rows
from taper import UserError
from tapered_lm.console import command, quoted, say
from tapered_lm.files import Busy, locked, write_json, write_whole
from tapered_lm.machine import choose_machine, memory_of, pick_device
from tapered_lm.runs import Diverged
from tapered_lm.settings import Settings, Values, as_flags, new_settings
from tapered_lm.tokens import TokenFolder

ROUNDING_FLAGS = "dtype", "compile", "threads", "micro_batch"  # a row's command needs them too


class Job(NamedTuple):
    row: Row  # all that is known before the run
    flags: Values  # as the user would give them
    tokens: str  # the token folder
    control: str = ""

    @property
    def is_stored(self) -> bool:
        return any(Path(self.row["run"], name).exists() for name in ("result.json", "diverged.txt"))


def cores() -> int:
    allowed = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    return min(len(allowed), torch.get_num_threads())


def worker_devices(settings: Settings, size: int, jobs: int | None, runs: int) -> list[str | None]:
    """A device for each worker: one to a GPU, or, for small models, about one to a core."""
    device = pick_device(settings.device)
    if device.type == "cuda" and ":" not in (settings.device or ""):
        gpus = torch.cuda.device_count()
        return [f"cuda:{i % gpus}" for i in range(min(jobs or gpus, runs))]
    if jobs is None and device.type == "cpu" and size < 3e7:
        # An extra worker can keep the cores busy to the end: on two, 9 runs go 3 at a time.
        fit = max(1, cores() // (settings.threads or 1))
        jobs = next((n for n in range(fit, fit * 3 // 2 + 1) if runs % n == 0), fit)
        tokens = min(settings.rows, settings.micro_batch) * settings.context
        activations = tokens * (
            10 * (settings.vocab or 0) + 700 * settings.layers * settings.d_model
        )
        jobs = int(min(jobs, memory_of(device) / (1.5e9 + activations)))  # bytes, roughly
    return [settings.device] * min(jobs or 1, runs)


def fix_machine(path: Path, settings: Settings, size: int, workers: int, seeds: int) -> Values:
    """Threads, precision and compiling. The first worker chooses them for the whole sweep."""
    with locked(path, wait=True):
        if not path.exists():
            machine = choose_machine(settings, size * seeds)  # one compile serves every seed
            threads = settings.threads or max(1, cores() // workers)
            write_json(path, dict(dtype=machine.dtype, compile=machine.compile, threads=threads))
    return json.loads(path.read_bytes())


def result_of(job: Job, device: str | None) -> dict[str, Any]:
    """Stored, resumed or new. A run that diverged has a loss of NaN."""
    folder = Path(job.row["run"])
    flags = job.flags | {"data": job.tokens, "device": device}
    if not job.is_stored:
        widths = new_settings(flags, train.PRESETS).model_config().widths
        hash_now = TokenFolder(Path(job.tokens)).hash
        if (" ".join(map(str, widths)), hash_now) != (job.row["widths"], job.row["data_hash"]):
            raise UserError(f"the schedules or the tokens in {job.tokens} changed during the sweep")
        if (folder / "ckpt.pt").exists():  # it knows the rest, which may have been spelt otherwise
            flags = {name: flags.get(name) for name in ("data", "device", *ROUNDING_FLAGS)}
            flags["resume"] = folder
        log = folder.with_suffix(".log")
        try:
            with log.open("a", encoding="utf-8") as output, contextlib.redirect_stdout(output):
                with controls.applied(job.control):
                    train.run(**flags, out=folder)
        except Diverged as error:
            write_whole(folder / "diverged.txt", [str(error).encode()])
    if (folder / "diverged.txt").exists():
        return {"val_loss": math.nan, "tokens_per_s": math.nan, "config": job.flags}
    return json.loads((folder / "result.json").read_bytes())


def finished_row(job: Job, result: dict[str, Any]) -> Row:
    used = {name: result["config"].get(name) for name in ROUNDING_FLAGS}
    script = ["-m", "experiments.controls", job.control] if job.control else ["train.py"]
    return job.row | {
        "val_loss": f"{result['val_loss']:.5f}",
        "tokens_per_s": f"{result['tokens_per_s']:.0f}",
        "command": quoted("python", *script, *as_flags(job.flags | used)),
    }


def missing(jobs: list[Job], csv: Path) -> list[Job]:
    done = set(map(key, read_rows(csv))) if csv.exists() else set()
    return [job for job in jobs if key(job.row) not in done]


def work(jobs: list[Job], csv: Path, device: str | None, to_the_end: bool) -> None:
    """Until no run is free; or, `to_the_end`, until every row is there."""
    order = [key(job.row) for job in jobs]
    row: Row = {}
    while left := missing(jobs, csv):
        # Seed by seed, so that an unfinished sweep is still paired; and first what is compiled.
        left.sort(key=lambda job: (int(job.row["seed"]), job.row["arm"] != row.get("arm")))
        began = time.monotonic()
        for job in left:
            with contextlib.suppress(Busy), locked(Path(job.row["run"])):
                was_stored = job.is_stored
                row = finished_row(job, result_of(job, device))
                add_row(csv, row, order)
                break
        else:
            if not to_the_end:
                return
            time.sleep(0.5)
            continue
        to_train = [job for job in missing(jobs, csv) if not job.is_stored]
        at_work = 1 + sum(Path(job.row["run"]).exists() for job in to_train)
        minutes = (time.monotonic() - began) / 60 * len(to_train) / at_work
        note = "stored" if was_stored else f"{len(to_train)} to go, {minutes:.0f} min"
        loss = "DIVERGED" if row["val_loss"] == "nan" else row["val_loss"]
        say(f"{row['arm']}, seed {row['seed']}: {loss} ({note})")


@contextlib.contextmanager
def helpers(jobs: list[Job], csv: Path, devices: list[str | None]) -> Iterator[None]:
    """More workers on this machine. Each stops, with a checkpoint, when its input closes."""
    search = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
    start = "import sys; del sys.path[0]; from experiments import workers; workers.helper()"
    with contextlib.ExitStack() as running:
        started = [
            subprocess.Popen([sys.executable, "-c", start], stdin=subprocess.PIPE, env=environment)
            for _ in devices
        ]
        inputs = [running.enter_context(process).stdin for process in started]
        for pipe, device in zip(inputs, devices, strict=True):
            assert pipe
            running.callback(pipe.close)  # all of them, before we wait for any
            pipe.write(json.dumps([jobs, str(csv), device]).encode() + b"\n")
            pipe.flush()
        yield


@command(memory_flag="--jobs or --micro-batch")
def helper() -> None:
    def stop_with_the_sweep() -> None:
        os.read(0, 1)
        signal.raise_signal(signal.SIGTERM)

    jobs, csv, device = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=stop_with_the_sweep, daemon=True).start()
    work([Job(*job) for job in jobs], Path(csv), device, to_the_end=False)
