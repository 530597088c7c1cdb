"""Train a GPT, tapered or not (section 3.1): the presets, the recipe and the loop.

    python train.py --taper cosine --start 1.5 --end 0.5
    result = train.run(taper="cosine", start=1.5, end=0.5)

Two runs with one seed see the same batches in the same order and are scored on the same tokens,
so their difference is the model's alone. `python train.py --help` lists the settings.
"""

import functools
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import prepare_data
from model import GPT, count_parameters
from tapered_lm.batching import Subject
from tapered_lm.checkpoints import Checkpoint, trained_model
from tapered_lm.console import command, say
from tapered_lm.machine import average_across_processes, choose_machine, share, torch_set_up
from tapered_lm.messages import next_steps
from tapered_lm.run_folders import settings_and_checkpoint
from tapered_lm.runs import recording
from tapered_lm.sampling import show_sample
from tapered_lm.settings import Settings, as_flags, read_flags
from tapered_lm.tokens import TokenFolder, open_tokens
from tapered_lm.trainer import Trainer

# Section 3.1 gives the batch, context, rate, vocabulary and token counts (30B, 50B and 100B).
# OURS: the corpus and the model dimensions, which we do not know.
PAPER = dict(data="fineweb-edu", vocab=32000, context=4096, batch_tokens=2**19, lr=4e-4, layers=24)
LARGE = dict(warmup=0.02, val_tokens=2**22, chunk=64)
# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": dict(data="stdlib", vocab=257, layers=6, d_model=128, heads=4, d_ff=384, context=128,
                 steps=1000, batch_tokens=2048, micro_batch=32, lr=3e-3),
    "deep": dict(data="books", vocab=1024, layers=24, d_model=64, heads=1, d_ff=256, context=64,
                 steps=800, batch_tokens=2048, micro_batch=32, lr=3e-3, init="gpt2"),
    "small": dict(data="tinystories", vocab=8192, layers=9, d_model=384, heads=6, d_ff=1024,
                  context=512, steps=4000, batch_tokens=2**15, micro_batch=16, lr=2e-3, chunk=64),
    "124m": dict(data="fineweb-edu", vocab=50257, layers=12, d_model=768, heads=12, d_ff=2048,
                 context=1024, steps=19073, batch_tokens=2**19, micro_batch=16, lr=6e-4, **LARGE),
    "440m": dict(d_model=1024, heads=16, d_ff=4096, steps=57220, micro_batch=4, **PAPER, **LARGE),
    "760m": dict(d_model=1536, heads=24, d_ff=4096, steps=95367, micro_batch=4, tied=False,
                 **PAPER, **LARGE),
    "1.3b": dict(d_model=2048, heads=32, d_ff=5504, steps=190735, micro_batch=2, tied=False,
                 **PAPER, **LARGE),
}
# fmt: on


# ---- The recipe


@functools.lru_cache(maxsize=2)
def shuffled(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(n)


def get_batch(settings: Settings, data: TokenFolder, step: int) -> Tensor:
    """(B, context + 1) tokens, a function of (seed, step). A pass reads every window once."""
    n = data.count_windows("train", settings.context)
    rows = share(range(step * settings.rows, (step + 1) * settings.rows))  # GPUs split the rows
    windows = [shuffled(n, settings.seed, epoch=row // n)[row % n] for row in rows]
    return torch.from_numpy(data.read_windows("train", windows, settings.context))


def learning_rate(settings: Settings, step: int) -> float:
    """Cosine annealing (3.1). OURS: the linear warm-up, and the end at 0."""
    warmup = int(settings.warmup * settings.steps)
    if step < warmup:
        return settings.lr * (step + 1) / warmup
    angle = math.pi * (step - warmup) / (settings.steps - warmup)
    return settings.lr * (1 + math.cos(angle)) / 2


def make_optimizers(gpt: GPT, name: str) -> list[torch.optim.Optimizer]:
    """AdamW with weight decay 0.1 (3.1). OURS: the betas, and no decay on norms and biases."""
    optimizers: list[torch.optim.Optimizer] = []
    rest = list(gpt.parameters())
    if name == "muon":  # OURS, as a control: it takes the blocks' projections, at AdamW's rate
        layers = [m for m in gpt.blocks.modules() if isinstance(m, nn.Linear)]
        hidden = [layer.weight for layer in layers if layer.bias is None]
        rest = [p for p in rest if not any(p is weight for weight in hidden)]
        optimizers.append(
            torch.optim.Muon(hidden, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        )
    groups = [
        {"params": [p for p in rest if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in rest if p.ndim == 1], "weight_decay": 0.0},
    ]
    return [*optimizers, torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)]


def batch_loss(gpt: nn.Module, batch: Tensor) -> Tensor:
    """The mean of -log p(next token), in nats."""
    logits, targets = gpt(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    # Under a CPU's autocast this would first copy the logits, the largest tensor, to fp32.
    with torch.autocast(batch.device.type, enabled=False):
        return F.cross_entropy(logits, targets, reduction="none").float().mean()


# ---- The loop


def loop(trainer: Trainer, steps: range, log: Callable[..., None]) -> None:
    settings, data, machine, gpt, optimizers, scaler = trainer
    forward = machine.fast(batch_loss)  # in mixed precision, and perhaps compiled
    for step in steps:
        lr = learning_rate(settings, step)
        batch = get_batch(settings, data, step).to(machine.device, non_blocking=True)

        # Forward and backward, a few rows at a time to fit in memory. The gradients add up.
        gpt.zero_grad()
        loss = torch.zeros((), device=machine.device)
        for part in batch.split(settings.micro_batch):
            part_loss = forward(gpt, part) * (len(part) / len(batch))
            scaler.scale(part_loss).backward()
            loss += part_loss.detach()
        average_across_processes(loss, gpt)

        # OURS: clip the gradient's norm to 1.
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(gpt.parameters(), 1.0, foreach=not loss.is_mps)

        if not scaler.is_enabled() or norm.isfinite():  # in fp16, an overflow skips the step
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = lr
                optimizer.step()
        scaler.update()

        log(step + 1, loss, lr, norm)  # now and then, this prints, validates or saves


# ---- A run, from its flags to its result


def set_up(settings: Settings, data: TokenFolder, checkpoint: Checkpoint | None = None) -> Trainer:
    if checkpoint:
        gpt = trained_model(checkpoint)
    else:
        gpt = GPT(settings.model_config(data.vocab_size))
    machine = choose_machine(settings, count_parameters(gpt.config))  # device and precision
    gpt.to(machine.device)
    first_rows = get_batch(settings, data, 0)[: settings.micro_batch]
    machine = machine.tried_on(batch_loss, gpt, first_rows)  # compiles now, if at all
    # fp16's small gradients would underflow, so there the loss is scaled up. Else this is idle.
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.dtype == "fp16")
    return Trainer(settings, data, machine, gpt, make_optimizers(gpt, settings.optimizer), scaler)


def train(argv: Sequence[str]) -> dict[str, Any]:
    began, given = time.perf_counter(), read_flags(argv, PRESETS)
    with settings_and_checkpoint(given, PRESETS) as (settings, checkpoint), torch_set_up(settings):
        data = open_tokens(settings, prepare_data.prepare, checkpoint)  # tokenised on first use
        trainer = set_up(settings, data, checkpoint)
        with recording(trainer, checkpoint, began) as record:
            loop(trainer, record.steps_left, record.log)
            result = record.finish()  # the mean of -log p on the validation tokens
    say("A sample:")
    bpe = prepare_data.tokenizer(data.vocabulary)
    show_sample(Subject(trainer.gpt.eval(), bpe, settings.context, trainer.machine.device), "\n")
    next_steps(trainer, record.folder, PRESETS)
    return result


def run(**flags: Any) -> dict[str, Any]:
    """Train from Python. The keywords are the flags, and the result is what result.json holds."""
    return train(as_flags(flags))


@command(memory_flag="--micro-batch, which changes only rounding, or else --context")
def main(argv: Sequence[str] | None = None) -> None:
    train(sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    main()
