"""The project as a whole: its layout, and its wheel."""

import json
import math
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    SMALL,
    slow,
)

from tapered_lm.text import read_text

LEVELS = {"taper": 0, "model": 1, "tapered_lm": 2, "prepare_data": 3, "train": 4, "eval": 4}
LEVELS |= {"experiments": 5, "assignments": 5}


@pytest.mark.parametrize("name", LEVELS)
def test_imports_run_one_way(name):
    for path in [*ROOT.glob(f"{name}.py"), *(ROOT / name).glob("*.py")]:
        lines = path.read_text(encoding="utf-8")
        imported = set(re.findall(r"^\s*(?:from|import) (\w+)", lines, re.MULTILINE)) - {name}
        assert all(LEVELS.get(other, -1) < LEVELS[name] for other in imported), path


def test_widths_and_tokens_need_no_torch():
    code = "import sys, taper, prepare_data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_wheel_trains_outside_the_checkout(corpus):
    left_out = shutil.ignore_patterns(".*", "*venv", "data", "runs", "build", "tests", "*.egg-info")
    shutil.copytree(ROOT, "source", ignore=left_out)
    build = "from setuptools import build_meta; build_meta.build_wheel('../dist')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    (wheel,) = Path("dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall("site")
    # Only the wheel may provide our modules: an editable install must not fill its gaps.
    code = """if True:
        import importlib.metadata, os, sys
        sys.meta_path = [f for f in sys.meta_path if "editable" not in repr(f).lower()]
        (ours,) = importlib.metadata.distributions(path=["site"])
        sys.path.insert(0, "site")
        commands = {entry.name: entry.load() for entry in ours.entry_points}
        assert os.path.samefile(sys.modules["train"].__file__, "site/train.py")
        assert {"tlm-sweep", "tlm-report", "tlm-novelty", "tlm-bench"} < commands.keys()
        sys.exit(commands["tlm-train"]())
    """
    subprocess.run([sys.executable, "-c", code, *SMALL.split(), "--out", "a"], check=True)
    assert json.loads(Path("a/result.json").read_bytes())["val_loss"] < math.log(257)


@slow
def test_the_notebook_runs(monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ["nbclient", "nbformat"])
    source = (ROOT / "docs/tour.ipynb").read_text(encoding="utf-8")
    notebook = nbformat.reads(source.replace("STEPS = 600", "STEPS = 20"), as_version=4)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3


def test_the_docs_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("assignments/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_text(page)):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", read_text(path).lower())
                assert anchor in [re.sub(r"[^\w-]", "", t.replace(" ", "-")) for t in titles], page


def test_the_guided_reading_quotes_the_source():
    source = "".join(map(read_text, [*ROOT.glob("*.py"), *ROOT.glob("experiments/*.py")]))
    quotes = re.findall(r"(?s)```python\n(.*?)```", read_text(ROOT / "docs/paper.md"))
    assert quotes and [line for line in "".join(quotes).splitlines() if line not in source] == []
