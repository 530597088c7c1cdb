"""A run's settings. Each field is a flag of train.py and a keyword of train.run."""

import argparse
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import taper
from model import MIXERS, Config
from taper import UserError
from tapered_lm import tokens
from tapered_lm.console import WORLD, Parser, between
from tapered_lm.corpora import CORPORA
from tapered_lm.machine import DTYPES, machine_kind, pick_device

Values = dict[str, Any]
SWITCH = argparse.BooleanOptionalAction
MAX_CONTEXT = 2**20


def flag(about: str, default: Any = None, machine: bool = False, **options: Any) -> Any:
    """A `machine` flag says how to compute, not what, so it may change on --resume."""
    about += "" if default is None else f" (in tiny: {default})"
    options["help"] = about
    return field(default=default, metadata={"machine": machine, "options": options})


def count(about: str, most: int, default: int | None = None, machine: bool = False) -> Any:
    return flag(about, default, machine, type=between(1, most), metavar="N")


@dataclass(frozen=True, kw_only=True)
class Settings:
    preset: str = "tiny"

    # These have their flags in taper.add_flags.
    taper: str | None = None
    start: float | None = None
    end: float | None = None
    groups: list[float] | None = None
    widths: list[int] | None = None
    layers: int
    d_ff: int
    multiple: int = 16

    mixer: str = flag("the backbone", "attention", choices=MIXERS)
    d_model: int = count("width of the residual stream", 2**16)
    heads: int = count("heads of the mixer", 2**15)
    context: int = count("tokens in a training sequence", MAX_CONTEXT)
    chunk: int = count("tokens between writes to Titans' memory", MAX_CONTEXT, 32)
    tied: bool = flag("use the embedding as the output layer", True, action=SWITCH)
    init: str = flag("the first weights", "zero", choices=["zero", "fixed", "gpt2", "plain"])

    data: str = flag(f"a token folder, a file or folder of text, or {', '.join(CORPORA)}")
    vocab: int | None = flag("257 (bytes) to 50257, or a token folder's", type=between(257, 50257))
    steps: int = count("optimizer steps", 10**9)
    batch_tokens: int = count("tokens a step, rounded to whole sequences", 2**26)
    lr: float = flag("peak learning rate", type=float)
    warmup: float = flag("share of the steps spent warming up", 0.1, type=float)
    optimizer: str = flag("Muon is a control", "adamw", choices=["adamw", "muon"])
    seed: int = flag("of the weights and the order of the data", 0, type=between(0, 2**63))
    val_tokens: int = count("most tokens to validate on", 10**12, 2**18)
    val_every: int | None = flag(
        "steps between validations, or 0 for none (default: a 20th of the run, and 16 or more)",
        type=between(0, 10**9),
        metavar="N",
    )
    init_from: str | None = flag("start from this run's weights, on a new schedule", metavar="RUN")

    micro_batch: int = count("sequences a pass; lower it to save memory", 2**26, machine=True)
    device: str | None = flag("default: cuda, mps or cpu, whichever is there", machine=True)
    dtype: str | None = flag("default: the fastest that is native", machine=True, choices=DTYPES)
    compile: bool | None = flag("default: if the run repays it", machine=True, action=SWITCH)
    threads: int | None = count("CPU threads (default: one to a core)", 4096, machine=True)
    out: str | None = flag("a new folder for the run (default: under runs/)", machine=True)
    resume: str | None = flag("continue the run in this folder", machine=True, metavar="RUN")

    def __post_init__(self) -> None:
        if not (0 < self.lr < math.inf and 0 <= self.warmup < 1):
            raise UserError("--lr must be above 0, and --warmup from 0 to below 1")
        if self.rows % WORLD:
            raise UserError(f"--batch-tokens must give each of {WORLD} processes as many sequences")

    @property
    def rows(self) -> int:
        """Sequences in a batch."""
        return self.batch_tokens // self.context

    @property
    def val_interval(self) -> int:
        return max(16, self.steps // 20) if self.val_every is None else self.val_every

    @property
    def val_sample(self) -> int:
        """Tokens in each validation during the run: by default, a 16th of those trained on."""
        return min(self.val_tokens, max(16, self.steps // 20) * self.batch_tokens // 16)

    def model_config(self, vocab: int | None = None) -> Config:
        shared = "mixer", "context", "chunk", "tied", "init", "seed"
        sizes = vocab or self.vocab or 257, self.d_model, self.heads, taper.from_flags(self).widths
        return Config(*sizes, **{name: getattr(self, name) for name in shared})


MACHINE_FLAGS = {item.name for item in fields(Settings) if item.metadata.get("machine")}
WIDTH_FLAGS = "taper", "start", "end", "groups", "widths"
SHAPE_FLAGS = {*WIDTH_FLAGS, "preset", "layers", "d_ff", "multiple", "mixer", "d_model", "heads"}
SHAPE_FLAGS |= {"context", "chunk", "tied", "init", "vocab"}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_flags(argv: Sequence[str] | None, presets: Mapping[str, Values]) -> Values:
    """Only what was given."""
    parser = Parser("Train a GPT, tapered or not. Flags override the preset.")
    parser.add_argument("--preset", choices=presets, help="default: tiny")
    taper.add_flags(parser)
    groups = [parser.add_argument_group(title) for title in ("model and training", "machine")]
    for item in fields(Settings):
        if item.metadata:
            group = groups[item.metadata["machine"]]
            group.add_argument(flag_of(item.name), **item.metadata["options"])
    return {name: x for name, x in vars(parser.parse_args(argv)).items() if x is not None}


def as_flags(values: Values) -> list[str]:
    """{"d_ff": 64, "tied": False} is --d-ff 64 --no-tied, so keywords get the checks of flags."""
    argv = []
    for name, value in values.items():
        if isinstance(value, bool):
            argv.append(flag_of(name if value else f"no_{name}"))
        elif isinstance(value, Iterable) and not isinstance(value, str):
            argv += [flag_of(name), *map(str, value)]
        elif str(value).startswith("-"):
            argv.append(f"{flag_of(name)}={value}")
        elif value is not None:
            argv += [flag_of(name), str(value)]
    return argv


def whole_sequences(values: Values) -> Values:
    rows = max(1, round(values["batch_tokens"] / values["context"]))
    return values | {"batch_tokens": rows * values["context"]}


def defaults(preset: Values, mixer: str) -> Values:
    values: Values = {item.name: item.default for item in fields(Settings)} | preset
    if mixer in ("titans", "hope"):  # backward needs their memory as it was at every chunk
        values["micro_batch"] = max(1, values["micro_batch"] // 2)
    return values


def new_settings(given: Values, presets: Mapping[str, Values]) -> Settings:
    """Flags over a preset."""
    preset = presets[given.get("preset", "tiny")]
    values = defaults(preset, (preset | given).get("mixer", ""))
    if tokens.has_tokens(Path((values | given)["data"])):
        values["vocab"] = None
    if "widths" in given:
        values["layers"] = len(given["widths"])
    if given.keys() & WIDTH_FLAGS:  # they replace any profile that the preset has
        values |= dict.fromkeys(WIDTH_FLAGS)
    settings = Settings(**whole_sequences(values | given))
    settings.model_config()  # refuse what can be refused before any data is fetched
    return settings


def changed(values: Values, given: Values, fixed: Iterable[str], why: str) -> Settings:
    """Flags over a stored run's settings, some of which must stay."""
    values = {item.name: values.get(item.name, item.default) for item in fields(Settings)}
    new = whole_sequences(values | given)
    for name in sorted(given.keys() & fixed):
        if new[name] != values[name]:
            advice = "; to train it further, use --init-from" if name not in SHAPE_FLAGS else ""
            had = f"the run has {values[name]}{advice}"
            raise UserError(f"{flag_of(name)} cannot change on {why}: {had}")
    return Settings(**new)


def resumed_settings(given: Values, stored: Values) -> Settings:
    """Only the machine may change, and where the tokens are."""
    if stored["machine"] != machine_kind(pick_device(given.get("device", stored["device"]))):
        stored = stored | {"dtype": None, "compile": None}  # to be chosen afresh
    if stored.get("threads", 0) > (os.cpu_count() or 1):
        stored = stored | {"threads": None}
    return changed(stored, given, given.keys() - MACHINE_FLAGS - {"data"}, "--resume")


def continued_settings(given: Values, stored: Values) -> Settings:
    """--init-from keeps the shape and the tokenizer. The next seed brings new batches."""
    fresh = dict.fromkeys(MACHINE_FLAGS - {"micro_batch"}) | {"seed": stored["seed"] + 1}
    return changed(stored | fresh, given, SHAPE_FLAGS, "--init-from")
