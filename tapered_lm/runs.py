"""A run in progress: its log, its checkpoints, what it prints, and its result."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import taper
from model import GPT, count_parameters
from taper import UserError
from tapered_lm import checkpoints, run_folders
from tapered_lm.checkpoints import Checkpoint
from tapered_lm.console import RANK, quoted, say
from tapered_lm.files import write_json, write_whole
from tapered_lm.machine import Machine, any_process, machine_kind
from tapered_lm.settings import Settings
from tapered_lm.stopping import stop_requests
from tapered_lm.tokens import TokenFolder
from tapered_lm.validation import validate


class Diverged(UserError):
    pass


class Trainer(NamedTuple):
    """A model, and everything that it takes to step it."""

    settings: Settings
    data: TokenFolder
    machine: Machine
    gpt: GPT
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler


@dataclass
class Progress:
    step: int = 0
    log: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    timed_steps: int = 0
    timed_seconds: float = 0.0


class Run:
    def __init__(self, trainer: Trainer, folder: Path, stops: list[int], began: float) -> None:
        self.trainer, self.folder, self.stops, self.began = trainer, folder, stops, began
        self.settings, self.progress = trainer.settings, Progress()
        data, machine = trainer.data, trainer.machine
        self.args = asdict(self.settings) | {  # with what was found out at run time
            "data": str(data.path),
            "vocab": data.vocab_size,
            "dtype": machine.dtype,
            "compile": machine.compile,
            "machine": machine_kind(machine.device),
        }

    def start(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self.restore(checkpoint)
        self.announce()
        self.steps_left = range(self.progress.step, self.settings.steps)
        self.next_save = time.perf_counter() + 20
        if RANK == 0:
            if not checkpoint:
                write_json(self.folder / run_folders.FIRST_ARGS, self.args)
                self.save()
            for leftover in run_folders.FIRST_ARGS, "ckpt.partial":
                (self.folder / leftover).unlink(missing_ok=True)
            # The checkpoint holds the log up to its step, so rows after it never appear twice.
            write_whole(self.folder / "log.jsonl", map(as_line, self.progress.log))
        self.step_began = time.perf_counter()

    def log(self, step: int, loss: Tensor, lr: float) -> None:
        """Called after each step. It reads the loss only to print it: reading stalls a GPU."""
        progress, is_last = self.progress, step == self.settings.steps
        progress.step = step
        row = None
        if step == 1 or step % min(100, max(1, self.settings.steps // 20)) == 0 or is_last:
            row = {"step": step, "loss": loss.item(), "lr": lr}
        if step > self.steps_left.start + 2 or is_last:  # the first two warm up
            progress.timed_steps += 1
            progress.timed_seconds += time.perf_counter() - self.step_began
        if row:
            self.add_row(row)
        stopping = any_process(bool(self.stops))
        if stopping or is_last or time.perf_counter() > self.next_save:
            self.save()
        if stopping:
            say(f"stopped: continue with {quoted('--resume', self.folder)}")
            raise KeyboardInterrupt
        self.step_began = time.perf_counter()

    def add_row(self, row: dict[str, Any]) -> None:
        progress, steps = self.progress, self.settings.steps
        if not math.isfinite(row["loss"]):
            raise self.diverged(f"the loss is {row['loss']}")
        progress.log.append(row)
        if RANK == 0:
            with (self.folder / "log.jsonl").open("ab") as file:
                file.write(as_line(row))
        line = f"step {progress.step}/{steps}  loss {row['loss']:.4f}"
        if progress.timed_steps:
            tokens_left = (steps - progress.step) * self.settings.batch_tokens
            left = timedelta(seconds=round(tokens_left / self.tokens_per_s))
            line += f"  {self.tokens_per_s:,.0f} tokens/s  {left} left"
        say(line)

    @property
    def tokens_per_s(self) -> float:
        return self.settings.batch_tokens * self.progress.timed_steps / self.progress.timed_seconds

    def diverged(self, sign: str) -> Diverged:
        advice = f"try a lower --lr; {self.folder} keeps the last good checkpoint"
        return Diverged(f"{sign} at step {self.progress.step}: {advice}")

    def save(self) -> None:
        start, (_, data, _, gpt, optimizers, scaler) = time.perf_counter(), self.trainer
        if not all(p.isfinite().all() for p in gpt.parameters()):
            raise self.diverged("the weights are not finite")
        self.progress.seconds = start - self.began
        contents = vars(self.progress) | {
            "args": self.args,
            "config": asdict(gpt.config),
            "data_hash": data.hash,
            "tokenizer": data.vocabulary,
            "model": gpt.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
            "scaler": scaler.state_dict(),
        }
        if RANK == 0:
            checkpoints.save(self.folder / "ckpt.pt", contents)
        # Again in 20 s, or later if that would cost over 2% of the run.
        self.next_save = time.perf_counter() + max(20, 50 * (time.perf_counter() - start))

    def restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint["data_hash"] != self.trainer.data.hash:
            raise UserError(f"{self.settings.data} is not the data that {self.folder} began with")
        states = checkpoint.pop("optimizers")
        for optimizer, state in zip(self.trainer.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        if checkpoint["scaler"]:
            self.trainer.scaler.load_state_dict(checkpoint["scaler"])
        self.progress = Progress(**{item.name: checkpoint[item.name] for item in fields(Progress)})
        self.began -= self.progress.seconds

    def announce(self) -> None:
        settings, data, machine, gpt, *_ = self.trainer
        # A resumed run has its checkpoint's widths, whatever the schedule says today.
        stored = taper.Profile("resumed", list(gpt.config.widths), "")
        profile = stored if settings.resume else taper.from_flags(settings)
        size = count_parameters(gpt.config)
        twin = count_parameters(replace(gpt.config, widths=[settings.d_ff] * settings.layers))
        passes = settings.steps * settings.batch_tokens / data.size("train")
        say(
            f"{taper.chart(profile, settings.d_ff)}\n"
            f"{settings.mixer}: {size:,} parameters (uniform twin {twin:,})\n"
            f"{machine}; run in {self.folder}\n"
            f"{settings.steps:,} steps of {settings.rows} x {settings.context} tokens: "
            f"{passes:.2f} passes over the data"
        )

    def finish(self) -> dict[str, Any]:
        """Validate, and return what is written to result.json."""
        settings, data, machine, gpt, *_ = self.trainer
        val = validate(gpt, data, settings.val_tokens, machine.dtype)
        if not val.loss < 700:  # NaN, or a perplexity that overflows
            raise self.diverged(f"the validation loss is {val.loss}")
        result = {
            "val_loss": val.loss,
            "val_bpb": val.bits_per_byte,
            "val_tokens": val.tokens,
            "params": count_parameters(gpt.config),
            "widths": gpt.config.widths,
            "tokens": settings.steps * settings.batch_tokens,
            "tokens_per_s": self.tokens_per_s,
            "seconds": time.perf_counter() - self.began,
            "data_hash": data.hash,
            "val_hash": data.meta["val_hash"],
            "config": self.args,
        }
        if RANK == 0:
            write_json(self.folder / "result.json", result)
        say(
            f"validation loss {val.loss:.4f}, perplexity {math.exp(val.loss):.2f}, "
            f"{val.bits_per_byte:.3f} bits per byte; {result['seconds']:.0f} s in all"
        )
        return result


def as_line(row: dict[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


@contextlib.contextmanager
def recording(trainer: Trainer, checkpoint: Checkpoint | None, began: float) -> Iterator[Run]:
    """Inside this, the folder is ours, and a request to stop waits for the end of the step."""
    # Python sees a signal only while it runs. These hooks let it, a few times in each backward.
    for block in trainer.gpt.blocks:
        next(block.parameters()).register_post_accumulate_grad_hook(lambda _: None)
    with run_folders.claimed(trainer.settings) as folder, stop_requests(defer=True) as stops:
        run = Run(trainer, folder, stops, began)
        run.start(checkpoint)
        yield run
        if stops:  # asked during the last validation: the run is whole, but its caller must end
            raise KeyboardInterrupt
