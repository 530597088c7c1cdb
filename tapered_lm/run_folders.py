"""Claiming a run's folder, new or resumed, so that no two processes ever write to one."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import taper
from model import count_parameters
from taper import UserError
from tapered_lm import checkpoints
from tapered_lm.checkpoints import Checkpoint
from tapered_lm.console import RANK
from tapered_lm.files import Busy, locked
from tapered_lm.machine import refuse_too_big
from tapered_lm.settings import Settings, Values, continued_settings, new_settings, resumed_settings

FIRST_ARGS = "train_args.json"  # there only until the first checkpoint is


def lock(folder: Path) -> contextlib.AbstractContextManager[None]:
    return locked(folder / "ckpt.pt") if RANK == 0 else contextlib.nullcontext()


def is_free(folder: Path) -> bool:
    """New, or holding only what a run leaves if it is killed before its first checkpoint."""

    def is_leftover(path: Path) -> bool:
        empty_log = path.name == "log.jsonl" and not path.stat().st_size
        ours = ".ckpt.pt.", f".{FIRST_ARGS}.", FIRST_ARGS, "ckpt.partial"
        return empty_log or path.name.startswith(ours)

    return not folder.exists() or (folder.is_dir() and all(map(is_leftover, folder.iterdir())))


def refuse_taken(folder: Path) -> None:
    if not is_free(folder):
        resume = "--resume it, or " if (folder / "ckpt.pt").exists() else ""
        raise UserError(f"{folder} is not empty: {resume}choose another --out")


def folder_of(run: str) -> Path:
    return Path(run).parent if Path(run).name == "ckpt.pt" else Path(run)


def as_parent(run: str) -> Checkpoint:
    """Its weights and where they came from, without the state of its training."""
    checkpoint = checkpoints.load(Path(run))
    checkpoint.pop("optimizers", None)
    return checkpoint | {"parents": checkpoints.lineage(checkpoint)}


@contextlib.contextmanager
def settings_and_checkpoint(
    given: Values, presets: Mapping[str, Values]
) -> Iterator[tuple[Settings, Checkpoint | None]]:
    """A resumed run is locked before it is read. A new one gets its folder later."""
    if "resume" not in given:
        if "out" in given and RANK == 0:
            refuse_taken(Path(given["out"]))
        if "init_from" in given:
            parent = as_parent(given["init_from"])
            yield continued_settings(given, parent["args"]), parent
        else:
            settings = new_settings(given, presets)
            refuse_too_big(count_parameters(settings.model_config()), settings.device)
            yield settings, None
        return
    folder = folder_of(given["resume"])
    if folder.is_file():
        raise UserError(f"only a run's folder can be resumed: start from {folder} with --init-from")
    if not any((folder / name).exists() for name in ("ckpt.pt", FIRST_ARGS)):
        raise UserError(f"{folder} has no ckpt.pt: to start a run there, give it as --out")
    if "out" in given and Path(given["out"]).resolve() != folder.resolve():
        raise UserError("--out cannot change on --resume: the run stays in its folder")
    with lock(folder):
        if (folder / "ckpt.pt").exists():
            checkpoint = checkpoints.load(folder)
            yield resumed_settings(given, checkpoint["args"]), checkpoint
        else:
            settings = resumed_settings(given, json.loads((folder / FIRST_ARGS).read_bytes()))
            yield settings, as_parent(settings.init_from) if settings.init_from else None


@contextlib.contextmanager
def claimed(settings: Settings) -> Iterator[Path]:
    """The resumed folder, or --out, or the next free one under runs/."""
    if settings.resume or RANK:  # only process 0 writes
        yield folder_of(settings.resume or "")
        return
    name = (
        f"{settings.mixer}-{'further' if settings.init_from else taper.from_flags(settings).name}"
    )
    numbered = (Path("runs", f"{name}-{n}") for n in itertools.count(1))
    with contextlib.ExitStack() as held:
        for folder in [Path(settings.out)] if settings.out else filter(is_free, numbered):
            try:
                held.enter_context(lock(folder))
            except Busy:
                if settings.out:
                    raise
                continue
            if settings.out or is_free(folder):  # it may have filled since we looked
                break
        refuse_taken(folder)
        yield folder
