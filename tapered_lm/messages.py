"""What a run says as it begins, and what it suggests when it ends."""

import itertools
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import taper
from model import count_parameters
from tapered_lm.console import quoted, say
from tapered_lm.settings import WIDTH_FLAGS, Values, as_flags, defaults
from tapered_lm.trainer import Trainer


def announce(trainer: Trainer, folder: Path) -> None:
    settings, data, machine, gpt, *_ = trainer
    if settings.resume or settings.init_from:  # its own widths, whatever the schedule says today
        profile = taper.Profile("as trained", list(gpt.config.widths), "")
    else:
        profile = taper.from_flags(settings)
    size = count_parameters(gpt.config)
    twin = count_parameters(replace(gpt.config, widths=[settings.d_ff] * settings.layers))
    passes = settings.steps * settings.batch_tokens / data.size("train")
    say(
        f"{taper.chart(profile, settings.d_ff)}\n"
        f"{settings.mixer}: {size:,} parameters (uniform twin {twin:,})\n"
        f"{machine}; run in {folder}\n"
        f"{settings.steps:,} steps of {settings.rows} x {settings.context} tokens: "
        f"{passes:.2f} passes over the data"
    )


def script(name: str) -> list[str]:
    """How to start a script, going by how this one was started."""
    started = Path(sys.argv[0] if sys.argv else "")
    if started.name == "train.py":
        return ["python", str(started.with_name(f"{name}.py"))]
    return [f"tlm-{name}"]


def next_steps(trainer: Trainer, folder: Path, presets: Mapping[str, Values]) -> None:
    settings = trainer.settings
    if settings.init_from:
        return say(f"\nTo see more: {quoted(*script('eval'), folder, '--sample', 'The')}")
    usual = defaults(presets[settings.preset], settings.mixer) | {"preset": "tiny"}
    skipped = {*WIDTH_FLAGS, "out", "resume"}
    flags = {k: v for k, v in asdict(settings).items() if k not in skipped and v != usual[k]}
    is_uniform = set(trainer.gpt.config.widths) == {settings.d_ff}
    if is_uniform and settings.layers < 2:
        return
    if (mean := sum(trainer.gpt.config.widths) / settings.layers) != settings.d_ff:
        return say(f"\nIts uniform twin needs its mean width, {mean:g}, as --d-ff.")
    kind = "cosine" if is_uniform else "uniform"
    base = folder.resolve() if folder.name in ("", "..") else folder
    names = (f"{base.name}-{kind}{'' if n == 1 else f'-{n}'}" for n in itertools.count(1))
    twin = next(path for path in map(base.with_name, names) if not path.exists())
    uniform, tapered = (folder, twin) if is_uniform else (twin, folder)
    sweep = as_flags(flags | {"seed": None})
    say(
        f"\nNext, train its {kind} twin, and compare the two:\n"
        f"  {quoted(*script('train'), *as_flags(flags | {'taper': kind, 'out': twin}))}\n"
        f"  {quoted(*script('eval'), uniform, tapered, '--tasks', 'val')}\n"
        f"  {quoted('python', '-m', 'experiments.curves', uniform, tapered)}\n"
        "One pair settles nothing: another seed can reverse it. For an interval over seeds:\n"
        f"  {quoted('python', '-m', 'experiments.sweep', 'headline', *sweep)}"
    )
    if settings.preset == "tiny" and settings.init == "zero":
        say(
            "At this preset's full length, on the books, we found no gain. To see a large one:\n"
            "  python -m experiments.sweep finding"
        )
