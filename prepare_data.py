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
from tapered_lm import corpora
from tapered_lm.console import Parser, between, command, quoted, say
from tapered_lm.files import locked
from tapered_lm.sources import find_sources
from tapered_lm.text import EOT, Text, file_text, pieces
from tapered_lm.tokens import Tokens, at_most, is_prepared, write_folder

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


def hold_out(stream: Tokens) -> tuple[Tokens, Tokens]:
    """Training and validation streams. Validation is the first tenth, up to HELD_OUT tokens.

    It comes from the front, so that it does not depend on how much of the corpus is read.
    """
    head, count = [], 0
    while count < 10 * HELD_OUT and (tokens := next(stream, None)) is not None:
        head.append(tokens)
        count += len(tokens)
    val, train = np.split(np.concatenate(head), [min(count // 10, HELD_OUT)])
    return itertools.chain([train], stream), iter([val])


def prepare(
    sources: Sequence[str],
    vocab: int = 257,
    val: str | None = None,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    out: Path | None = None,
) -> Path:
    """Tokenise named corpora, files and folders, unless that has been done. Returns the folder."""
    found, names = find_sources(sources, val), [Path(s).resolve().name for s in sources]
    recipe = found.recipe(vocab, max_tokens, encoding)
    out = out or Path("data", f"{names[0].split('.')[0]}-{vocab}-{recipe}")
    if is_prepared(out, recipe):
        return out
    with locked(out, wait=True):
        if is_prepared(out, recipe):  # by the process that we waited for
            return out
        tokens = vocabulary(vocab)
        bpe = tokenizer(tokens)
        named = [corpora.named_corpus(name, gpt2) for name in found.corpora]
        own = (file_text(path, encoding) for path in found.train_files)
        train_stream = encode(itertools.chain(*(texts for texts, _ in named), own), bpe)
        val_texts = [] if val else [text for _, texts in named for text in texts]
        val_texts += [file_text(path, encoding) for path in found.val_files]
        say(f"preparing {' '.join(sources)} with {vocab:,} vocabulary entries")
        if val_texts:
            val_stream = encode(val_texts, bpe)
        else:
            train_stream, val_stream = hold_out(train_stream)
        if max_tokens:
            train_stream = at_most(max_tokens, train_stream)
        if "fineweb-edu" in found.corpora:
            val_stream = at_most(corpora.FINEWEB_VAL_TOKENS, val_stream)
        meta = {"recipe": recipe, "sources": names, "tokenizer": tokens}
        write_folder(out, meta, train_stream, val_stream)
    return out


@command()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Turn text into tokens.")
    add = parser.add_argument
    add("sources", nargs="+", help=f"files (.gz too), folders, or {', '.join(corpora.CORPORA)}")
    add("--val", help="validation file or folder (default: files named val, or the first tenth)")
    add("--vocab", type=int, default=257, help="from 257 (bytes, the default) to 50257 (GPT-2)")
    add("--max-tokens", type=between(1, 10**15), help="stop after this many training tokens")
    add("--encoding", default="utf-8", help="of your files (default: utf-8)")
    add("--out", type=Path, help="the token folder (default: under data/)")
    say(f"ready: train with {quoted('--data', prepare(**vars(parser.parse_args(argv))))}")


if __name__ == "__main__":
    main()
