"""Text in, token folder out: the tokenizer, and the split into training and validation.

    python prepare_data.py my_books --vocab 4096

A token folder holds train.bin and val.bin, each one long row of ids with end-of-text after every
document, and meta.json. train.py calls this script itself, so run it only for its flags.
"""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

from taper import UserError
from tapered_lm import corpora, nanogpt
from tapered_lm.console import Parser, between, command, quoted, say
from tapered_lm.overlap import Overlap, trained_tokens
from tapered_lm.sources import find_sources
from tapered_lm.text import EOT, Text, pieces
from tapered_lm.tokens import (
    MOST_VAL,
    Tokens,
    at_most,
    default_folder,
    unless_prepared,
    write_folder,
)

HELD_OUT = 500_000  # most tokens taken for validation from a corpus that has no such split


def vocabulary(size: int) -> list[str]:
    """Each token's bytes, spelt in Latin-1 so that they fit in JSON. EOT follows as the last id.

    OURS: the first N merges of a BPE are themselves a BPE, so GPT-2's serves for any size.
    """
    if not 257 <= size <= 50257:
        raise UserError(f"--vocab must be from 257 (bytes) to 50257 (all of GPT-2), not {size}")
    if size == 257:
        return [chr(byte) for byte in range(256)]
    ranks = corpora.gpt2_ranks()
    return [token.decode("latin-1") for token in sorted(ranks, key=ranks.__getitem__)[: size - 1]]


def tokenizer(tokens: Sequence[str]) -> tiktoken.Encoding:
    ranks = {token.encode("latin-1"): rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding(
        "gpt2-cut", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={EOT: len(tokens)}
    )


def gpt2() -> tiktoken.Encoding:
    return tokenizer(vocabulary(50257))


def encode(texts: Iterable[Text], encoding: tiktoken.Encoding) -> Tokens:
    """Token arrays in order. tiktoken releases the GIL, so threads use every core."""

    def encode_piece(piece: str) -> np.ndarray:
        if encoding.n_vocab > 257:
            return encoding.encode_to_numpy(piece, allowed_special={EOT}).astype("<u2")
        data = np.frombuffer(piece.encode().replace(EOT.encode(), b"\xff"), np.uint8)
        return data.astype("<u2") + (data == 255)  # UTF-8 never uses 255, so it can stand for 256

    # Let this thread use the tokenizer first. If a worker does, the pool runs at half the speed.
    encode_piece("It's 1 word,  or\n\n two. ")
    workers = os.cpu_count() or 1
    queue: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for piece in pieces(texts):
            queue.append(pool.submit(encode_piece, piece))
            if len(queue) > 2 * workers:  # reading no further ahead keeps memory flat
                yield queue.popleft().result()
        yield from (future.result() for future in queue)


def hold_out(stream: Tokens) -> tuple[Tokens, np.ndarray]:
    """Training and validation tokens. Validation is the first tenth, up to HELD_OUT tokens.

    It comes from the front, so that it does not depend on how much of the corpus is read.
    """
    head, count = [], 0
    while count < 10 * HELD_OUT and (tokens := next(stream, None)) is not None:
        head.append(tokens)
        count += len(tokens)
    val, train = np.split(np.concatenate(head), [min(count // 10, HELD_OUT)])
    return itertools.chain([train], stream), val


def prepare(
    sources: Sequence[str],
    vocab: int | None = None,
    val: str | None = None,
    max_tokens: int | None = None,
    field: str = "text",
    encoding: str = "utf-8",
    out: Path | None = None,
    parents: Sequence[dict[str, str]] = (),  # with --init-from, the runs that came before
) -> Path:
    """Tokenise named corpora, files and folders, unless that has been done. Returns the folder."""
    if nanogpt.is_nanogpt(sources) and not val:
        return nanogpt.adopt(Path(sources[0]), vocabulary, vocab, max_tokens, out)
    found, vocab = find_sources(sources, val, field, encoding), 257 if vocab is None else vocab
    recipe = found.recipe(vocab, max_tokens, *(run["data_hash"] for run in parents))
    out = out or default_folder(sources[0], vocab, recipe)
    with unless_prepared(out, recipe) as needed:
        if not needed:
            return out
        entries = vocabulary(vocab)
        bpe = tokenizer(entries)
        say(f"preparing {' '.join(sources)} with {vocab:,} vocabulary entries")
        with found.texts(gpt2, out) as (train_texts, val_texts):
            train = encode(train_texts, bpe)
            if val_texts:
                limit = MOST_VAL if found.own or "fineweb-edu" in found.corpora else None
                held = np.concatenate(list(at_most(limit, encode(val_texts, bpe))))
            else:
                train, held = hold_out(train)
            unseen: Tokens = iter([held])
            if found.own:  # a model that is scored on what it trained on only shows its memory
                overlap = Overlap(held, bpe)
                train = overlap.watching(train)
                # Read on past --max-tokens, so that it does not change the validation set.
                rest = () if found.corpora else train
                unseen = overlap.unseen(rest, overlap.watching(trained_tokens(parents)))
            meta = dict(
                recipe=recipe, sources=[Path(s).resolve().name for s in sources], tokenizer=entries
            )
            # Both are lazy: `unseen` is worked out only after `train` has streamed past.
            write_folder(out, meta, at_most(max_tokens, train), unseen)
    return out


@command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Turn text into tokens.")
    add = parser.add_argument
    add("sources", nargs="+", help=f"files, folders, patterns, or {', '.join(corpora.CORPORA)}")
    add("--val", help="validation file or folder (default: files named val, or the first tenth)")
    add("--vocab", type=int, help="from 257 (bytes, the default) to 50257 (GPT-2)")
    add("--max-tokens", type=between(1, 10**15), help="stop after this many training tokens")
    add("--field", default="text", help="to read from JSON lines and CSV (default: text)")
    add("--encoding", default="utf-8", help="of your files (default: utf-8)")
    add("--out", type=Path, help="the token folder (default: under data/)")
    say(f"ready: train with {quoted('--data', prepare(**vars(parser.parse_args(argv))))}")


if __name__ == "__main__":
    main()
