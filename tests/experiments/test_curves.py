import json
import os
from pathlib import Path

import pytest
from conftest import run

from experiments import curves
from tapered_lm import figures

pytestmark = pytest.mark.figures


def test_runs_are_subtracted_only_where_they_were_measured_alike(corpus, capsys):
    pytest.importorskip("matplotlib")
    for name, flags in {"a": "", "_b$": "--start 0.5", "c": "--context 32"}.items():
        run(f"--steps 32 {flags} --out {name}")
    os.remove("_b$/result.json")  # as if unfinished
    a, b, c = (figures.read_curves(Path(name)) for name in ("a", "_b$", "c"))
    last = [json.loads(Path(x, "log.jsonl").read_bytes().splitlines()[-1]) for x in ("_b$", "a")]
    kind, points = curves.difference(b, a)
    assert kind == "validation" and points[32 * 64] == last[0]["val_loss"] - last[1]["val_loss"]
    curves.main("a _b$ c --figure new/all.png".split())
    assert "no difference is drawn for c" in capsys.readouterr().out
    for path in "a/curves.png", "new/all.png":
        assert Path(path).read_bytes().startswith(b"\x89PNG")


def test_drawing_leaves_the_callers_backend_alone(corpus):
    matplotlib = pytest.importorskip("matplotlib")
    matplotlib.use("svg")
    run("--steps 1")
    assert matplotlib.get_backend() == "svg"
