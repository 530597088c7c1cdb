"""Marking. Only the files asked for are taken from a hand-in, to run in their own process."""

import contextlib
import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from assignments.catalogue import HAND_IN, ROOT, copy_project
from assignments.checks import Check
from taper import UserError
from tapered_lm.console import say
from tapered_lm.files import locked
from tapered_lm.records import read_table, write_table


class Mark(NamedTuple):
    check: Check
    fault: str  # empty if it passed


def checks_of(number: int) -> list[Check]:
    if not (ROOT / "assignments" / "checks" / f"check_{number}.py").exists():
        raise UserError(f"this copy has no checks for assignment {number}")
    module = importlib.import_module(f"assignments.checks.check_{number}")
    return [value for value in vars(module).values() if isinstance(value, Check)]


def find(folder: Path, name: str) -> Path:
    """At the top of a hand-in, or one folder down, as an unpacked zip has it."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    below = [x / name for x in folder.iterdir() if x.is_dir() and not x.name.startswith((".", "_"))]
    for places in [folder / name], below:
        # A link could point at the instructor's own, solved file.
        found = [path for path in places if path.is_file() and not path.is_symlink()]
        if len(found) > 1:
            raise UserError(f"there are several files called {name}")
        if found:
            return found[0]
    raise UserError(f"{name} is missing")


def run_checks(number: int, project: Path, seconds: int) -> str:
    """Returns why any check that left no verdict did not."""
    environment = os.environ | {"PYTHONPATH": str(project), "OMP_NUM_THREADS": "1"}
    code = f"from assignments.checks import run; run({number})"
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=project,
        env=environment,
        stdin=quiet,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
    ) as process:
        try:
            return f"not reached: the process ended early, with status {process.wait(seconds)}"
        except subprocess.TimeoutExpired:
            return f"not reached within {seconds} s: does something loop for ever?"
        finally:
            if sys.platform != "win32":  # with whatever it started
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()


def marks_of(number: int, folder: Path, seconds: int) -> list[Mark]:
    checks = checks_of(number)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        project = Path(scratch)
        copy_project(number, project)
        try:
            for name in HAND_IN[number]:
                shutil.copyfile(find(folder, name), project / name)
        except (UserError, OSError) as error:
            return [Mark(check, str(error)) for check in checks]
        unfinished, faults = run_checks(number, project, seconds), {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            faults = dict(json.loads((project / "verdicts.json").read_bytes()))
    return [Mark(check, printable(str(faults.get(check.name, unfinished)))) for check in checks]


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def as_text(cell: str) -> str:
    """A spreadsheet would take =x for a formula and 007 for a number. As paths, they stay text."""
    return f"./{cell}" if re.match(r"[=+@\s-]|0\d+$|\d+[eE]\d+$", cell) else cell


def earlier_rows(table: Path, header: list[str]) -> list[list[str]]:
    """Nothing in a gradebook is lost: we add to one of our own, and refuse any other file."""
    found = read_table(table, []) if table.exists() and table.stat().st_size else None
    if found and (found.header != header or found.above):
        raise UserError(f"{table} holds something else: choose another --csv")
    return [cells for _, cells in found.rows] if found else []


def grade(number: int, folders: Sequence[Path], table: Path | None, seconds: int) -> None:
    checks = checks_of(number)
    out_of = sum(check.points for check in checks)
    header = ["folder", "score", "out_of", *(check.name for check in checks), "notes"]
    with locked(table) if table else contextlib.nullcontext():
        rows = earlier_rows(table, header) if table else []
        say("This runs the code in each hand-in, with your rights.")
        for folder in folders:
            marks = marks_of(number, folder, seconds)
            points = [0 if fault else check.points for check, fault in marks]
            say(f"\n{folder}: {sum(points)} of {out_of}")
            for (check, fault), earned in zip(marks, points, strict=True):
                say(f"  {earned}/{check.points}  {check.name}{fault and ': '}{fault}")
            notes = "; ".join(f"{check.name}: {fault}" for check, fault in marks if fault)
            row = [as_text(str(folder)), *map(str, [sum(points), out_of, *points]), notes]
            rows = [*(other for other in rows if other[0] != row[0]), row]
            if table:
                write_table(table, [header, *rows], errors="replace")
