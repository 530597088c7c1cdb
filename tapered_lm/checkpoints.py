"""Checkpoints, format 1: a dict of tensors and plain values, which loads without running code."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model import GPT, Config
from taper import UserError
from tapered_lm.console import out_of_memory
from tapered_lm.files import replacing
from tapered_lm.machine import evaluating

FORMAT = 1
Checkpoint = dict[str, Any]


def save(path: Path, contents: Checkpoint) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save({"format": FORMAT, **contents}, file)
        except RuntimeError as error:  # on a full disk torch's own error hides the system's
            raise error.__context__ or error from None


def load(run: Path) -> Checkpoint:
    """From a run folder, or from a file in one."""
    path = run if run.is_file() else run / "ckpt.pt"
    if not path.is_file():
        raise UserError(f"{run} is not a run folder: it has no ckpt.pt")
    try:
        with path.open("rb") as file:
            if zipfile.ZipFile(file).testzip():  # torch.load does not check its own CRCs
                raise zipfile.BadZipFile
            file.seek(0)
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        newer = checkpoint["format"] > FORMAT
    except Exception as error:  # a damaged file can fail in any way
        if isinstance(error, PermissionError) or out_of_memory(error):
            raise
        raise UserError(f"{path} is damaged, or is not a checkpoint of train.py") from None
    if newer:
        raise UserError(f"{path} is from a newer release (format {checkpoint['format']}): upgrade")
    return checkpoint | {"path": path}


def trained_model(checkpoint: Checkpoint) -> GPT:
    """The weights move out of `checkpoint`, so that memory holds them once."""
    misfit = f"{checkpoint['path']} needs the model.py that trained it"
    try:
        config = Config(**checkpoint["config"])
    except (UserError, TypeError) as error:
        raise UserError(f"{misfit}: {error}") from None
    gpt = GPT(config)
    try:
        gpt.load_state_dict(checkpoint.pop("model"))
    except RuntimeError as error:
        raise UserError(f"{misfit}: {error!r:.200}") from None
    if "probe" in checkpoint and not agree(checkpoint["probe"], probe(gpt)):
        raise UserError(f"{misfit}: this one computes something else from the same weights")
    return gpt


def lineage(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The runs that these weights came through, the oldest first and this one last."""
    this = {"run": str(checkpoint["path"].resolve()), "step": checkpoint["step"]}
    this |= {"data": checkpoint["args"]["data"], "data_hash": checkpoint["data_hash"]}
    return [*checkpoint.get("parents", []), this]


# ---- A few stored logits, which show if model.py has come to compute something else


def probe_tokens(config: Config) -> Tensor:
    return (torch.arange(min(config.context, 1024))[None] ** 2 * 31 + 101) % config.vocab_size


def some_of(logits: Tensor) -> Tensor:
    """16 at each of up to 16 places. The last is among them."""
    return logits[0].flip(0)[:: -(-logits.size(1) // 16), :256:16].float().cpu().contiguous()


@torch.no_grad()
def probe(gpt: GPT) -> Tensor:
    with evaluating(gpt), torch.autocast(gpt.embed.weight.device.type, enabled=False):
        return some_of(gpt(probe_tokens(gpt.config).to(gpt.embed.weight.device)))


def agree(stored: Tensor, now: Tensor) -> bool:
    """To within what another device's rounding explains."""
    return not (stored - now).abs().max() > 0.01 * stored.std()
