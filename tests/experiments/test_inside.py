import copy
import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import error_of, random_gpt

from experiments import inside, sweep
from experiments.arms import UNIFORM, Arm, Experiment
from prepare_data import prepare
from tapered_lm.tokens import TokenFolder
from tapered_lm.validation import validate


def test_likeness_is_the_mean_over_pairs():
    gpt, rows = random_gpt("attention"), torch.arange(15).view(3, 5)
    h = gpt.blocks[1](gpt.blocks[0](gpt.embed(rows))).detach()
    pairs = [pair for row in h for pair in itertools.combinations(row, 2)]
    expected = np.mean([a @ b / a.norm() / b.norm() for a, b in pairs])
    assert inside.likeness(gpt, rows)[1] == pytest.approx(expected, abs=1e-6)


def test_removing_an_mlp_is_zeroing_its_projection(corpus):
    prepare([corpus], out=Path("tok"))
    gpt, data = random_gpt("attention"), TokenFolder(Path("tok"))
    for layer, cost in enumerate(inside.removal_costs(gpt, data, 64)):
        without = copy.deepcopy(gpt)
        without.blocks[layer].mlp.down.weight.data.zero_()
        after, before = (validate(net, data, 64, "fp32").loss for net in (without, gpt))
        assert cost == pytest.approx(after - before) and cost


@pytest.mark.figures
def test_a_sweeps_models_start_with_their_controls(corpus, capsys, monkeypatch):
    arms = [UNIFORM, Arm("large", UNIFORM.flags, control="large-embeddings")]
    monkeypatch.setitem(sweep.EXPERIMENTS, "two", Experiment(arms, "--init plain", seeds=1))
    sizes = "--layers 3 --d-model 16 --context 16 --batch-tokens 32 --val-tokens 64"
    sweep.main(f"two --label two --data corpus.txt {sizes} --steps 1 --jobs 1".split())
    capsys.readouterr()
    flags = "runs/sweep/results.csv two --tokens 64"
    inside.main(f"{flags} --figure a.png".split())
    usual, large = map(float, re.findall(r"(?m)^\| \w+ +\| (-?\d\S+)", capsys.readouterr().out))
    assert large < usual  # more of each token's own vector is left
    shutil.rmtree(next(Path("runs/sweep").glob("h*/ckpt.pt")).parent)
    assert "no finished run" in error_of(flags, inside.main)
