"""What eval.py's `val` is scored on: each run's own validation tokens, or --val-data."""

import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from model import GPT
from taper import UserError
from tapered_lm.batching import Subject
from tapered_lm.checkpoints import lineage
from tapered_lm.corpora import CORPORA
from tapered_lm.machine import native_dtype
from tapered_lm.overlap import Overlap, trained_tokens
from tapered_lm.records import documents
from tapered_lm.scores import Score
from tapered_lm.sources import list_files
from tapered_lm.tokens import (
    MOST_VAL,
    TokenFolder,
    at_most,
    has_tokens,
    is_token_folder,
    read_tokens,
    write_folder,
)
from tapered_lm.validation import validate


class ValSet(NamedTuple):
    data: TokenFolder
    limit: int
    dtype: str

    def score(self, subject: Subject) -> Score:
        assert isinstance(subject.net, GPT)
        val, val_hash = validate(subject.net, *self), self.data.meta["val_hash"]
        on = val_hash, self.data.vocabulary, subject.context, val.tokens
        score, window = Score(on, n=val.tokens, val_hash=val_hash), val.tokens / len(val.nats)
        score.add("loss", val.nats, per=window)
        score.add("perplexity", val.nats, per=window, exp=True)
        score.add("bits_per_byte", val.nats / math.log(2), per=val.bytes)
        return score


class ValSets:
    """Runs that are scored together get as many tokens as each other, and the same precision."""

    def __init__(
        self, subjects: Iterable[Subject], source: str | None, scratch: Path, prepare_data: Any
    ) -> None:
        self.runs = [subject.run for subject in subjects if subject.run]
        self.source, self.scratch = source, scratch
        self.encode, self.prepare = prepare_data.encode, prepare_data.prepare

    def find(self, subject: Subject) -> ValSet:
        assert subject.run
        in_fp32 = any(run["args"]["dtype"] == "fp32" for run in self.runs)
        limit = max(run["args"]["val_tokens"] for run in self.runs)
        dtype = "fp32" if in_fp32 else native_dtype(subject.device)
        if self.source:
            data = self.other_text(self.source, subject)
            return ValSet(data, limit if data.hash == subject.run["data_hash"] else MOST_VAL, dtype)
        folder = Path(subject.run["args"]["data"])
        if (
            is_token_folder(folder)
            and (data := TokenFolder(folder)).hash == subject.run["data_hash"]
        ):
            return ValSet(data, limit, dtype)
        raise OSError(f"the run's tokens are not in {folder}: give their folder as --val-data")

    def other_text(self, source: str, subject: Subject) -> TokenFolder:
        """All of some text, or a corpus's validation split, less what these runs trained on."""
        assert subject.run
        vocabulary, folder = subject.run["tokenizer"], Path(source)
        alike = [run for run in self.runs if run["tokenizer"] == vocabulary]
        if source in CORPORA and not os.path.exists(source):
            folder = self.prepare([source], len(vocabulary) + 1, max_tokens=1)
        elif has_tokens(folder) and not is_token_folder(folder):
            folder = self.prepare([source], max_tokens=1)
        if is_token_folder(folder):
            data = TokenFolder(folder)
            if all(run["data_hash"] == data.hash for run in alike):  # they have only moved
                return data
            tokens = read_tokens(folder / "val.bin")
            if data.vocabulary != vocabulary:
                tokens = self.encode([data.text("val")], subject.bpe)
        else:
            tokens = self.encode(map(documents, list_files(source, "text", "utf-8")), subject.bpe)
        overlap = Overlap(np.concatenate(list(at_most(MOST_VAL, tokens))), subject.bpe)
        unseen = overlap.unseen(
            overlap.watching(trained_tokens([x for run in alike for x in lineage(run)]))
        )
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        write_folder(out, {"sources": [source], "tokenizer": vocabulary}, iter([]), unseen)
        if (data := TokenFolder(out)).size("val") <= subject.context:
            raise UserError(
                f"{source} must be longer than the run's {subject.context} tokens of context"
            )
        return data
