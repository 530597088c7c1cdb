"""The validation loss: the mean of -log p(token) on evenly spaced windows of val.bin."""

import math
from typing import NamedTuple

import numpy as np
import torch

from model import GPT, log_probs
from tapered_lm.machine import autocast, evaluating
from tapered_lm.tokens import TokenFolder


class Validation(NamedTuple):
    loss: float  # nats a token
    tokens: int
    nats: np.ndarray  # in each window
    bytes: np.ndarray  # likewise

    @property
    def bits_per_byte(self) -> float:
        return float(self.loss * self.tokens / math.log(2) / self.bytes.sum())


@torch.no_grad()
def validate(gpt: GPT, data: TokenFolder, limit: int, dtype: str) -> Validation:
    """On up to `limit` tokens: the same ones for every model with this context."""
    context, device = gpt.config.context, gpt.embed.weight.device
    n = data.count_windows("val", context)
    windows = np.linspace(0, n - 1, min(n, max(1, limit // context))).astype(int).tolist()
    token_bytes = torch.tensor([*map(len, data.vocabulary), 1])  # end-of-text counts as one byte
    total, nats, n_bytes, rows = 0.0, [], [], max(1, 4096 // context)
    for first in range(0, len(windows), rows):
        batch = torch.from_numpy(data.read_windows("val", windows[first : first + rows], context))
        n_bytes += token_bytes[batch[:, 1:]].sum(1).tolist()
        batch = batch.to(device)
        with autocast(device, dtype), evaluating(gpt):
            features = gpt.features(batch[:, :-1]).flatten(0, 1)
            log_p, _ = log_probs(gpt, features, batch[:, 1:].flatten())
        total -= log_p.sum().item()
        nats += (-log_p.view(-1, context).sum(1)).tolist()
    count = len(windows) * context
    return Validation(total / count, count, np.array(nats), np.array(n_bytes))
