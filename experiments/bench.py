"""Time the real training step, evaluation and generation. Other flags go to train.py.

    python -m experiments.bench --mixers attention --layers 9 --d-model 192 --compile

Uniform and tapered steps alternate, so that a drifting clock speed touches both alike.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

import model
import train
from tapered_lm.console import Parser, between, command, say
from tapered_lm.machine import DTYPES, torch_set_up
from tapered_lm.settings import Settings, new_settings, read_flags
from tapered_lm.tokens import TokenFolder, write_folder
from tapered_lm.validation import validate


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def interleaved(
    jobs: Sequence[Callable[[], object]], device: torch.device, budget: float
) -> list[float]:
    """Each job's median time, over at least three rounds and about `budget` seconds."""
    rounds: list[list[float]] = []
    while len(rounds) < 3 or sum(map(sum, rounds)) < budget:
        rounds.append([seconds(job, device) for job in jobs])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def matmul_peak(device: torch.device, dtype: str) -> float:
    """The most FLOP/s that a square matmul reaches here."""
    rates = []
    for n in (1024, 2048) if device.type == "cpu" else (4096, 8192):
        a = torch.randn(n, n, device=device).to(DTYPES[dtype])
        rates.append(2 * n**3 / interleaved([partial(torch.mm, a, a.T)], device, 0.5)[0])
    return max(rates)


def flops_per_token(gpt: model.GPT) -> int:
    """6 for each weight of a linear layer, and 6 T d for each causal attention layer.

    nanoGPT counts the masked half of attention too. Work inside the memories is not counted.
    """
    modules, config = list(gpt.modules()), gpt.config
    weights = sum(m.weight.numel() for m in modules if isinstance(m, torch.nn.Linear))
    attention = sum(isinstance(m, model.Attention) for m in modules)
    return 6 * weights + 6 * attention * config.context * config.d_model


def peak_memory(work: Callable[[], object], device: torch.device) -> float:
    """The most bytes that `work` holds at once, on top of the weights and optimizer state."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs into the table
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return float(torch.tensor(changes).cumsum(0).max()) if device.type == "cpu" else float("nan")


def random_tokens(settings: Settings, folder: Path) -> TokenFolder:
    """Speed does not depend on the text, so no preset's corpus is fetched."""
    vocab = settings.vocab or TokenFolder(Path(settings.data)).vocab_size
    ids = np.random.default_rng(0).integers(vocab, size=64 * settings.context + 1, dtype="<u2")
    meta = {"sources": [], "tokenizer": ["?"] * (vocab - 1)}
    write_folder(folder, meta, iter([ids]), iter([ids]))
    return TokenFolder(folder)


def bench(settings: Settings, data: TokenFolder, multiples: list[int], budget: float) -> None:
    arms = {"uniform": replace(settings, taper="uniform")}
    arms |= {f"cosine/{m}": replace(settings, taper="cosine", multiple=m) for m in multiples}
    rows = min(settings.rows, 8 * settings.micro_batch)  # to keep a step short
    trainers, steps, first = [], [], []
    for arm_settings in arms.values():
        began = time.perf_counter()
        trainer = train.set_up(arm_settings, data)
        short = trainer._replace(settings=replace(settings, batch_tokens=rows * settings.context))
        trainers.append(trainer)
        steps.append(partial(train.loop, short, range(1), log=lambda *_: None))
        first.append(time.perf_counter() - began + seconds(steps[-1], trainer.machine.device))
    machine, tokens = trainer.machine, rows * settings.context
    device, scored = machine.device, min(rows, 64) * settings.context
    peak = matmul_peak(device, machine.dtype)
    times = interleaved(steps, device, budget)
    scoring = [partial(validate, t.gpt, data, scored, machine.dtype) for t in trainers]
    evaluation = interleaved(scoring, device, budget / 4)
    prompt = train.get_batch(settings, data, 0)[:1, : max(1, settings.context // 2)].to(device)
    writing = [partial(model.generate, t.gpt, prompt, 32) for t in trainers]
    generation = interleaved(writing, device, budget / 4)
    say(f"\n{settings.mixer}: {machine}")
    say(f"{rows} x {settings.context} tokens a step; matmul peak {peak / 1e9:,.0f} GFLOP/s")
    say("             train/s  of uniform  of peak  first step   step MB     eval/s  generate/s")
    for i, (arm, trainer) in enumerate(zip(arms, trainers, strict=True)):
        speed = tokens / times[i]
        share = speed * flops_per_token(trainer.gpt) / peak
        trainer.gpt.zero_grad()
        say(
            f"{arm:10} {speed:9,.0f} {times[0] / times[i]:11.3f} {share:8.1%} {first[i]:9.1f} s "
            f"{peak_memory(steps[i], device) / 1e6:9,.0f} {scored / evaluation[i]:10,.0f} "
            f"{32 / generation[i]:11,.0f}"
        )


@command(memory_flag="--micro-batch")
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Tokens a second, uniform and tapered. Other flags go to train.py.")
    add = parser.add_argument
    add("--mixers", "--mixer", nargs="+", choices=model.MIXERS, default=list(model.MIXERS))
    add(
        "--multiples",
        nargs="+",
        type=between(1, 2**16),
        default=[16],
        help="a tapered arm for each",
    )
    add("--seconds", type=float, default=8, help="spent timing each backbone's steps (default: 8)")
    args, flags = parser.parse_known_args(argv)
    for mixer in args.mixers:
        settings = new_settings(
            read_flags([*flags, "--mixer", mixer], train.PRESETS), train.PRESETS
        )
        with tempfile.TemporaryDirectory() as scratch, torch_set_up(settings):
            bench(
                settings, random_tokens(settings, Path(scratch, "t")), args.multiples, args.seconds
            )


if __name__ == "__main__":
    main()
