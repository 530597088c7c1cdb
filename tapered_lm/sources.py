"""Which of a user's files are read, and which of them are for validation."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import tiktoken

from taper import UserError
from tapered_lm.console import say
from tapered_lm.corpora import CORPORA, named_corpus
from tapered_lm.records import JSON_LINES, TABLES, NoField, documents
from tapered_lm.text import WE_READ, Text, suffix_of
from tapered_lm.tokens import has_tokens

PROSE = (".txt", ".text", ".md", ".markdown", ".rst", ".raw", ".tex")
NOT_WRITING = ("venv", "node_modules", "site-packages", "__pycache__")  # folders, by name
MARKS = ("pyvenv.cfg", "conda-meta", "ckpt.pt", "train.bin")  # and by what they hold


class Sources(NamedTuple):
    corpora: list[str]
    train_files: list[Path]
    val_files: list[Path]
    val_given: bool
    field: str
    encoding: str

    @property
    def own(self) -> bool:
        return bool(self.train_files or self.val_files)

    def recipe(self, vocab: int, max_tokens: int | None, *more: str) -> str:
        """Of what the tokens depend on. Any change, an edited file included, makes a new one."""
        stamps = [[*map(stamp, files)] for files in (self.train_files, self.val_files)]
        python = "stdlib" in self.corpora and sys.version
        inputs = [self.corpora, stamps, vocab, max_tokens, self.encoding, python]
        inputs += [self.field, *more] if self.own else []
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:8]

    @contextlib.contextmanager
    def texts(
        self, gpt2: Callable[[], tiktoken.Encoding], out: Path
    ) -> Iterator[tuple[Iterable[Text], list[Text]]]:
        """For training and for validation. Downloaded shards stay until `out` is finished."""
        for label, files in ("training", self.train_files), ("validation", self.val_files):
            if files:
                say(f"{label} text: {summary(files)}")
        shards = out.resolve().with_name(f".{out.resolve().name}.shards")
        named = [named_corpus(name, gpt2, shards) for name in self.corpora]
        train, val = (
            [documents(path, self.field, self.encoding) for path in files]
            for files in (self.train_files, self.val_files)
        )
        if not self.val_given:
            val = [text for _, texts in named for text in texts] + val
        yield chain(*(texts for texts, _ in named), train), val
        shutil.rmtree(shards, ignore_errors=True)


def stamp(path: Path) -> tuple[str, int, int]:
    return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns


def size_of(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def summary(files: Sequence[Path]) -> str:
    kinds = ", ".join(f"{n} {x or 'other'}" for x, n in Counter(map(suffix_of, files)).items())
    return f"{kinds} ({size_of(files):,} bytes, such as {files[0]})"


def walk(folder: Path) -> Iterator[Path]:
    """Its files, but no hidden ones, no environments, and nothing that we wrote."""
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    folders = [path for path in entries if path.is_dir() and not path.is_symlink()]
    marked = {path for path in folders if any(os.path.exists(path / mark) for mark in MARKS)}
    has_runs = any(os.path.exists(path / "ckpt.pt") for path in marked)
    for path in entries:
        if path.is_file() and not (has_runs and path.name in ("latest.txt", "results.csv")):
            yield path
        elif path.is_dir() and path.is_symlink():  # it could lead in a circle
            say(f"not following the link {path}: name it too, if you want it read")
    for path in set(folders) - marked:
        if path.name not in NOT_WRITING and path.suffix != ".egg-info":
            yield from walk(path)


def has_text(path: Path, field: str, encoding: str) -> bool:
    """Whether a folder gives this file."""
    if suffix_of(path) in PROSE + (".py",):
        small = path.stat().st_size < 100
        return not small or bool(path.read_bytes().strip(b" \t\r\n\xef\xbb\xbf"))
    if suffix_of(path) not in JSON_LINES + TABLES:
        return False
    try:
        return any(documents(path, field, encoding))
    except UserError as error:
        if suffix_of(path) == ".json":  # most are not JSON lines at all
            return False
        if not isinstance(error, NoField):
            raise
        say(f"skipping a file: {error}")
        return False


def root_of(source: str) -> Path:
    """A path itself, or the folder in which a pattern begins."""
    if os.path.exists(source):
        return Path(source)
    return Path(re.split(r"[*?[]", source)[0] + "x").parent


def list_files(source: str, field: str, encoding: str) -> list[Path]:
    """A file, a folder's text, or what a pattern such as src/**/*.py names."""
    path = Path(source)
    if not source:  # as an unset variable gives. Path would take it for the current folder
        raise UserError("a path is empty: name a file, a folder or a corpus")
    if path.is_file():
        return [path]
    if not path.exists() and (matches := glob.glob(source, recursive=True)):
        files = set(walk(root_of(source))) & set(map(Path, matches))
        if files := {file for file in files if file.stat().st_size}:
            return sorted(files, key=Path.as_posix)
    if not path.is_dir():
        raise UserError(f"{source} is not a file, a folder or one of {', '.join(CORPORA)}")
    if has_tokens(path):
        raise UserError(f"{source} holds tokens, not text: give it to train.py as --data, alone")
    everything = sorted(walk(path), key=Path.as_posix)
    readable = [file for file in everything if has_text(file, field, encoding)]
    code = [file for file in readable if suffix_of(file) == ".py"]
    prose = [file for file in readable if suffix_of(file) != ".py"]
    if prose and size_of(code) > size_of(prose):
        largest = max(prose, key=lambda file: file.stat().st_size)
        as_code, as_prose = (path / "**" / f"*{suffix}" for suffix in (".py", largest.suffix))
        raise UserError(
            f"{source} has more code ({size_of(code):,} bytes) than prose ({size_of(prose):,}): "
            f'name the one to train on, as "{as_code}" or "{as_prose}"'
        )
    texts = prose or code
    others = sorted(set(everything) - set(texts))
    only_notes = all(re.match("(?i)readme|licen[cs]e", file.name) for file in texts)
    if not texts or (only_notes and size_of(others) > size_of(texts)):  # a dataset's, say
        has = f", only {summary(others)}" if others else ""
        raise UserError(f"{source} has no text to train on{has}: {WE_READ}")
    if others:
        say(f"not reading {summary(others)}")
    return texts


def find_sources(sources: Sequence[str], val: str | None, field: str, encoding: str) -> Sources:
    """No file is for both training and validation, and none is read twice."""
    names = [s for s in sources if s in CORPORA and not (s == "books" and os.path.exists(s))]
    if name := next(filter(os.path.exists, names), None):
        raise UserError(f"{name} is both a corpus and a path here: write ./{name}, or rename it")
    paths = [source for source in sources if source not in names]
    roots = list(map(root_of, paths))

    def named(path: Path, words: str) -> bool:  # val.txt, wiki.valid.raw, val_00.txt.gz, val/a.txt
        name = rf"(^|[._ -])({words})[\d_.-]*(of-\d+)?\.(?!py$)\w+(\.gz)?$|(^|/)({words})/"
        inside = [path.relative_to(x).as_posix() for x in roots if path.parent.is_relative_to(x)]
        return any(re.search(name, part, re.IGNORECASE) for part in [path.name, *inside])

    files = list({p.resolve(): p for s in paths for p in list_files(s, field, encoding)}.values())
    val_files = [path for path in files if len(files) > 1 and named(path, "val|valid|validation")]
    test_files = [path for path in files if len(files) > 1 and named(path, "test")]
    if test_files:
        say(f"not training on test files: {summary(test_files)}")
    val_files = list_files(val, field, encoding) if val else val_files
    taken = {path.resolve() for path in val_files + test_files}
    train_files = [path for path in files if path.resolve() not in taken]
    if paths and not train_files:
        raise UserError(f"{paths[0]} has only validation and test files: name one to train on")
    return Sources(names, train_files, val_files, bool(val), field, encoding)
