"""eval.py's scores: their standard errors and paired differences, as a table and as JSON."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tapered_lm.console import padded, say
from tapered_lm.files import locked, write_json


class Score(dict[str, Any]):
    """One task's figures for one model, as they go into the JSON."""

    def __init__(self, on: object = None, **figures: Any) -> None:
        super().__init__(figures)
        self.on = on  # what was measured. Two scores are subtracted only if it is the same
        # For each metric, groups of terms, one term a question: to first order, the metric moves
        # as the sum of the groups' means. Only an average over tasks has several groups.
        self.terms: dict[str, list[np.ndarray]] = {}

    def add(self, metric: str, values: Any, per: Any = 1, exp: bool = False) -> None:
        """sum(values) / sum(per), which is by default the mean; with `exp`, e to that power."""
        values, per = np.broadcast_arrays(np.asarray(values, float), np.asarray(per, float))
        value = float(values.sum() / per.sum())
        terms = (values - value * per) / per.mean()
        if exp:
            value = math.exp(min(value, 300))  # an untrained model's can overflow
            terms *= value
        self.record(metric, value, [terms])

    def record(self, metric: str, value: float, terms: list[np.ndarray]) -> None:
        self.terms[metric] = terms
        self.update({metric: value, f"{metric}_stderr": standard_error(terms)})

    def include(self, other: "Score") -> None:
        self.update(other)
        self.terms.update(other.terms)

    def compare(self, first: "Score") -> None:
        """Both models had the same questions, so the questions' own variation cancels."""
        for metric in [m for m in self.terms if m in first.terms and self.on == first.on]:
            pairs = zip(self.terms[metric], first.terms[metric], strict=True)
            self[f"{metric}_diff"] = self[metric] - first[metric]
            self[f"{metric}_diff_stderr"] = standard_error([a - b for a, b in pairs])


def standard_error(groups: Sequence[np.ndarray]) -> float | None:
    if min(map(len, groups)) < 2:
        return None
    return math.sqrt(sum(terms.var(ddof=1) / len(terms) for terms in groups))


def cell(score: Score, metric: str, key: str) -> str:
    """The metric itself, or its difference from the first run's."""
    if key not in score:
        return "-"
    scale = 100 if metric.startswith("acc") else 1
    digits = 4 if metric in ("loss", "bits_per_byte") else 2
    form = f".{digits}{'f' if abs(score[key]) < 1e9 else 'e'}"
    text = format(scale * score[key], form if key == metric else f"+{form}")
    if (error := score[f"{key}_stderr"]) is not None:
        text += f" +-{scale * error:{form}}"
    if key == metric and "@" in key and int(key.split("@")[1]) in score["beyond_context"]:
        text += " (beyond context)"
    if key == metric and score.get("cut"):
        text += f" ({score['cut']:.1%} cut)"
    return text


def notes(scores: Sequence[Score], metric: str) -> str:
    found = []
    for score in scores:
        levels = ["chance", "majority"] if metric.startswith("acc") else []
        found += [f"{level} {100 * score[level]:.1f}" for level in levels if level in score]
        found += ["partial"] if score.get("partial") else []
        found += [f"lacks {', '.join(score['missing'])}"] if score.get("missing") else []
        if "blind" in score and not score.terms:
            found.append(
                f"not scored: {score['cut']:.0%} of prompts are cut, and in {score['blind']:.0%} "
                "an answer cannot see its question"
            )
    return "; ".join(dict.fromkeys(found))


class Scoreboard:
    def __init__(self, names: Sequence[str], path: Path | None) -> None:
        self.runs: dict[str, dict[str, Score]] = {name: {} for name in names}
        self.path, self.nested = path, len(names) > 1

    def store(self, name: str, task: str, score: Score) -> None:
        """The JSON is written each time, so no finished score is ever lost."""
        first = next(iter(self.runs.values()))
        self.runs[name][task] = score
        if self.runs[name] is not first and task in first:
            score.compare(first[task])
        if self.path:
            write_json(self.path, self.runs if self.nested else first)

    def table(self, tasks: Mapping[str, Any]) -> str:
        """A line per score and a column per run, each later one with its paired difference."""
        first, *others = self.runs
        lines = [["task", "metric", first, *(x for run in others for x in (run, "diff")), "n", ""]]
        for task in dict.fromkeys(task for results in self.runs.values() for task in results):
            base, *rest = scores = [results.get(task, Score()) for results in self.runs.values()]
            measured = dict.fromkeys(metric for score in scores for metric in score.terms)
            sizes = " / ".join(dict.fromkeys(str(score["n"]) for score in scores if score))
            for metric in tasks[task].metrics if task in tasks else measured:
                cells = [task, metric, cell(base, metric, metric)]
                for score in rest:
                    apart = metric in score and metric in base and score.on != base.on
                    difference = "other data" if apart else cell(score, metric, f"{metric}_diff")
                    cells += [cell(score, metric, metric), difference]
                lines.append([*cells, sizes, notes(scores, metric)])
        caveat = "\n+- is a standard error over questions, paired under diff. It leaves out seeds."
        return "\n".join("  ".join(x).rstrip() for x in padded(lines)) + caveat * bool(others)


@contextlib.contextmanager
def scoreboard(
    names: Sequence[str], path: Path | None, tasks: Mapping[str, Any]
) -> Iterator[Scoreboard]:
    board = Scoreboard(names, path)
    with locked(path) if path else contextlib.nullcontext():
        try:
            yield board
        finally:
            if any(board.runs.values()):
                say(board.table(tasks))
