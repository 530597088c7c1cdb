"""Controls that ask why a taper helps. Most undo or copy what a taper changes on the side.

    python -m experiments.controls level-strength --preset deep --taper cosine

Other flags go to train.py. An MLP's output is a sum over its w hidden units, so besides holding
more, a wider one starts louder, as sqrt(w), and an Adam step moves it further, as w.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import taper
import train
from model import GPT, SwiGLU
from tapered_lm.checkpoints import Checkpoint
from tapered_lm.console import Parser, command
from tapered_lm.settings import Settings
from tapered_lm.tokens import TokenFolder
from tapered_lm.trainer import Trainer


def downs(block: nn.Module) -> list[Tensor]:
    """A block's down-projection. Hope has two."""
    return [m.down.weight for m in block.modules() if isinstance(m, SwiGLU)]


# ---- Other first weights


def start_as_if(gpt: GPT, widths: Sequence[float]) -> None:
    """Each MLP keeps its own width, and starts as loud as one of these would."""
    for block, own, other in zip(gpt.blocks, gpt.config.widths, widths, strict=True):
        for down in downs(block):
            down *= (other / own) ** 0.5


def level_strength(gpt: GPT) -> None:
    widths = gpt.config.widths
    start_as_if(gpt, [sum(widths) / len(widths)] * len(widths))


def tapered_strength(gpt: GPT) -> None:
    widths = gpt.config.widths
    start_as_if(gpt, taper.curve("cosine", len(widths), sum(widths) // len(widths), 1.5, 0.5))


def large_embeddings(gpt: GPT) -> None:
    gpt.embed.weight.mul_(4)  # in `deep`, from 0.02 to the 0.08 of the blocks' matrices


FIRST_WEIGHTS: dict[str, Callable[[GPT], None]] = {
    "level-strength": level_strength,
    "level-both": level_strength,  # and level_rate
    "tapered-strength": tapered_strength,
    "large-embeddings": large_embeddings,
}


@torch.no_grad()
def redraw(gpt: GPT, control: str) -> GPT:
    if control in FIRST_WEIGHTS:
        FIRST_WEIGHTS[control](gpt)
    return gpt


# ---- Another rate


def level_rate(gpt: GPT, optimizer: torch.optim.Optimizer) -> None:
    """Each down-projection learns at lr * d_ff / w. Its weight decay is as fast as before."""
    widths = gpt.config.widths
    holder = optimizer.param_groups[0]  # the matrices
    for block, width in zip(gpt.blocks, widths, strict=True):
        scale, own = sum(widths) / len(widths) / width, downs(block)
        holder["params"] = [p for p in holder["params"] if not any(p is down for down in own)]
        decay = holder["weight_decay"] / scale  # a step multiplies the weights by 1 - lr * decay
        optimizer.add_param_group({"params": own, "scale": scale, "weight_decay": decay})

    def scale_rates(*_: Any) -> None:  # the loop has just set every group's rate
        for group in optimizer.param_groups:
            group["lr"] *= group.get("scale", 1)

    optimizer.register_step_pre_hook(scale_rates)


CONTROLS = [*FIRST_WEIGHTS, "level-rate"]


@contextlib.contextmanager
def applied(control: str) -> Iterator[None]:
    """Inside this, train.py's runs have the control, if one is named."""
    usual = train.set_up

    def set_up(settings: Settings, data: TokenFolder, checkpoint: Checkpoint | None) -> Trainer:
        trainer = usual(settings, data, checkpoint)
        if not checkpoint:
            redraw(trainer.gpt, control)
        if control in ("level-rate", "level-both"):
            level_rate(trainer.gpt, trainer.optimizers[0])
        return trainer

    with mock.patch.object(train, "set_up", set_up):
        yield


@command(memory_flag="--micro-batch")
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("Train with a control. Other flags go to train.py.")
    parser.add_argument("control", choices=CONTROLS)
    args, flags = parser.parse_known_args(argv)
    with applied(args.control):
        train.train(flags)


if __name__ == "__main__":
    main()
