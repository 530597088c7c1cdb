"""nanoGPT's token files: train.bin and val.bin with GPT-2's ids, and nothing that says so."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from taper import UserError
from tapered_lm.sources import Sources
from tapered_lm.tokens import (
    SPLITS,
    Tokens,
    at_most,
    default_folder,
    has_tokens,
    is_token_folder,
    read_tokens,
    unless_prepared,
    write_folder,
)

GPT2 = 50257


def is_nanogpt(sources: Sequence[str]) -> bool:
    folder = Path(sources[0])
    return len(sources) == 1 and has_tokens(folder) and not is_token_folder(folder)


def checked_ids(path: Path) -> Tokens:
    if not path.is_file():
        raise UserError(f"{path} is missing: nanoGPT's folders have train.bin and val.bin")
    first = np.fromfile(path, "<u2", 1 << 16)
    has_header = first[:4].tobytes() == np.array([20240520, 1], "<i4").tobytes()  # llm.c's
    not_gpt2 = UserError(f"{path} is not GPT-2's ids as bare uint16: give --data the text instead")
    is_wider = not first[1::2].any()
    is_bytes = first.max(initial=0) == 256  # a folder of ours that has lost its meta.json
    if path.stat().st_size % 2 or has_header or is_wider or is_bytes:
        raise not_gpt2
    for tokens in read_tokens(path):
        if tokens.max() >= GPT2:
            raise not_gpt2
        yield tokens


def adopt(
    folder: Path,
    vocabulary: Callable[[int], list[str]],
    vocab: int | None,
    max_tokens: int | None,
    out: Path | None,
) -> Path:
    """Copy them into a token folder of ours."""
    if (folder / "meta.pkl").exists():
        raise UserError(
            f"{folder} has its own tokenizer in meta.pkl, and opening a pickle runs code: "
            "give --data the text itself, such as its input.txt"
        )
    if vocab not in (None, GPT2):
        raise UserError(f"{folder} has GPT-2's {GPT2} entries, not --vocab {vocab}")
    train, val = (folder / f"{split}.bin" for split in SPLITS)
    for path in train, val:
        next(checked_ids(path))  # refuse before anything is fetched
    recipe = Sources([], [train], [val], False, "", "").recipe(GPT2, max_tokens)
    out = out or default_folder(str(folder), GPT2, recipe)
    with unless_prepared(out, recipe) as needed:
        if needed:
            meta = dict(recipe=recipe, sources=[folder.resolve().name], tokenizer=vocabulary(GPT2))
            write_folder(out, meta, at_most(max_tokens, checked_ids(train)), checked_ids(val))
    return out
