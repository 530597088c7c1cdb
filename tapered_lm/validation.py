"""The validation loss: the mean of -log p(token) on evenly spaced windows of val.bin."""

import math
from typing import NamedTuple

import numpy as np
import torch

from model import GPT, log_probs
from tapered_lm.machine import autocast
from tapered_lm.tokens import TokenFolder


class Validation(NamedTuple):
    loss: float  # nats a token
    bits_per_byte: float
    tokens: int


@torch.no_grad()
def validate(gpt: GPT, data: TokenFolder, limit: int, dtype: str) -> Validation:
    """On up to `limit` tokens: the same ones for every model with this context."""
    context, device = gpt.config.context, gpt.embed.weight.device
    n = data.count_windows("val", context)
    windows = np.linspace(0, n - 1, min(n, max(1, limit // context))).astype(int).tolist()
    token_bytes = torch.tensor([*map(len, data.vocabulary), 1])  # end-of-text counts as one byte
    nats, n_bytes, rows = 0.0, 0, max(1, 4096 // context)
    for first in range(0, len(windows), rows):
        batch = torch.from_numpy(data.read_windows("val", windows[first : first + rows], context))
        n_bytes += int(token_bytes[batch[:, 1:]].sum())
        batch = batch.to(device)
        with autocast(device, dtype):
            features = gpt.features(batch[:, :-1]).flatten(0, 1)
            nats -= log_probs(gpt, features, batch[:, 1:].flatten())[0].sum().item()
    count = len(windows) * context
    return Validation(nats / count, nats / math.log(2) / n_bytes, count)
