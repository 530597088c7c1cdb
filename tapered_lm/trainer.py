"""What train.py sets up, and hands to its loop and to the run's records."""

from typing import NamedTuple

import torch

from model import GPT
from tapered_lm.machine import Machine
from tapered_lm.settings import Settings
from tapered_lm.tokens import TokenFolder


class Trainer(NamedTuple):
    settings: Settings
    data: TokenFolder
    machine: Machine
    gpt: GPT
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
