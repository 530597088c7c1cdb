import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    error_of,
    run,
    scores,
    weights,
)

import eval as evaluation
import model
import train
from tapered_lm import checkpoints

pytestmark = pytest.mark.usefixtures("corpus")


@pytest.mark.parametrize("mixer", ["attention", "gated", "titans", "hope"])  # gated has Muon
def test_a_run_from_the_first_release_is_scored_and_resumed(mixer):
    shutil.copytree(ROOT / "tests/format1", ".", dirs_exist_ok=True)
    expected, log = json.loads(Path("losses.json").read_bytes())[mixer], Path(mixer, "log.jsonl")
    first_half = log.read_bytes()
    evaluation.main(f"{mixer} --tasks val --device cpu --json out.json".split())
    halfway = json.loads(Path("out.json").read_bytes())["val"]["loss"]
    assert halfway == pytest.approx(expected["halfway"], abs=1e-4)
    assert train.run(resume=mixer)["val_loss"] == pytest.approx(expected["finished"], abs=2e-3)
    assert log.read_bytes().startswith(first_half)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_damaged_checkpoint_gets_one_line_and_runs_no_code():
    run("--out a")
    path = Path("a/ckpt.pt")
    good = path.read_bytes()
    at = good.index(weights("a")["embed.weight"].numpy().tobytes())
    for bad in b"", good[:-99], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]:
        path.write_bytes(bad)
        assert "damaged" in error_of("--resume a")
    torch.save({"format": 1, "model": Trap()}, path)
    assert "damaged" in error_of("--resume a") and not Path("sprung").exists()
    torch.save({"format": checkpoints.FORMAT + 1}, path)
    assert "newer release" in error_of("--resume a")


def test_a_checkpoint_from_another_model_py_is_not_called_damaged(monkeypatch):
    run("--steps 1 --mixer gated --out a")
    monkeypatch.setitem(model.MIXERS, "gated", model.MIXERS["attention"])
    assert re.search("needs the model.py .*gate.weight", error_of("--resume a"))
    monkeypatch.delitem(model.MIXERS, "gated")
    assert re.search("needs the model.py .*no mixer 'gated'", error_of("--resume a"))


def test_a_checkpoint_can_tell_that_the_code_computes_something_else(monkeypatch):
    run("--lr 0.02 --out a")
    monkeypatch.setattr(
        model.SwiGLU, "hidden", lambda m, u: m.up(u) * (g := m.gate(u)) * g.sigmoid()
    )
    assert scores("a --tasks val")  # the same function, rounded otherwise
    monkeypatch.setattr(model, "rotate", lambda x, _: x)
    for flags, main in ("a --tasks val", evaluation.main), ("--resume a", train.main):
        assert "computes something else" in error_of(flags, main)
