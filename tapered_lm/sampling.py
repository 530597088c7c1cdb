"""Printing what a model writes."""

import tiktoken
import torch

from model import LanguageModel, generate
from tapered_lm.console import RANK, show


def show_sample(
    model: LanguageModel, bpe: tiktoken.Encoding, prompt: str, context: int, device: torch.device
) -> None:
    """Print a continuation, with ? for control codes."""
    if RANK == 0:
        tokens = torch.tensor([bpe.encode_ordinary(prompt) or [bpe.eot_token]], device=device)
        n = 256 if bpe.n_vocab == 257 else 80
        text = prompt + bpe.decode(generate(model, tokens, n, 0.8, context)[0].tolist())
        show("".join(char if char.isprintable() or char in "\n\t" else "?" for char in text) + "\n")
