"""Printing what a model writes, as it writes it."""

import codecs
import re

import torch

from model import next_tokens
from tapered_lm.batching import Subject
from tapered_lm.console import RANK, show

CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def show_sample(
    subject: Subject,
    prompt: str,
    tokens: int | None = None,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
) -> None:
    """Up to `tokens` more, or to the end of the document. An empty prompt starts a new one."""
    if RANK:
        return
    bpe, utf8 = subject.bpe, codecs.getincrementaldecoder("utf-8")("replace")
    start = torch.tensor([bpe.encode_ordinary(prompt) or [bpe.eot_token]], device=subject.device)
    n = tokens or (256 if bpe.n_vocab == 257 else 80)
    show(CONTROL_CODES.sub("?", prompt))
    for token in next_tokens(subject.net, start, n, temperature, subject.context, seed, top_k):
        if token.item() == bpe.eot_token:
            break
        # A token can end inside a character. The decoder holds that part back.
        show(CONTROL_CODES.sub("?", utf8.decode(bpe.decode_single_token_bytes(int(token)))))
    show("\n")
