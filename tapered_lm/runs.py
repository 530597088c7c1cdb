"""A run in progress: its log, its checkpoints, what it prints, and its result."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model import count_parameters
from taper import UserError
from tapered_lm import checkpoints, figures, run_folders
from tapered_lm.best import Best
from tapered_lm.checkpoints import Checkpoint
from tapered_lm.console import RANK, quoted, say
from tapered_lm.files import write_json, write_whole
from tapered_lm.machine import any_process, machine_kind
from tapered_lm.messages import announce
from tapered_lm.stopping import stop_requests
from tapered_lm.trainer import Trainer
from tapered_lm.validation import validate


class Diverged(UserError):
    pass


@dataclass
class Progress:
    step: int = 0
    log: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0.0
    timed_steps: int = 0
    timed_seconds: float = 0.0
    parents: list[dict[str, Any]] = field(default_factory=list)  # through --init-from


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
            "threads": torch.get_num_threads(),
            "machine": machine_kind(machine.device),
            "val_sample": self.settings.val_sample,
        }
        self.best = Best(folder / "best.pt", trainer)

    def start(self, checkpoint: Checkpoint | None) -> None:
        resumes = checkpoint is not None and "optimizers" in checkpoint
        if checkpoint and resumes:
            self.restore(checkpoint)
        elif checkpoint:
            self.progress.parents = checkpoint["parents"]
        self.steps_left = range(self.progress.step, self.settings.steps)
        self.next_save = time.perf_counter() + 20
        if RANK == 0:
            if not resumes:
                write_json(self.folder / run_folders.FIRST_ARGS, self.args)
                self.save()
            for leftover in run_folders.FIRST_ARGS, "ckpt.partial":
                (self.folder / leftover).unlink(missing_ok=True)
            # The checkpoint holds the log up to its step, so rows after it never appear twice.
            write_whole(self.folder / "log.jsonl", map(as_line, self.progress.log))
        self.step_began = time.perf_counter()

    def log(self, step: int, loss: Tensor, lr: float, grad_norm: Tensor) -> None:
        """Called after each step. It reads the loss only to print it: reading stalls a GPU."""
        settings, progress = self.settings, self.progress
        progress.step, is_last = step, step == settings.steps
        validates = settings.val_interval and (step % settings.val_interval == 0 or is_last)
        prints = step == 1 or step % min(100, max(1, settings.steps // 20)) == 0 or is_last
        row: dict[str, Any] | None = None
        if prints or validates:
            norm = grad_norm.item()  # in fp16, it is infinite when a step is skipped
            row = {"step": step, "loss": loss.item(), "lr": lr}
            row["grad_norm"] = norm if math.isfinite(norm) else None
        if step > self.steps_left.start + 2 or is_last:  # the first two warm up
            progress.timed_steps += 1
            progress.timed_seconds += time.perf_counter() - self.step_began
        if row:
            self.check(row["loss"])
            if validates:
                row["val_loss"] = self.validate_sample()
            self.add_row(row)
        stopping = any_process(bool(self.stops))
        if stopping or is_last or time.perf_counter() > self.next_save:
            self.save()
        if stopping:
            say(f"stopped: continue with {quoted('--resume', self.folder)}")
            raise KeyboardInterrupt
        self.step_began = time.perf_counter()

    def check(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise self.diverged(f"the loss is {loss}")
        if self.progress.step == self.settings.steps and self.progress.log:
            guessing = math.log(self.trainer.data.vocab_size)
            if loss > max(guessing, self.progress.log[0]["loss"]) + 1:
                raise self.diverged(f"the loss is {loss:.1f}, where guessing gives {guessing:.1f},")

    def validate_sample(self) -> float:
        settings, data, machine, gpt, *_ = self.trainer
        loss = validate(gpt, data, settings.val_sample, machine.dtype).loss
        if not math.isfinite(loss):
            raise self.diverged(f"the validation loss is {loss}")
        if loss < min(
            (row.get("val_loss", math.inf) for row in self.progress.log), default=math.inf
        ):
            self.best.keep(self.snapshot())
        return loss

    def add_row(self, row: dict[str, Any]) -> None:
        progress, steps = self.progress, self.settings.steps
        progress.log.append(row)
        if RANK == 0:
            with (self.folder / "log.jsonl").open("ab") as file:
                file.write(as_line(row))
        line = f"step {progress.step}/{steps}  loss {row['loss']:.4f}"
        if "val_loss" in row:
            line += f"  validation {row['val_loss']:.4f}"
        if progress.timed_steps:
            tokens_left = (steps - progress.step) * self.settings.batch_tokens
            left = timedelta(seconds=round(tokens_left / self.tokens_per_s))
            line += f"  {self.tokens_per_s:,.0f} tokens/s  {left} left"
        say(line)

    @property
    def tokens_per_s(self) -> float:
        return self.settings.batch_tokens * self.progress.timed_steps / self.progress.timed_seconds

    def diverged(self, sign: str) -> Diverged:
        advice = f"try a lower --lr; {self.folder} keeps its last checkpoint"
        return Diverged(f"{sign} at step {self.progress.step}: {advice}")

    def save(self) -> None:
        start, (*_, gpt, optimizers, scaler) = time.perf_counter(), self.trainer
        if not all(p.isfinite().all() for p in gpt.parameters()):
            raise self.diverged("the weights are not finite")
        self.progress.seconds = start - self.began
        if RANK == 0:
            self.best.save()
            state = {
                "optimizers": [x.state_dict() for x in optimizers],
                "scaler": scaler.state_dict(),
            }
            checkpoints.save(self.folder / "ckpt.pt", vars(self.progress) | self.snapshot() | state)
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
        self.progress = Progress(
            **{k: checkpoint[k] for k in vars(self.progress) if k in checkpoint}
        )
        self.began -= self.progress.seconds

    def finish(self) -> dict[str, Any]:
        """Validate, and return what is written to result.json."""
        settings, data, machine, gpt, *_ = self.trainer
        val = validate(gpt, data, settings.val_tokens, machine.dtype)
        if not val.loss < 700:  # NaN, or a perplexity that overflows
            raise self.diverged(f"the validation loss is {val.loss}")
        best_step, best_loss = self.best.settle(val.loss)
        result = {
            "val_loss": val.loss,
            "val_bpb": val.bits_per_byte,
            "val_tokens": val.tokens,
            "best_val_loss": best_loss,
            "best_step": best_step,
            "params": count_parameters(gpt.config),
            "widths": gpt.config.widths,
            "tokens": settings.steps * settings.batch_tokens,
            "tokens_per_s": self.tokens_per_s,
            "seconds": time.perf_counter() - self.began,
            "data_hash": data.hash,
            "val_hash": data.meta["val_hash"],
            "parents": self.progress.parents,
            "config": self.args,
        }
        if RANK == 0:
            write_json(self.folder / "result.json", result)
        say(
            f"validation loss {val.loss:.4f}, perplexity {math.exp(val.loss):.2f}, "
            f"{val.bits_per_byte:.3f} bits per byte; {result['seconds']:.0f} s in all"
        )
        if best_step != settings.steps:
            say(
                f"Validation turned and rose: it was {best_loss:.4f} at step {best_step}, and "
                f"{self.folder / 'best.pt'} has those weights. Try more text, or fewer --steps."
            )
        if RANK == 0 and (axes := figures.panels(2, 9.2, 3.6)):
            figures.draw_curves([figures.read_curves(self.folder)], *axes)
            figures.save(axes, self.folder / "curves.png")
        return result

    def snapshot(self) -> Checkpoint:
        """What it takes to use the model as it is now."""
        data, gpt = self.trainer.data, self.trainer.gpt
        return {
            "step": self.progress.step,
            "parents": self.progress.parents,
            "args": self.args,
            "config": asdict(gpt.config),
            "data_hash": data.hash,
            "tokenizer": data.vocabulary,
            "model": gpt.state_dict(),
            "probe": checkpoints.probe(gpt),
        }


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
        announce(trainer, folder)
        yield run
        if stops:  # asked during the last validation: the run is whole, but its caller must end
            raise KeyboardInterrupt
