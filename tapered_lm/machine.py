"""The hardware: device, precision, compiling, and the processes that torchrun starts."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from taper import UserError
from tapered_lm.console import RANK, WORLD, out_of_memory, say

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
Loss = Callable[[nn.Module, Tensor], Tensor]


def pick_device(name: str | None) -> torch.device:
    if name is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        name = found.type if found else "cpu"
        if not found:
            explain_unused_gpu()
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", device.index or int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    except Exception as error:  # torch raises four kinds, depending on the device and the build
        raise UserError(f"--device {name} failed ({cause_of(error)}): try --device cpu") from None
    if device.type == "cpu":
        reuse_freed_memory()
    return device


def cause_of(error: Exception) -> str:
    if "not compiled with CUDA" in str(error):  # as pip's default on Windows is not
        return "this torch was built without CUDA; pytorch.org says how to install one that has it"
    return str(error).strip().partition("\n")[0][:300]


@functools.cache
def explain_unused_gpu() -> None:
    if shutil.which("nvidia-smi"):
        try:
            torch.cuda.init()
        except Exception as error:
            say(f"note: using the CPU, though NVIDIA's driver is here: {cause_of(error)}")


def reuse_freed_memory() -> None:
    """glibc hands each large freed tensor to the kernel, and faults the next in page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, mmap_threshold, trim_threshold = ctypes.CDLL(None).mallopt, -3, -1
        # Up to glibc 2.34 the most is 32 MiB. Setting the second alone would freeze it at 128 KiB.
        if mallopt(mmap_threshold, 1 << 30) or mallopt(mmap_threshold, 1 << 25):
            mallopt(trim_threshold, 1 << 30)


def native_dtype(device: torch.device) -> str:
    """Emulated bf16 is slower than fp32, so ask the hardware and not is_bf16_supported()."""
    if device.type == "cuda" and torch.version.hip:  # ROCm: its capabilities are not NVIDIA's
        chip = torch.cuda.get_device_properties(device).gcnArchName
        return "bf16" if re.match("gfx(908|90a|9[45].|1[12]..)", chip) else "fp16"
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def machine_kind(device: torch.device) -> str:
    return f"{device.type} with {native_dtype(device)}"


def autocast(device: torch.device, dtype: str) -> contextlib.AbstractContextManager[Any]:
    """Matmuls in `dtype`; weights, norms and the residual stream stay in fp32."""
    if dtype == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[dtype])


@contextlib.contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Without TF32, or any dropout that a student has added."""
    with contextlib.ExitStack() as undo:
        undo.callback(net.train, net.training)
        net.eval()
        if next(net.parameters()).is_cuda:
            undo.enter_context(tf32(False))
        yield


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """CUDA's fast fp32 matmul, with 10 bits of mantissa: enough to train, not to score."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = before


def memory_of(device: torch.device) -> float:
    """In bytes, where we can ask."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if os.name != "posix":
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def refuse_too_big(parameters: int, device_name: str | None) -> None:
    needed, there = 16 * parameters, memory_of(pick_device(device_name))  # with gradients and Adam
    if needed > min(there, 2**40):
        raise UserError(
            f"training {parameters:,} parameters takes {needed / 1e9:,.0f} GB, which this machine "
            "does not have: lower --d-model, --d-ff or --layers"
        )


@dataclass(frozen=True)
class Machine:
    """What was chosen for one run."""

    device: torch.device
    dtype: str
    compile: bool

    def __str__(self) -> str:
        return f"{self.device}, {self.dtype}, {'' if self.compile else 'not '}compiled"

    def fast(self, loss: Loss) -> Loss:
        """The same function, in this precision, and compiled if the run is."""
        inner = compiled(loss) if self.compile else loss

        def fast_loss(gpt: nn.Module, batch: Tensor) -> Tensor:
            with autocast(self.device, self.dtype):
                return inner(gpt, batch)

        return fast_loss

    def tried_on(self, loss: Loss, gpt: nn.Module, batch: Tensor) -> "Machine":
        """torch.compile works lazily, so only a first pass shows that there is no compiler."""
        try:
            if self.compile:
                self.fast(loss)(gpt, batch.to(self.device)).backward()
        except Exception as error:
            if out_of_memory(error):
                raise
            say(f"torch.compile failed ({error!r:.80}...): going on without it")
            return replace(self, compile=False)
        return self


def choose_machine(settings: Any, parameters: int) -> Machine:
    """The precision, and whether to compile, where the flags have not said."""
    device = pick_device(settings.device)
    flops = 6 * parameters * settings.steps * settings.batch_tokens
    flops *= 4 if settings.mixer == "titans" else 1  # its memory works without parameters
    # The limits are a few times what a cold compile could have trained.
    repays = flops > {"cpu": 3e13, "cuda": 3e15}.get(device.type, math.inf)
    wanted = repays if settings.compile is None else settings.compile
    return Machine(device, settings.dtype or native_dtype(device), wanted)


@functools.cache
def compiled(loss: Loss) -> Loss:
    # The whole model, loss included. Titans and Hope split it at each scan, into pieces that
    # differ with the width; past 8 of those the rest would silently run uncompiled.
    torch._dynamo.config.recompile_limit = 4096
    torch._dynamo.config.accumulated_recompile_limit = 4096
    return torch.compile(loss, dynamic=False)


@contextlib.contextmanager
def torch_set_up(settings: Any) -> Iterator[None]:
    """torch's global state for a run. The caller's comes back afterwards."""
    device = pick_device(settings.device)
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.enable_grad())
        if device.type == "cuda":
            undo.enter_context(tf32(True))
        if settings.threads not in (None, torch.get_num_threads()):
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)
        if device.type == "cpu" and not torch.are_deterministic_algorithms_enabled():
            # Or a compiled embedding's gradient is summed in a racing order.
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore
            undo.callback(torch.use_deterministic_algorithms, False)
        if WORLD > 1:  # a day, since the others wait while the first prepares the data
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(days=1))
            undo.callback(dist.destroy_process_group)
        yield


# ---- Several processes. With one, none of these does anything.


def share(rows: range) -> range:
    """This process's rows of a batch."""
    return rows[RANK::WORLD]


def average_across_processes(loss: Tensor, gpt: nn.Module) -> None:
    if WORLD > 1:
        tensors = [loss, *(p.grad for p in gpt.parameters() if p.grad is not None)]
        for transfer in [dist.all_reduce(x.div_(WORLD), async_op=True) for x in tensors]:
            transfer.wait()


def any_process(wants: bool) -> bool:
    """All must stop at the same step."""
    if WORLD == 1:
        return wants
    votes = torch.tensor(int(wants))
    dist.all_reduce(votes)
    return bool(votes)
