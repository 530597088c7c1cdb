"""A check is a function that asserts. It imports the hand-in inside, so a fault there fails it."""

import importlib
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    points: int
    function: Callable[[], None]


class Wrong(Exception):
    pass


def check(points: int) -> Callable[[Callable[[], None]], Check]:
    return lambda function: Check(function.__name__, points, function)


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)


def fault_of(item: Check) -> str:
    try:
        item.function()
    except Wrong as error:
        return str(error)
    except BaseException as error:  # sys.exit() too
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if Path(frame.filename).resolve().parent == Path.cwd()]
        place = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
        return f"{type(error).__name__}: {error!s:.300}{place}"
    return ""


def run(number: int) -> None:
    """In the hand-in's process. Each verdict is stored as it is reached."""
    if sys.platform == "linux":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (2**33 if hard < 0 else min(hard, 2**33), hard))
    verdicts, path = {}, Path("verdicts.json").resolve()
    for item in list(vars(importlib.import_module(f"assignments.checks.check_{number}")).values()):
        if isinstance(item, Check):
            verdicts[item.name] = fault_of(item)
            path.write_text(json.dumps(verdicts), encoding="ascii")
