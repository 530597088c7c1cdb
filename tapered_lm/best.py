"""best.pt: the weights that did best on the validation sample, kept if the run then got worse."""

from pathlib import Path

from tapered_lm import checkpoints
from tapered_lm.checkpoints import Checkpoint
from tapered_lm.console import RANK
from tapered_lm.trainer import Trainer
from tapered_lm.validation import validate

RISE = 0.01  # nats. Less than this, and validation has only levelled off


class Best:
    def __init__(self, path: Path, trainer: Trainer) -> None:
        self.path, self.trainer = path, trainer
        self.unsaved: Checkpoint | None = None

    def keep(self, snapshot: Checkpoint) -> None:
        if snapshot["step"] == self.trainer.settings.steps:  # ckpt.pt will have these
            self.unsaved = {}
        elif RANK == 0:
            copies = {name: x.to("cpu", copy=True) for name, x in snapshot["model"].items()}
            self.unsaved = snapshot | {"model": copies}

    def save(self) -> None:
        """With each checkpoint, so that a resumed run finds the best up to its own step."""
        if self.unsaved:
            checkpoints.save(self.path, self.unsaved)
        elif self.unsaved is not None:
            self.path.unlink(missing_ok=True)
        self.unsaved = None

    def settle(self, last_loss: float) -> tuple[int, float]:
        """The best step and its loss, on the same tokens as the last step's loss."""
        settings, data, machine, gpt, *_ = self.trainer
        if RANK == 0 and self.path.exists():
            checkpoint = checkpoints.load(self.path)
            best = checkpoints.trained_model(checkpoint).to(machine.device)
            loss = validate(best, data, settings.val_tokens, machine.dtype).loss
            if loss < last_loss - RISE:
                return checkpoint["step"], loss
            self.path.unlink()
        return settings.steps, last_loss
