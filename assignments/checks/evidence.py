"""Reading a hand-in's results.csv and answers.json."""

import json
import math
from pathlib import Path
from typing import Any

from assignments.checks import Wrong, expect


def rows() -> list[dict[str, str]]:
    from experiments.results import read_rows

    return read_rows(Path("results.csv"))


def losses(experiment: str, arms: list[str], seeds: int) -> list[list[float]]:
    """For each arm, by seed."""
    mine = [row for row in rows() if row["experiment"] == experiment]
    expect(mine, f"results.csv has no rows with --label {experiment}")
    loss = {(row["arm"], int(row["seed"])): float(row["val_loss"]) for row in mine}
    used = sorted({seed for _, seed in loss})
    expect(len(used) >= seeds, f"{experiment} has {len(used)} seeds, and needs {seeds}")
    expect(used[-1] - used[0] + 1 == len(used), "a seed is left out: hand in every run")
    for arm in arms:
        expect(all((arm, seed) in loss for seed in used), f"some seed has no run of {arm!r}")
    expect(all(0 < x < 12 for x in loss.values()), "a run diverged, or a loss is not a loss")
    return [[loss[arm, seed] for seed in used] for arm in arms]


def answer(name: str) -> Any:
    try:
        answers = json.loads(Path("answers.json").read_bytes())
    except ValueError as error:
        raise Wrong(f"answers.json is not JSON: {error}") from None
    expect(answers.get(name) is not None, f"answers.json has no {name} yet")
    return answers[name]


def expect_number(name: str, right: float, hint: str, slack: float = 1e-4) -> None:
    close = math.isclose(float(answer(name)), right, rel_tol=0.02, abs_tol=slack)
    expect(close, f"{name} does not follow from your results.csv: {hint}")


def expect_verdict(name: str, differences: list[float]) -> None:
    from experiments.intervals import interval

    mean, margin = interval(differences)
    right = "inconclusive" if abs(mean) <= margin else "better" if mean < 0 else "worse"
    expect(str(answer(name)).strip().lower() == right, f"{name} is not what your interval supports")
