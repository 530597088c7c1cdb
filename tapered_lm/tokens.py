"""Token folders, format 1: train.bin and val.bin (bare little-endian uint16), and meta.json."""

import codecs
import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taper import UserError
from tapered_lm.console import say
from tapered_lm.corpora import HUGE
from tapered_lm.files import locked, read_pieces, replacing
from tapered_lm.text import EOT

FORMAT = 1
SPLITS = "train", "val"
MOST_VAL = 5_000_000  # tokens taken from a user's validation files, or from fineweb-edu's
Tokens = Iterator[np.ndarray]


def is_token_folder(path: Path) -> bool:
    """Of ours. Other programs write files called meta.json too."""
    try:
        with (path / "meta.json").open("rb") as file:
            start = file.read(1000)
    except OSError:
        return False
    return has_tokens(path) or (b'"recipe"' in start and b'"vocab_size"' in start)


def has_tokens(path: Path) -> bool:
    """Ours, or nanoGPT's."""
    return os.path.isfile(path / "train.bin")


def version(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


class TokenFolder:
    """Opening one checks its files against their hashes."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        try:
            self.meta = meta = json.loads((path / "meta.json").read_bytes())
            newer, hashes = meta["format"] > FORMAT, []
            if not newer:
                self.vocabulary, self.vocab_size = meta["tokenizer"], meta["vocab_size"]
                hashes = [meta[f"{split}_hash"] for split in SPLITS]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path / 'meta.json'} is damaged: prepare the data again") from None
        if newer:
            raise UserError(f"{path} is from a newer release (format {meta['format']}): upgrade")
        self.versions = {split: version((path / f"{split}.bin").stat()) for split in SPLITS}
        for split, expected in zip(SPLITS, hashes, strict=True):
            if file_hash(path / f"{split}.bin") != expected:
                raise UserError(f"{path / split}.bin has changed: delete {path} and prepare anew")
        identity = json.dumps([*hashes, self.vocabulary])
        self.hash = hashlib.sha256(identity.encode()).hexdigest()[:16]

    def size(self, split: str) -> int:
        return self.meta[f"{split}_tokens"]

    def text(self, split: str) -> Iterator[str]:
        spelling = [token.encode("latin-1") for token in [*self.vocabulary, EOT]]
        pieces = read_tokens(self.path / f"{split}.bin")
        spelt = (b"".join(spelling[token] for token in piece.tolist()) for piece in pieces)
        return codecs.iterdecode(spelt, "utf-8", "replace")

    def count_windows(self, split: str, context: int) -> int:
        """A window is context + 1 tokens: the inputs, and one more for the last target."""
        return (self.size(split) - 1) // context

    def read_windows(self, split: str, windows: Sequence[int], context: int) -> np.ndarray:
        """(len(windows), context + 1). Read by offset: a memory map would grow as it is used."""
        path, rows = self.path / f"{split}.bin", np.empty((len(windows), context + 1), "<u2")
        with path.open("rb", buffering=0) as file:
            for row, window in zip(rows, windows, strict=True):
                file.seek(2 * int(window) * context)
                file.readinto(row.data)
            now = version(os.fstat(file.fileno()))
        if now != self.versions[split]:  # it may only have been touched
            if file_hash(path) != self.meta[f"{split}_hash"]:
                raise UserError(f"{path} changed during the run: put it back, then --resume")
            self.versions[split] = now
            return self.read_windows(split, windows, context)
        return rows.astype(np.int64)


def open_tokens(settings: Any, prepare: Callable[..., Path], checkpoint: Any = None) -> TokenFolder:
    """What a run's --data names, prepared on first use. It must suit the run's checkpoint."""
    parents = checkpoint.get("parents", []) if checkpoint else []
    path = Path(settings.data)
    if not is_token_folder(path):
        needed = settings.steps * settings.batch_tokens + 1 if settings.data in HUGE else None
        path = prepare([settings.data], settings.vocab, max_tokens=needed, parents=parents)
    data = TokenFolder(path)
    if checkpoint and checkpoint["tokenizer"] != data.vocabulary:
        raise UserError(f"{path} has another tokenizer than {checkpoint['path']}: give the text")
    if settings.vocab not in (None, data.vocab_size):
        raise UserError(f"{path} has {data.vocab_size} entries, not --vocab {settings.vocab}")
    if min(map(data.size, SPLITS)) <= settings.context:
        raise UserError(
            f"{settings.data} is too small: {data.size('train')} training and {data.size('val')} "
            f"validation tokens must each exceed --context {settings.context}, and "
            "validation passages that also occur in training do not count"
        )
    return data


def default_folder(source: str, vocab: int, recipe: str) -> Path:
    name = re.sub(r"[*?[\]]", "", Path(source).resolve().name).split(".")[0]
    return Path("data", f"{name or 'text'}-{vocab}-{recipe}")


def is_prepared(out: Path, recipe: str) -> bool:
    if is_token_folder(out) and TokenFolder(out).meta["recipe"] == recipe:
        return True
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} already holds something else: delete it or choose another --out")
    return False


@contextlib.contextmanager
def unless_prepared(out: Path, recipe: str) -> Iterator[bool]:
    """Whether `out` is ours to write. If another process is writing it, this waits."""
    if is_prepared(out, recipe):
        yield False
    else:
        with locked(out, wait=True):
            yield not is_prepared(out, recipe)


def write_folder(out: Path, meta: dict[str, Any], train: Tokens, val: Tokens) -> None:
    """Write both splits, and `meta` with their sizes and hashes added."""
    meta = {"format": FORMAT, "vocab_size": len(meta["tokenizer"]) + 1} | meta
    with replacing(out) as partial:
        partial.mkdir()
        for split, stream in ("train", train), ("val", val):
            meta[f"{split}_tokens"] = write_tokens(partial / f"{split}.bin", stream)
            meta[f"{split}_hash"] = file_hash(partial / f"{split}.bin")
        if meta["val_tokens"] < 2:
            sources = " ".join(meta["sources"])
            raise UserError(f"{sources} is too small to validate on: add more text")
        (partial / "meta.json").write_text(json.dumps(meta, indent=0), encoding="ascii")
    if "recipe" in meta:  # the others are temporary
        say(f"{meta['train_tokens']:,} training tokens, {meta['val_tokens']:,} for validation")


def read_tokens(path: Path) -> Tokens:
    return (np.frombuffer(piece, "<u2") for piece in read_pieces(path))


def write_tokens(path: Path, stream: Tokens) -> int:
    count, shown = 0, time.monotonic()
    with path.open("wb") as file:
        for tokens in stream:
            file.write(tokens.tobytes())
            count += len(tokens)
            if time.monotonic() > shown + 5:
                shown = time.monotonic()
                say(f"  {path.name}: {count:,} tokens")
    return count


def file_hash(path: Path) -> str:
    """SHA-256 of a file up to 256 MiB; of its size and 256 evenly spaced MiB of a larger one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode() if size > 1 << 28 else b"")
    with path.open("rb") as file:
        for offset in range(0, size, max(1 << 20, size >> 8)):
            file.seek(offset)
            digest.update(file.read(1 << 20))
    return digest.hexdigest()[:16]


def at_most(limit: int | None, stream: Tokens) -> Tokens:
    """The stream is left open, so that its rest can still be read."""
    for tokens in stream:
        yield tokens[:limit]
        if limit is not None and (limit := limit - len(tokens)) <= 0:
            return
