"""What each assignment hands in, and copying the code that it needs to run."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
SCRIPTS = ["taper.py", "model.py", "train.py", "eval.py", "prepare_data.py"]

# The files that the checks read. Every hand-in also has answers.md, which the instructor marks.
HAND_IN = {
    1: ["taper.py"],
    2: ["taper.py"],
    3: ["results.csv", "answers.json"],
    4: ["causality.py"],
    5: ["model.py"],
    6: ["model.py", "results.csv"],
    7: ["model.py"],
    8: ["results.csv", "answers.json"],
}


def copy_project(number: int, folder: Path) -> None:
    """The scripts, the packages, and the grader with this assignment's checks. No docs or tests."""
    patterns = [*SCRIPTS, "tapered_lm/*.py", "tapered_lm/*.txt", "experiments/*.py"]
    patterns += ["assignments/*.py", "assignments/checks/__init__.py"]
    patterns += [f"assignments/checks/check_{number}.py"]
    patterns += ["assignments/checks/evidence.py"] if "results.csv" in HAND_IN[number] else []
    for path in (path for pattern in patterns for path in ROOT.glob(pattern)):
        target = folder / path.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
