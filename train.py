"""Train a GPT, tapered or not: presets, the training loop and checkpoints.

    python train.py --taper cosine --start 1.5 --end 0.5

Two runs with one seed see the same batches in the same order and are scored on the same tokens,
so their difference is the model's alone. The training is all in the first half, down to run().
"""

import argparse
import contextlib
import ctypes
import functools
import itertools
import json
import math
import os
import platform
import re
import signal
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import prepare_data
import taper
from model import GPT, MIXERS, Config, LanguageModel, generate, log_probs

FORMAT = 1
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # by torchrun
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Section 3.1 gives the batch, context, rate, vocabulary and token counts (30B, 50B and 100B).
# OURS: the corpus and the model dimensions, which we do not know.
PAPER = dict(data="fineweb-edu", vocab=32000, context=4096, batch_tokens=2**19, lr=4e-4, layers=24)
LARGE = dict(warmup=0.02, val_tokens=2**22, chunk=64)
# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": dict(data="stdlib", vocab=257, layers=6, d_model=128, heads=4, d_ff=384, context=128,
                 steps=1000, batch_tokens=2048, micro_batch=32, lr=3e-3),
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
MACHINE_FLAGS = {"device", "dtype", "compile", "micro_batch", "data", "resume"}  # free on --resume


class Diverged(ValueError):
    pass


# ---- Batches. A window is context + 1 tokens: the inputs, and one more for the last target.


def count_windows(path: Path, context: int) -> int:
    return (path.stat().st_size // 2 - 1) // context


def read_windows(path: Path, windows: Sequence[int], context: int) -> Tensor:
    """(len(windows), context + 1) tokens. Read by offset: a memory map would grow as it is used."""
    rows = np.empty((len(windows), context + 1), "<u2")
    with path.open("rb", buffering=0) as file:
        for row, window in zip(rows, windows, strict=True):
            file.seek(2 * int(window) * context)
            if file.readinto(row.data) != row.nbytes:
                raise OSError(f"{path} changed during the run")
    return torch.from_numpy(rows.astype(np.int64))


@functools.lru_cache(maxsize=2)
def shuffled(n: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(n)


def get_batch(args: argparse.Namespace, step: int) -> Tensor:
    """A function of (seed, step) alone. Each pass over the data reads every window once."""
    path, rows = Path(args.data, "train.bin"), args.batch_tokens // args.context
    n = count_windows(path, args.context)
    mine = range(step * rows, (step + 1) * rows)[RANK::WORLD]  # this process's share
    windows = [shuffled(n, args.seed, epoch=i // n)[i % n] for i in mine]
    return read_windows(path, windows, args.context)


# ---- One step


def learning_rate(args: argparse.Namespace, step: int) -> float:
    """Cosine annealing (3.1). OURS: the linear warm-up, and the end at 0."""
    warmup = int(args.warmup * args.steps)
    if step < warmup:
        return args.lr * (step + 1) / warmup
    return args.lr * (1 + math.cos(math.pi * (step - warmup) / (args.steps - warmup))) / 2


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


def batch_loss(model: nn.Module, batch: Tensor) -> Tensor:
    logits, targets = model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    # Under a CPU's autocast this would first copy the logits, the largest tensor, to fp32.
    with torch.autocast(batch.device.type, enabled=False):
        return F.cross_entropy(logits, targets, reduction="none").float().mean()


class Trainer:
    """A model, and everything that it takes to step it."""

    def __init__(self, args: argparse.Namespace, config: Config, device: torch.device) -> None:
        self.args, self.device = args, device
        self.gpt = GPT(config).to(device)
        self.optimizers = make_optimizers(self.gpt, args.optimizer)
        # fp16's small gradients would underflow, so there the loss is scaled up. Else it is idle.
        self.scaler = torch.amp.GradScaler(device.type, enabled=args.dtype == "fp16")
        self.model: Any = nn.parallel.DistributedDataParallel(self.gpt) if WORLD > 1 else self.gpt
        self.loss = compiled(batch_loss, device) if args.compile else batch_loss
        self.has_stepped = False

    def step(self, batch: Tensor, lr: float) -> Tensor:
        batch = batch.to(self.device)
        loss = self.gradients(batch) if self.has_stepped else self.first_gradients(batch)
        self.has_stepped = True
        # OURS: clip the gradient's norm to 1. In fp16 it is still multiplied by the scale.
        max_norm = 1.0 * self.scaler.get_scale()
        nn.utils.clip_grad_norm_(self.gpt.parameters(), max_norm, foreach=self.device.type != "mps")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            self.scaler.step(optimizer)
        self.scaler.update()
        return loss

    def gradients(self, batch: Tensor) -> Tensor:
        """Accumulate the batch's gradient over micro-batches, and return its mean loss."""
        self.gpt.zero_grad()
        total, parts = torch.zeros((), device=self.device), batch.split(self.args.micro_batch)
        for part in parts:
            wait = WORLD > 1 and part is not parts[-1]  # processes exchange gradients once a step
            with self.model.no_sync() if wait else contextlib.nullcontext():
                with autocast(self.device, self.args.dtype):
                    loss = self.loss(self.model, part) * (len(part) / len(batch))
                self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def first_gradients(self, batch: Tensor) -> Tensor:
        """torch.compile works lazily, so a missing compiler shows only here."""
        try:
            return self.gradients(batch)
        except Exception as error:
            if not self.args.compile or out_of_memory(error):
                raise
            say(f"torch.compile failed ({error!r:.80}...): going on without it")
            self.loss, self.args.compile = batch_loss, False
            return self.gradients(batch)

    def state(self) -> dict[str, Any]:
        return {
            "model": self.gpt.state_dict(),  # the plain module: no compiler prefix in its keys
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
        }

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.gpt.load_state_dict(checkpoint["model"])
        for optimizer, state in zip(self.optimizers, checkpoint["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        if checkpoint["scaler"]:
            self.scaler.load_state_dict(checkpoint["scaler"])


# ---- Validation


@torch.no_grad()
def total_nats(gpt: GPT, batch: Tensor) -> float:
    features = gpt.features(batch[:, :-1]).flatten(0, 1)
    return -log_probs(gpt, features, batch[:, 1:].flatten())[0].sum().item()


def validate(gpt: GPT, folder: Path, tokens: Sequence[str], limit: int) -> tuple[float, float, int]:
    """Nats a token, bits a byte and the token count, on evenly spaced windows of val.bin."""
    path, context, device = folder / "val.bin", gpt.config.context, gpt.embed.weight.device
    n = count_windows(path, context)
    windows = np.linspace(0, n - 1, min(n, max(1, limit // context))).astype(int).tolist()
    token_bytes = torch.tensor([*map(len, tokens), 1])  # end-of-text counts as one byte
    nats, n_bytes, rows = 0.0, 0, max(1, 4096 // context)
    for first in range(0, len(windows), rows):
        batch = read_windows(path, windows[first : first + rows], context)
        n_bytes += int(token_bytes[batch[:, 1:]].sum())
        nats += total_nats(gpt, batch.to(device))
    count = len(windows) * context
    return nats / count, nats / math.log(2) / n_bytes, count


# ---- The run


@dataclass
class Progress:
    """What a checkpoint holds besides the settings and the trainer's state."""

    data_hash: str
    tokenizer: list[str]
    step: int = 0
    log: list[dict[str, float]] = field(default_factory=list)
    seconds: float = 0.0
    timed_steps: int = 0
    timed_seconds: float = 0.0

    @property
    def seconds_per_step(self) -> float:
        return self.timed_seconds / self.timed_steps


def loop(trainer: Trainer, folder: Path, progress: Progress, began: float) -> None:
    args, first = trainer.args, progress.step
    log_every = min(100, max(1, args.steps // 20))

    def save() -> float:
        """Returns when the next is due: in 20 s, or later if that would cost over 2% of the run."""
        start = time.perf_counter()
        progress.seconds = start - began
        save_checkpoint(folder, trainer, progress)
        return time.perf_counter() + max(20, 50 * (time.perf_counter() - start))

    log_path = folder / "log.jsonl" if RANK == 0 else Path(os.devnull)
    with stop_requests() as stops, log_path.open("w", buffering=1, encoding="ascii") as log:
        # The checkpoint holds the log up to its step, so rows written after it never appear twice.
        log.writelines(json.dumps(row) + "\n" for row in progress.log)
        next_save = save()
        for step in range(first, args.steps):
            start, lr = time.perf_counter(), learning_rate(args, step)
            loss, stopping = agree(trainer.step(get_batch(args, step), lr), bool(stops))
            if not math.isfinite(loss):
                raise Diverged(f"the loss is {loss} at step {step + 1}")
            progress.step, is_last = step + 1, step + 1 == args.steps

            if step >= first + 2 or is_last:  # the first two compile and warm up
                progress.timed_steps += 1
                progress.timed_seconds += time.perf_counter() - start
            if step == 0 or progress.step % log_every == 0 or is_last:
                progress.log.append({"step": progress.step, "loss": loss, "lr": lr})
                log.write(json.dumps(progress.log[-1]) + "\n")
                say(status(args, progress))

            # Ctrl-C in the first step can kill the compiler. Saving would record that it failed.
            cut_short = stopping and step == first
            if (stopping or is_last or time.perf_counter() > next_save) and not cut_short:
                next_save = save()
            if stopping:
                say(f'stopped: continue with --resume "{folder}"')
                raise KeyboardInterrupt


def finish(
    trainer: Trainer, folder: Path, progress: Progress, began: float, val_hash: str
) -> dict[str, Any]:
    """Validate, write result.json, and show a sample."""
    args, gpt = trainer.args, trainer.gpt
    with autocast(trainer.device, args.dtype):
        loss, bpb, n = validate(gpt, Path(args.data), progress.tokenizer, args.val_tokens)
    if not loss < 700:  # NaN, or a perplexity that overflows
        raise Diverged(f"the validation loss is {loss}")
    result = {
        "val_loss": loss,
        "val_bpb": bpb,
        "val_tokens": n,
        "params": count_parameters(gpt.config),
        "widths": gpt.config.widths,
        "tokens": args.steps * args.batch_tokens,
        "tokens_per_s": args.batch_tokens / progress.seconds_per_step,
        "seconds": time.perf_counter() - began,
        "data_hash": progress.data_hash,
        "val_hash": val_hash,
        "config": vars(args),
    }
    prepare_data.write_whole(folder / "result.json", [json.dumps(result, indent=1).encode()])
    say(f"validation loss {loss:.4f}, perplexity {math.exp(loss):.2f}, {bpb:.3f} bits per byte")
    say(f"{result['seconds']:.0f} s in all. A sample:")
    show_sample(gpt, prepare_data.tokenizer(progress.tokenizer), "\n", args.context, trainer.device)
    return result


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Train, validate, and return what is written to result.json."""
    began = time.perf_counter()
    model_config(args)  # refuse what can be refused before fetching any data
    if args.out and not args.resume and RANK == 0 and any(Path(args.out).glob("*")):
        raise ValueError(f"{args.out} is not empty: --resume it, or choose another --out")
    device = pick_device(args.device)
    if WORLD > 1:
        join_processes(args, device)
    meta = open_data(args)
    settle_machine(args, device)
    trainer = Trainer(args, model_config(args), device)
    if args.resume:
        folder = Path(args.resume)
        progress = resume(folder, trainer, meta["data_hash"])
        began -= progress.seconds
    else:
        folder = new_run_folder(args) if RANK == 0 else Path()  # only process 0 writes
        progress = Progress(meta["data_hash"], meta["tokenizer"])
    announce(trainer, folder, meta["train_tokens"])
    try:
        loop(trainer, folder, progress, began)
        return finish(trainer, folder, progress, began, meta["val_hash"]) if RANK == 0 else {}
    except Diverged as error:
        advice = f"try a lower --lr; {folder} keeps the last good checkpoint"
        raise Diverged(f"{error}: {advice}") from None


# ---- What it prints


def say(message: str) -> None:
    if RANK == 0:
        prepare_data.say(message)


def announce(trainer: Trainer, folder: Path, train_tokens: int) -> None:
    args, config = trainer.args, trainer.gpt.config
    twin = count_parameters(replace(config, widths=[args.d_ff] * args.layers))
    say(
        f"{taper.from_flags(args).chart}\n"
        f"{args.mixer}: {count_parameters(config):,} parameters (uniform twin {twin:,})\n"
        f"{trainer.device}, {args.dtype}, {'' if args.compile else 'not '}compiled; "
        f"run in {folder}\n"
        f"{args.steps:,} steps of {args.batch_tokens // args.context} x {args.context} tokens: "
        f"{args.steps * args.batch_tokens / train_tokens:.2f} passes over the data"
    )


def status(args: argparse.Namespace, progress: Progress) -> str:
    line = f"step {progress.step}/{args.steps}  loss {progress.log[-1]['loss']:.4f}"
    if progress.timed_steps:
        left = timedelta(seconds=round((args.steps - progress.step) * progress.seconds_per_step))
        line += f"  {args.batch_tokens / progress.seconds_per_step:,.0f} tokens/s  {left} left"
    return line


def show_sample(
    model: LanguageModel, bpe: tiktoken.Encoding, prompt: str, context: int, device: torch.device
) -> None:
    """Print a continuation, with ? for control codes and for what the console cannot show."""
    tokens = torch.tensor([bpe.encode_ordinary(prompt) or [bpe.eot_token]], device=device)
    n = 256 if bpe.n_vocab == 257 else 80
    text = prompt + bpe.decode(generate(model, tokens, n, 0.8, context)[0].tolist())
    text = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in text)
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "replace").decode(encoding))


# ---- Files: tokens, run folders and checkpoints


def open_data(args: argparse.Namespace) -> dict[str, Any]:
    """Point args.data at a token folder, preparing it on first use, and return its description."""
    folder = Path(args.data)
    if not (folder / "meta.json").exists():
        huge = args.data in ("tinystories", "fineweb-edu")  # fetch only what the run will read
        needed = args.steps * args.batch_tokens + 1 if huge else None
        folder = prepare_data.prepare([args.data], args.vocab, max_tokens=needed)
    meta = prepare_data.load_meta(folder)
    if args.vocab not in (None, meta["vocab_size"]):
        raise ValueError(f"{folder} has {meta['vocab_size']} entries, not --vocab {args.vocab}")
    if min(meta["train_tokens"], meta["val_tokens"]) <= args.context:
        raise ValueError(
            f"{args.data} is too small: {meta['train_tokens']} training and {meta['val_tokens']} "
            f"validation tokens must each exceed --context {args.context}; add text or lower that"
        )
    args.data, args.vocab = str(folder.resolve()), meta["vocab_size"]
    return meta


def new_run_folder(args: argparse.Namespace) -> Path:
    """Claim a folder. Creating is the test, so two runs can never share one."""
    name = f"{args.mixer}-{taper.from_flags(args).name}"
    numbered = (Path("runs", f"{name}-{n}") for n in itertools.count(1))
    for folder in [Path(args.out)] if args.out else numbered:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            if not any(folder.iterdir()):
                (folder / "log.jsonl").touch(exist_ok=False)
                return folder
    raise ValueError(f"another run has just taken {args.out}: choose another --out")


def save_checkpoint(folder: Path, trainer: Trainer, progress: Progress) -> None:
    if not all(p.isfinite().all() for p in trainer.gpt.parameters()):
        raise Diverged(f"the weights are not finite at step {progress.step}")
    if RANK == 0:
        settings = {"args": vars(trainer.args), "config": asdict(trainer.gpt.config)}
        with (folder / "ckpt.partial").open("wb") as file:
            torch.save({"format": FORMAT, **settings, **vars(progress), **trainer.state()}, file)
            file.flush()
            os.fsync(file.fileno())
        (folder / "ckpt.partial").replace(folder / "ckpt.pt")  # the old one stays until now


def load_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / "ckpt.pt"
    if not path.is_file():
        raise ValueError(f"{folder} is not a run folder: it has no ckpt.pt")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check its own CRCs
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)  # runs no code
        newer = checkpoint["format"] > FORMAT
    except Exception as error:  # a damaged file can fail in any way
        if isinstance(error, PermissionError | MemoryError) or out_of_memory(error):
            raise
        raise ValueError(f"{path} is damaged, or is not a checkpoint of train.py") from None
    if newer:
        raise ValueError(f"{path} is from a newer release (format {checkpoint['format']}): upgrade")
    try:
        with torch.device("meta"):  # a trial with shapes alone
            shapes = {name: weight.to("meta") for name, weight in checkpoint["model"].items()}
            GPT(Config(**checkpoint["config"])).load_state_dict(shapes)
    except Exception as error:
        raise ValueError(f"{path} needs the model.py that trained it: {error!r:.200}") from None
    return checkpoint


def resume(folder: Path, trainer: Trainer, data_hash: str) -> Progress:
    checkpoint = load_checkpoint(folder)
    if checkpoint["data_hash"] != data_hash:
        raise ValueError(f"{trainer.args.data} is not the data that {folder} was trained on")
    trainer.restore(checkpoint)
    return Progress(**{item.name: checkpoint[item.name] for item in fields(Progress)})


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, so that the loop can stop between steps."""
    received: list[int] = []
    kinds = signal.SIGINT, signal.SIGTERM
    before = [signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds]
    try:
        yield received
    finally:
        for kind, handler in zip(kinds, before, strict=True):
            signal.signal(kind, handler)


# ---- The machine


def pick_device(name: str | None) -> torch.device:
    if name is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        name = found.type if found else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except Exception:  # torch raises four kinds, depending on the device and on the build
        raise ValueError(f"--device {name} is not available here: try --device cpu") from None
    if device.type == "cpu":
        reuse_freed_memory()
    return device


def reuse_freed_memory() -> None:
    """glibc hands each large freed tensor to the kernel, and faults the next in page by page."""
    if platform.libc_ver()[0] == "glibc":
        for option in (-3, -1):  # M_MMAP_THRESHOLD and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def native_dtype(device: torch.device) -> str:
    """Emulated bf16 is slower than fp32, so ask the hardware and not is_bf16_supported()."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def machine_kind(device: torch.device) -> str:
    return f"{device.type} with {native_dtype(device)}"


def settle_machine(args: argparse.Namespace, device: torch.device) -> None:
    """Choose the precision, and whether to compile, where the flags have not."""
    args.machine, args.dtype = machine_kind(device), args.dtype or native_dtype(device)
    if args.compile is None:  # the limits are a few times what a cold compile could have trained
        flops = 6 * count_parameters(model_config(args)) * args.steps * args.batch_tokens
        flops *= 4 if args.mixer == "titans" else 1  # its memory works without parameters
        args.compile = flops > {"cpu": 3e13, "cuda": 3e15}.get(device.type, math.inf)


def compiled(loss: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    # The whole model, loss included. Titans and Hope split it at each scan, into pieces that
    # differ with the width; past 8 of those the rest would silently run uncompiled.
    torch._dynamo.config.recompile_limit = 4096
    torch._dynamo.config.accumulated_recompile_limit = 4096
    if device.type == "cpu":  # or the embedding's gradient is summed in a racing order
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore
    return torch.compile(loss, dynamic=False)


def autocast(device: torch.device, dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Matmuls in `dtype`; weights, norms and the residual stream stay in fp32."""
    if dtype == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[dtype])


def out_of_memory(error: Exception) -> bool:
    return bool(re.search("out of memory|DefaultCPUAllocator|Invalid buffer size", str(error)))


def join_processes(args: argparse.Namespace, device: torch.device) -> None:
    """Under torchrun, one process prepares the data while the others wait. That can take hours."""
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=1))
    if RANK == 0:
        open_data(argparse.Namespace(**vars(args)))
    dist.barrier()


def agree(loss: Tensor, stopping: bool) -> tuple[float, bool]:
    """The mean loss, and whether any process was asked to stop: all must leave at one step."""
    if WORLD == 1:
        return loss.item(), stopping
    shared = torch.stack([loss / WORLD, loss.new_tensor(stopping)])
    dist.all_reduce(shared)
    return shared[0].item(), bool(shared[1])


# ---- The command


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    about = "Train a GPT, tapered or not. Flags override the preset."
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description=about)
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--preset", choices=PRESETS, default="tiny", help="default: tiny")
    taper.add_flags(parser)
    add = parser.add_argument_group("model").add_argument
    add("--mixer", choices=MIXERS, default="attention", help="the backbone")
    add("--d-model", type=positive, help="width of the residual stream")
    add("--heads", type=positive, help="heads of the mixer")
    add("--context", type=positive, help="tokens in a training sequence")
    add("--chunk", type=positive, default=32, help="tokens between writes to Titans' memory")
    add("--tied", action=switch, default=True, help="use the embedding as the output layer")
    add("--init", choices=["zero", "fixed"], default="zero", help="of the output projections")
    add = parser.add_argument_group("training").add_argument
    add("--data", help=f"a token folder, text file or folder, or {', '.join(prepare_data.CORPORA)}")
    add("--vocab", type=positive, help="257 (bytes) to 50257; a token folder has its own")
    add("--steps", type=positive, help="optimizer steps")
    add("--batch-tokens", type=positive, help="tokens a step, rounded to whole sequences")
    add("--lr", type=float, help="peak learning rate")
    add("--warmup", type=float, default=0.1, help="share of the steps spent warming up")
    add("--optimizer", choices=["adamw", "muon"], default="adamw", help="default: adamw")
    add("--seed", type=int, default=0, help="of the weights and the order of the data")
    add("--val-tokens", type=positive, default=2**18, help="most tokens to validate on")
    add = parser.add_argument_group("machine").add_argument
    add("--micro-batch", type=positive, help="sequences a pass; lower it to save memory")
    add("--device", help="default: cuda, mps or cpu, whichever is there")
    add("--dtype", choices=DTYPES, help="default: the fastest that is native")
    add("--compile", action=switch, help="default: if the run is long enough to repay it")
    add("--out", help="a new folder for the run (default: under runs/)")
    add("--resume", metavar="DIR", help="continue the run in this folder")
    return parser


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """The run's settings: flags over a preset, or over the stored settings of a resumed run."""
    parser = make_parser()
    given = parser.parse_args(argv)
    stored = load_checkpoint(Path(given.resume))["args"] if given.resume else {}
    parser.set_defaults(**(stored or PRESETS[given.preset]))
    args = parser.parse_args(argv)  # again, now that the defaults are known
    args.batch_tokens = max(1, round(args.batch_tokens / args.context)) * args.context
    for name in stored.keys() - MACHINE_FLAGS:
        if getattr(args, name) != stored[name]:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} cannot change on --resume: the run has {stored[name]}")
    if not (0 < args.lr < math.inf and 0 <= args.warmup < 1 and args.seed >= 0):
        raise ValueError("--lr must be above 0, --warmup from 0 to below 1, and --seed at least 0")
    if args.batch_tokens // args.context % WORLD:
        raise ValueError(f"--batch-tokens must give each of {WORLD} processes as many sequences")
    if stored:
        if stored["machine"] != machine_kind(pick_device(args.device)):  # so choose these afresh
            args.dtype, args.compile = given.dtype, given.compile
        return args
    if given.vocab is None and (Path(args.data) / "meta.json").exists():
        args.vocab = None  # the token folder's own
    if given.micro_batch is None and args.mixer in ("titans", "hope"):
        args.micro_batch //= 2  # backward needs their memory as it was at every chunk
    return args


def model_config(args: argparse.Namespace) -> Config:
    shared = {name: getattr(args, name) for name in "mixer context chunk tied init seed".split()}
    return Config(args.vocab, args.d_model, args.heads, taper.from_flags(args).widths, **shared)


def count_parameters(config: Config) -> int:
    with torch.device("meta"):
        return sum(p.numel() for p in GPT(config).parameters())


@contextlib.contextmanager
def one_line_errors(memory_flag: str = "--micro-batch") -> Iterator[None]:
    """What a user can mend gets a line. Anything else is our bug, and keeps its traceback."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        sys.exit(f"error: out of memory: lower {memory_flag}, which does not change the result")
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    with one_line_errors():
        run(parse())
    if WORLD > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
