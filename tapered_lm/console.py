"""What every command shares: flags, printing, and one line for a mistake."""

import argparse
import contextlib
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from taper import UserError
from tapered_lm.stopping import request_stop, stop_requests

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # by torchrun


def show(text: str) -> None:
    """Print at once, with ? for what the console cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except OSError:  # the pipe or the terminal has closed
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        request_stop()


def say(message: str) -> None:
    """Print a line of our own: in ASCII, which every console can show, and from one process."""
    if RANK == 0:
        show(message.encode("ascii", "backslashreplace").decode() + "\n")


def progress(label: str, total: int) -> Callable[[int], None]:
    """A function to call with each amount of work done. Every 10 s it says how much is left."""
    began = shown = time.monotonic()
    done = 0

    def advance(amount: int) -> None:
        nonlocal shown, done
        done += amount
        if time.monotonic() > shown + 10:
            shown = time.monotonic()
            say(f"  {label}: {done / total:.0%}, {(shown - began) * (total / done - 1):.0f} s left")

    return advance


def padded(lines: Sequence[Sequence[str]]) -> list[list[str]]:
    """A table's cells, each as wide as its column."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [list(map(str.ljust, line, widths)) for line in lines]


def quoted(*words: object) -> str:
    """A command to paste into this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(list(map(str, words)))


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str, **options: Any) -> None:
        super().__init__(description=description, allow_abbrev=False, **options)
        self.usage = argparse.SUPPRESS

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def between(least: int, most: int) -> Callable[[str], int]:
    """A flag's type."""

    def whole_number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least:,} to {most:,}, not {text}")
        return int(text)

    return whole_number


def out_of_memory(error: BaseException) -> bool:
    signs = "out of memory|DefaultCPUAllocator|Invalid buffer size|bad_alloc"
    from_torch = isinstance(error, RuntimeError) and re.search(signs, str(error))
    return isinstance(error, MemoryError) or bool(from_torch)


@contextlib.contextmanager
def command(memory_flag: str | None = None) -> Iterator[None]:
    """Around a main(). What a user can mend gets a line; anything else keeps its traceback."""
    try:
        with stop_requests():
            yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not (memory_flag and out_of_memory(error)):
            raise
        sys.exit(f"error: out of memory: lower {memory_flag}")
