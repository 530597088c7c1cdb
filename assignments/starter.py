"""A student's copy. It is cut from the real source, so it cannot drift from it."""

import ast
import shutil
from pathlib import Path

from assignments.catalogue import HAND_IN, ROOT, copy_project
from taper import UserError
from tapered_lm.console import say
from tapered_lm.files import new_folder

FIX_UP = '''\
    """The multiples in [low, high] that sum to the budget and lie closest to `ideal` (2.3)."""
    raise NotImplementedError("assignment 1: write taper.fix_up")
'''
CHUNK = """\
    # Return y, (B, H, C, D), and the memory: after the chunk if `write`, or else as it came.
    # per_token.py has the same function, one token at a time.
    raise NotImplementedError("assignment 7: finish model.titans_step")
"""


def cut(path: Path, function: str, stub: str, start: str = '"""') -> None:
    """Replace a function with `stub`, from its first line that begins with `start`."""
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    (node,) = [x for x in ast.parse("".join(lines)).body if getattr(x, "name", "") == function]
    last = node.end_lineno or 0
    first = next(i for i in range(node.lineno - 1, last) if lines[i].lstrip().startswith(start))
    lines[first : last + (0 if stub else 2)] = [stub]
    path.write_text("".join(lines), encoding="utf-8")


def mark(path: Path, line: str, note: str) -> None:
    """Put a note above the line that begins so."""
    before, after = path.read_text(encoding="utf-8").split(f"\n{line}")
    path.write_text(f"{before}\n{note}\n{line}{after}", encoding="utf-8")


def start(number: int, folder: Path) -> None:
    handout = ROOT / "assignments" / "handouts" / f"{number}.md"
    if not handout.exists():
        raise UserError("this is a student's copy: start from the project itself")
    with new_folder(folder) as copy:
        copy_project(number, copy)
        setup = handout.with_name("setup.md").read_text(encoding="utf-8")
        files = ", ".join(f"`{name}`" for name in [*HAND_IN[number], "answers.md"])
        text = handout.read_text(encoding="utf-8") + "\n" + setup.format(number=number, files=files)
        (copy / "HANDOUT.md").write_text(text, encoding="utf-8")
        (copy / "answers.md").write_text(f"# Assignment {number}\n", encoding="utf-8")
        for path in (ROOT / "assignments" / "given").glob(f"{number}_*"):
            shutil.copyfile(path, copy / path.name.partition("_")[2])
        if number == 1:
            cut(copy / "taper.py", "fix_up", FIX_UP)
        if number == 2:
            mark(copy / "taper.py", '    "linear":', '    # TODO, assignment 2: add "quadratic"')
        if number == 5:
            mark(
                copy / "model.py", "# name: (token", "# TODO, assignment 5: write and list MemGate"
            )
        if number == 7:
            cut(copy / "model.py", "titans_step", CHUNK, start="# Unrolled")
            cut(copy / "model.py", "decays", "", start="def")
    say(f"assignment {number} is in {folder}: begin with its HANDOUT.md")
