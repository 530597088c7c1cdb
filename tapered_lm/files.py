"""Writing safely: one writer at a time, and a file that is either whole or untouched."""

import argparse
import contextlib
import glob
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock

from taper import UserError
from tapered_lm.console import say

RENAME_WAITS = (0.1, 0.2, 0.5, 1, 2, 5)  # seconds


class Busy(UserError):
    pass


@contextlib.contextmanager
def locked(path: Path, wait: bool = False) -> Iterator[None]:
    """Be the only writer of `path`. The system lets go of the lock when its holder is killed."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(timeout=2 if wait else 0)
    except filelock.Timeout:
        if not wait:
            raise Busy(f"another process is still writing {path}") from None
        say(f"waiting for another process to finish with {path}")
        lock.acquire()
    try:
        for killed in path.parent.glob(f".{glob.escape(path.name)}.partial-*"):
            shutil.rmtree(killed, ignore_errors=True)
        yield
    finally:
        with contextlib.suppress(OSError):  # filelock never takes a lock on a deleted file
            os.unlink(lock.lock_file)
        lock.release()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or folder at what this yields. If that succeeds, it is renamed to `path`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.partial-") as scratch:
        partial = Path(scratch, path.name)
        try:
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")) if partial.is_dir() else [partial]:
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
        except OSError as error:
            if error.errno and not error.filename:  # a full disk does not say which file it was
                error.filename = str(path)
            raise
        if partial.is_dir() and path.exists():
            path.rmdir()  # which only an empty one allows
        for seconds in RENAME_WAITS:  # Windows refuses while a reader has the old file open
            with contextlib.suppress(PermissionError):
                partial.replace(path)
                return
            time.sleep(seconds)
        raise PermissionError(f"cannot replace {path}: close the program that has it open")


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill the folder that this yields. It becomes `path`, which must be new or empty."""
    with locked(path):
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise UserError(f"{path} is not empty: choose another folder")
        with replacing(path) as partial:
            partial.mkdir()
            yield partial


def read_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 18), b"")


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(pieces)


def scores_file(name: str) -> Path:
    """The type of --json. It may replace earlier scores, but no checkpoint, result or text."""
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{name} must name a file in a folder that exists")
    if path.is_file() and (start := next(read_pieces(path), b"")):
        if not re.match(rb'\{\s*(\}|"[^"]*": \{)', start):  # ours are objects of objects
            raise argparse.ArgumentTypeError(f"{name} holds something else: choose another file")
    return path


def write_json(path: Path, value: Any) -> None:
    write_whole(path, [json.dumps(value, indent=1).encode()])
