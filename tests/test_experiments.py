import math
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import model
import taper
import train
from experiments import bench, report, sweep

SMALL = "--layers 3 --d-model 16 --heads 2 --d-ff 128 --context 16 --batch-tokens 32 --device cpu"
FLAGS = f"{SMALL} --data corpus.txt --steps 4"


def rows():
    return report.read_rows(Path("runs/sweep/results.csv"))


def trained():
    return len(list(Path("runs/sweep").glob("*/result.json")))


def test_t_values_match_the_printed_tables():
    values = [report.t_critical(dof) for dof in (1, 2, 7, 30, 1000)]
    assert values == pytest.approx([12.706, 4.303, 2.365, 2.042, 1.962], abs=1e-3)


def test_the_interval_covers_the_truth_95_times_in_100(monkeypatch):
    t = report.t_critical(2)
    monkeypatch.setattr(report, "t_critical", {2: t}.get)
    intervals = map(report.interval, np.random.default_rng(0).normal(size=(4000, 3)))
    assert np.mean([abs(mean) < margin for mean, margin in intervals]) == pytest.approx(
        0.95, abs=0.01
    )


def test_verdicts_come_from_paired_differences_and_no_seed_is_dropped():
    losses = {
        "uniform": [4.0, 5.0, 6.0],
        "small but steady": [3.99, 4.989, 5.991],
        "large but erratic": [3.5, 5.1, 5.7],
        "unstable": [3.0, math.nan, 5.0],
    }
    table = [
        dict(arm=arm, seed=str(seed), val_loss=str(loss), baseline="uniform", tokens_per_s="1")
        for arm in losses
        for seed, loss in enumerate(losses[arm])
    ]
    verdicts = [summary.verdict for summary in report.summarise(table)]
    assert verdicts == ["baseline", "better", "inconclusive", "DIVERGED with seed 1"]


@pytest.mark.parametrize("name", sweep.EXPERIMENTS)
def test_every_arm_keeps_the_budget(name):
    for arm in sweep.EXPERIMENTS[name]:
        args = train.parse(arm.flags.split())
        assert sum(train.model_config(args).widths) == args.layers * args.d_ff


def test_runs_are_shared_only_when_settings_data_and_code_agree(corpus, monkeypatch):
    monkeypatch.setattr(report, "pyplot", lambda: None)
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    assert len(rows()) == trained() == 3
    again = train.run(train.parse(shlex.split(rows()[1]["command"])[2:]))
    assert f"{again['val_loss']:.5f}" == rows()[1]["val_loss"]
    sweep.main(f"groups --seeds 1 {FLAGS}".split())
    assert trained() == 4  # with 3 layers, only "wider middle" has new widths
    sweep.main(f"headline --seeds 1 {FLAGS} --lr 0.01 --label fast".split())
    assert trained() == 7
    with pytest.raises(SystemExit, match="other flags"):
        sweep.main(f"headline --seeds 1 {FLAGS} --lr 0.02 --label fast".split())
    Path(corpus).write_text("another text altogether. " * 99, encoding="utf-8")
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    monkeypatch.setattr(sweep, "code_hash", lambda: "edited")
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    assert trained() == 13


def test_an_edited_schedule_does_not_get_the_old_ones_rows(corpus, monkeypatch):
    monkeypatch.setattr(report, "pyplot", lambda: None)
    command = f"headline --seeds 1 {FLAGS} --layers 6".split()
    sweep.main(command)
    sweep.main([*command, "--label", "named"])
    monkeypatch.setitem(taper.SCHEDULES, "cosine", taper.SCHEDULES["sigmoid"])
    sweep.main(command)
    assert trained() == 5 and rows()[-2]["widths"] != rows()[1]["widths"]
    with pytest.raises(SystemExit, match="change --label"):
        sweep.main([*command, "--label", "named"])


@pytest.mark.parametrize("flag", ["--seed=1", "--mix titans", "--start 1.25"])
def test_a_flag_that_the_experiment_would_override_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        sweep.main(["mixers", *flag.split()])
    assert "the experiment sets" in capsys.readouterr().err


def test_an_interrupted_sweep_goes_on(corpus, monkeypatch):
    get_batch = train.get_batch

    def interrupting(args, step):
        if args.taper == "cosine" and step == 2:
            signal.raise_signal(signal.SIGINT)
        return get_batch(args, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(train, "get_batch", interrupting)
        sweep.main(f"headline --seeds 2 {FLAGS}".split())
    sweep.main(f"headline --seeds 2 {FLAGS}".split())
    sweep.main(f"headline --seeds 2 {FLAGS} --out unbroken".split())
    unbroken = report.read_rows(Path("unbroken/results.csv"))
    assert [row["val_loss"] for row in rows()] == [row["val_loss"] for row in unbroken]


def test_a_diverged_run_is_reported(corpus, capsys):
    sweep.main(f"headline --seeds 1 {FLAGS} --lr 1e20".split())
    assert len(rows()) == 3 and capsys.readouterr().out.count("DIVERGED with seed 0") == 3


def test_the_benchmark_counts_what_torch_counts_less_the_masked_half():
    gpt = model.GPT(model.Config(257, 32, 2, [48, 16], context=64))
    with FlopCounterMode(display=False) as counter:
        gpt(torch.zeros(1, 64, dtype=torch.long)).sum().backward()
    assert counter.get_total_flops() / 64 == bench.flops_per_token(gpt) + 2 * 6 * 64 * 32


def test_the_benchmark_reports_every_backbone_and_arm(capsys, monkeypatch):
    monkeypatch.setattr(bench, "matmul_peak", lambda *_: 1e12)
    bench.main(f"{SMALL} --seconds 0 --multiples 16 64".split())
    assert capsys.readouterr().out.count("\ncosine/") == 2 * len(model.MIXERS)
