"""Taking out of the validation tokens every passage that also occurs in training.

Each run of 96 bytes of the validation text is hashed. The training text streams past, and every
4th of its runs is looked up, so a shared passage of 99 bytes or more is always found.
"""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tiktoken

from taper import UserError
from tapered_lm.console import say
from tapered_lm.text import EOT
from tapered_lm.tokens import TokenFolder, Tokens, is_token_folder, read_tokens

RUN, STRIDE = 96, 4
PIECE = 1 << 16  # bytes that are hashed at a time
ODD = np.random.default_rng(0).integers(2**63, size=5, dtype=np.uint64) * 2 + 1


def hashes(text: bytes, stride: int) -> np.ndarray:
    """Of the runs that start at 0, stride, 2 stride...: a polynomial in their twelve words."""
    if len(text) < RUN:
        return np.empty(0, np.uint64)
    h = np.ndarray((len(text) - 8) // stride + 1, "<u8", text, strides=(stride,)) * ODD[0]
    h ^= h >> np.uint64(32)
    n = 8 // stride  # entries to the next word
    h = h[:-n] * ODD[1] + h[n:]  # 16 bytes
    h = h[: -2 * n] * ODD[2] + h[2 * n :]  # 32
    return h[: -8 * n] * ODD[3] + h[4 * n : -4 * n] * ODD[4] + h[8 * n :]  # 96


def trained_tokens(runs: Sequence[dict[str, Any]]) -> Tokens:
    """The training tokens of a checkpoint's lineage, as far as they are still there."""
    for data_hash, folder in {run["data_hash"]: Path(run["data"]) for run in runs}.items():
        if is_token_folder(folder) and TokenFolder(folder).hash == data_hash:
            yield from read_tokens(folder / "train.bin")
        else:
            say(f"note: {folder} is gone, so the passages that were trained on there are unknown")


class Overlap:
    def __init__(self, val: np.ndarray, bpe: tiktoken.Encoding) -> None:
        self.val, self.bpe = val, bpe
        self.text = b"".join(self.spelt(val[i : i + PIECE]) for i in range(0, len(val), PIECE))
        self.known = np.empty(max(0, len(self.text) - RUN + 1), np.uint64)
        bits = min(25, len(self.known).bit_length() + 4)
        self.shift = np.uint64(64 - bits)
        self.likely = np.zeros(1 << bits, bool)  # by a hash's top bits: most look-ups end here
        for start in range(0, len(self.known), PIECE):
            self.known[start : start + PIECE] = self.runs_from(start)
            self.likely[self.known[start : start + PIECE] >> self.shift] = True
        self.known.sort()
        self.seen = np.zeros(len(self.known), bool)

    def spelt(self, tokens: np.ndarray) -> bytes:
        """End-of-text is one zero byte."""
        if self.bpe.n_vocab == 257:
            return tokens.astype(np.uint8).tobytes()
        return self.bpe.decode_bytes(tokens.tolist()).replace(EOT.encode(), b"\0")

    def runs_from(self, start: int) -> np.ndarray:
        return hashes(self.text[start : start + PIECE + RUN - 1], 1)

    def watching(self, train: Iterable[np.ndarray]) -> Tokens:
        """The same tokens, noted as they pass."""
        rest = b""
        for tokens in train:
            for start in range(0, len(tokens), PIECE):
                text = rest + self.spelt(tokens[start : start + PIECE])
                found = hashes(text, STRIDE)
                rest = text[len(found) * STRIDE :]
                found = np.sort(found[self.likely[(found >> self.shift).view(np.int64)]])
                places = self.known.searchsorted(found).clip(max=len(self.known) - 1)
                self.seen[places[self.known[places] == found]] = True
            yield tokens

    def unseen(self, *streams: Iterable[np.ndarray]) -> Tokens:
        """What is left of the validation tokens, once these watched streams have ended."""
        for _ in itertools.chain(*streams):
            pass
        kept = self.val
        if len(seen := self.known[self.seen]):
            shared = np.zeros(len(self.text), bool)
            for start in range(0, len(self.known), PIECE):
                runs = self.runs_from(start)
                is_seen = seen[seen.searchsorted(runs).clip(max=len(seen) - 1)] == runs
                covered = np.convolve(is_seen.astype(np.float32), np.ones(RUN, np.float32)) > 0
                shared[start : start + len(covered)] |= covered
            ordinary = self.bpe.decode_tokens_bytes(range(self.bpe.eot_token))
            lengths = np.array([*map(len, ordinary), 1])[self.val]
            kept = self.val[~np.logical_or.reduceat(shared, lengths.cumsum() - lengths)]
            cause = f"{len(self.val) - len(kept):,} of the {len(self.val):,} validation tokens "
            cause += "are in passages that also occur in training"
            if len(kept) < min(128, len(self.val) / 2):
                raise UserError(f"{cause}: remove the copies, or validate on other text")
            say(f"{cause}: they are left out")
        yield kept
