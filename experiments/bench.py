"""Time the real training step, evaluation and generation. Other flags go to train.py.

    python -m experiments.bench --mixers attention --layers 9 --d-model 192 --compile

Uniform and tapered steps alternate, so that a drifting clock speed touches both alike.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

import model
import train
from prepare_data import say


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def interleaved(
    jobs: list[Callable[[], object]], device: torch.device, budget: float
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
        a = torch.randn(n, n, device=device).to(train.DTYPES[dtype])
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


def evaluate(trainer: train.Trainer, batch: torch.Tensor) -> None:
    with train.autocast(trainer.device, trainer.args.dtype):
        train.total_nats(trainer.gpt, batch)


def bench(mixer: str, multiples: list[int], flags: list[str], budget: float) -> None:
    arms = {"uniform": ["--taper=uniform"]}
    arms |= {f"cosine/{m}": ["--taper=cosine", f"--multiple={m}"] for m in multiples}
    trainers = []
    for arm_flags in arms.values():
        args = train.parse([*flags, "--mixer", mixer, *arm_flags])
        args.vocab = args.vocab or train.open_data(args)["vocab_size"]
        device = train.pick_device(args.device)
        train.settle_machine(args, device)
        trainers.append(train.Trainer(args, train.model_config(args), device))
    rows = min(args.batch_tokens // args.context, 8 * args.micro_batch)  # to keep a step short
    batch = torch.randint(args.vocab, (rows, args.context + 1), device=device)
    steps: list[Callable[[], object]] = [partial(t.step, batch, 1e-4) for t in trainers]
    first = [seconds(step, device) for step in steps]
    peak = matmul_peak(device, args.dtype)
    times = interleaved(steps, device, budget)
    part = batch[: args.micro_batch]
    evaluation = interleaved([partial(evaluate, t, part) for t in trainers], device, budget / 4)
    prompt = batch[:1, : max(1, args.context // 2)]
    generation = interleaved(
        [partial(model.generate, t.gpt, prompt, 32) for t in trainers], device, budget / 4
    )
    tokens, scored = rows * args.context, len(part) * args.context
    say(f"\n{mixer}: {device}, {args.dtype}, {'' if args.compile else 'not '}compiled")
    say(f"{rows} x {args.context} tokens a step; matmul peak {peak / 1e9:,.0f} GFLOP/s")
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, allow_abbrev=False)
    parser.description = "Tokens a second, uniform and tapered. Other flags go to train.py."
    add = parser.add_argument
    add("--mixers", "--mixer", nargs="+", choices=model.MIXERS, default=list(model.MIXERS))
    add("--multiples", nargs="+", type=train.positive, default=[16], help="a tapered arm for each")
    add("--seconds", type=float, default=8, help="spent timing each backbone's steps (default: 8)")
    args, flags = parser.parse_known_args(argv)
    with train.one_line_errors():
        for mixer in args.mixers:
            torch.compiler.reset()
            bench(mixer, args.multiples, flags, args.seconds)


if __name__ == "__main__":
    main()
