"""eval.py's scores, as a table and as JSON."""

import re
from collections.abc import Mapping
from typing import Any

from tapered_lm.console import padded

Row = dict[str, Any]
SHOWN = "loss", "perplexity", "bits_per_byte", "acc"


def cell(row: Row, metric: str, minus: Row | None = None) -> str:
    """A score with its standard error, or its difference from another run's."""
    scale = 100 if metric.startswith("acc") else 1
    digits = 4 if metric in ("loss", "bits_per_byte") else 2
    if metric not in row or (minus is not None and metric not in minus):
        return "-"
    if minus:
        if row.get("val_hash") != minus.get("val_hash"):
            return "other data"
        return f"{scale * (row[metric] - minus[metric]):+.{digits}f}"
    text = f"{scale * row[metric]:.{digits}f}"
    if (error := row.get(f"{metric}_stderr")) is not None:
        text += f" +-{scale * error:.2f}"
    if "@" in metric and int(metric.split("@")[1]) in row["beyond_context"]:
        text += " (beyond context)"
    return text


def notes(row: Row, metric: str) -> str:
    levels = ["chance", "majority"] if metric.startswith("acc") else []
    found = [f"{level} {100 * row[level]:.1f}" for level in levels if level in row]
    if row.get("partial"):
        found.append("partial")
    if row.get("missing"):
        found.append(f"lacks {', '.join(row['missing'])}")
    return "; ".join(found)


def table(runs: dict[str, dict[str, Row]], tasks: Mapping[str, Any]) -> str:
    """A line per score and a column per run, each later run with its difference from the first."""
    first, *others = runs
    lines = [["task", "metric", first, *(x for run in others for x in (run, "diff")), "n", ""]]
    for task in dict.fromkeys(task for results in runs.values() for task in results):
        rows = [results.get(task, {}) for results in runs.values()]
        base, *rest = rows
        known = next(filter(None, rows))
        scores = [key for key in known if key in SHOWN or re.search(r"@\d+$", key)]
        for metric in tasks[task].metrics if task in tasks else scores:
            cells = [task, metric, cell(base, metric)]
            for row in rest:
                cells += [cell(row, metric), cell(row, metric, minus=base)]
            lines.append([*cells, str(known["n"]), notes(known, metric)])
    return "\n".join("  ".join(line).rstrip() for line in padded(lines))
