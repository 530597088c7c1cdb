"""Which of a user's files are read, and which of them are for validation."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from taper import UserError
from tapered_lm.console import say
from tapered_lm.corpora import CORPORA

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tex", ".py")


class Sources(NamedTuple):
    corpora: list[str]
    train_files: list[Path]
    val_files: list[Path]

    def recipe(self, *options: object) -> str:
        """Of what the tokens depend on. Any change, an edited file included, makes a new one."""
        stamps = [
            [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
            for files in (self.train_files, self.val_files)
        ]
        inputs = [self.corpora, stamps, *options, "stdlib" in self.corpora and sys.version]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:8]


def find_sources(sources: Sequence[str], val: str | None) -> Sources:
    names = [source for source in sources if source in CORPORA]
    if name := next(filter(os.path.exists, names), None):
        raise UserError(f"{name} is both a corpus and a path here: write ./{name}, or rename it")
    return Sources(names, *split_files([s for s in sources if s not in CORPORA], val))


def list_files(source: str) -> list[Path]:
    path = Path(source)
    if not path.exists():
        raise UserError(f"{source} is not a file, a folder or one of {', '.join(CORPORA)}")
    if not path.is_dir():
        return [path]
    visible = (p for p in path.rglob("*") if "/." not in "/" + p.relative_to(path).as_posix())
    files = sorted((p for p in visible if p.is_file()), key=Path.as_posix)
    texts = [p for p in files if p.name.lower().removesuffix(".gz").endswith(TEXT_SUFFIXES)]
    texts = [path for path in texts if path.stat().st_size]
    if not texts:
        raise UserError(f"{source} has no text in {' '.join(TEXT_SUFFIXES)} files: name some")
    if others := sorted(set(files) - set(texts)):
        say(f"skipping {len(others)} file(s), empty or not named as text, such as {others[0]}")
    return texts


def split_files(sources: Sequence[str], val: str | None) -> tuple[list[Path], list[Path]]:
    """Training and validation files. No file is in both, and none is read twice."""

    def named(path: Path, words: str) -> bool:  # val.txt, wiki.valid.raw, val_00.txt.gz, val/a.txt
        name = rf"(^|[._ -])({words})[\d_-]*\.(?!py$)\w+(\.gz)?$|^({words})/"
        inside = [path.relative_to(s).as_posix() for s in sources if path.parent.is_relative_to(s)]
        return any(re.search(name, part, re.IGNORECASE) for part in [path.name, *inside])

    files = list({p.resolve(): p for source in sources for p in list_files(source)}.values())
    val_files = [path for path in files if len(files) > 1 and named(path, "val|valid|validation")]
    test_files = [path for path in files if len(files) > 1 and named(path, "test")]
    if test_files:
        say(f"not training on {len(test_files)} test file(s), such as {test_files[0]}")
    val_files = list_files(val) if val else val_files
    taken = {path.resolve() for path in val_files + test_files}
    train_files = [path for path in files if path.resolve() not in taken]
    if sources and not train_files:
        raise UserError(f"{sources[0]} has only validation and test files: name one to train on")
    return train_files, val_files
