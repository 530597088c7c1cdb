import shlex
from pathlib import Path

import pytest
import torch
from conftest import SMALL, assert_same_run, before_step, ctrl_c, error_of, run, weights

import model
import taper
from experiments import controls, results, sweep

UNIFORM, COSINE = [1024] * 4, taper.widths("cosine", 4, 1024)


def loudness(widths, control=""):
    """The size of each MLP's output at the start, on one input."""
    config = model.Config(257, 256, 1, widths, init="gpt2")
    gpt = controls.redraw(model.GPT(config), control)
    x = torch.randn(200, 256, generator=torch.Generator().manual_seed(0))
    return [block.mlp(x).std().item() for block in gpt.blocks]


def test_strength_and_width_come_apart():
    assert loudness(COSINE) != pytest.approx(loudness(UNIFORM), rel=0.2)
    assert loudness(COSINE, "level-strength") == pytest.approx(loudness(UNIFORM), rel=0.03)
    assert loudness(UNIFORM, "tapered-strength") == pytest.approx(loudness(COSINE), rel=0.03)


@pytest.mark.parametrize("more", ["", "--mixer hope", "--optimizer muon"])
def test_a_level_rate_scales_the_down_projections_steps_and_nothing_else(corpus, more):
    flags = f"--steps 1 --lr 0.01 --init gpt2 --dtype fp32 {more}"
    result = run(f"{flags} --out usual")
    controls.main(f"level-rate {SMALL} {flags} --out level".split())
    first = model.GPT(model.Config(**torch.load("usual/ckpt.pt")["config"])).state_dict()
    usual, level = weights("usual"), weights("level")
    for name, start in first.items():
        scale = 64 / result["widths"][int(name.split(".")[1])] if ".down." in name else 1
        decayed = start * (1 - 0.01 * 0.1)
        torch.testing.assert_close(level[name] - decayed, scale * (usual[name] - decayed))


@pytest.mark.parametrize("control", controls.CONTROLS)
def test_a_control_changes_a_run_once_however_often_it_is_resumed(corpus, monkeypatch, control):
    flags = f"{control} {SMALL} --init gpt2 --steps 6"
    if control == "tapered-strength":
        flags += " --taper uniform"
    controls.main(f"{flags} --out whole".split())
    before_step(monkeypatch, 2, ctrl_c)
    error_of(f"{flags} --out broken", controls.main)
    controls.main([control, "--resume", "broken"])
    assert_same_run("whole", "broken")
    run(f"{flags.removeprefix(control)} --out without")
    assert not torch.equal(weights("whole")["embed.weight"], weights("without")["embed.weight"])


def test_a_sweep_keeps_controls_apart_and_its_rows_repeat_them(corpus):
    sizes = "--d-model 8 --d-ff 32 --context 8 --batch-tokens 16 --val-tokens 64 --vocab 257"
    sweep.main(f"why --seeds 1 --steps 2 --data corpus.txt {sizes} --device cpu --jobs 1".split())
    rows = results.read_rows(Path("runs/sweep/results.csv"))
    assert len({row["run"] for row in rows}) == len({row["val_loss"] for row in rows}) == 9
    _, _, script, *flags = shlex.split(rows[2]["command"])
    assert script == "experiments.controls"
    controls.main([*flags, "--out", "again"])
    assert_same_run("again", rows[2]["run"])
