import math

import numpy as np
import pytest

from experiments import report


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
