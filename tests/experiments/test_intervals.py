import numpy as np
import pytest

from experiments import intervals


def test_t_values_match_the_printed_tables():
    values = [intervals.t_critical(dof) for dof in (1, 2, 7, 30, 1000)]
    assert values == pytest.approx([12.706, 4.303, 2.365, 2.042, 1.962], abs=1e-3)
    assert intervals.p_value([0, 1, 2]) == pytest.approx(1 - 3**0.5 / 5**0.5, abs=1e-6)  # t = 3^.5


def test_the_interval_covers_the_truth_95_times_in_100():
    found = map(intervals.interval, np.random.default_rng(0).normal(size=(4000, 3)))
    assert np.mean([abs(mean) < margin for mean, margin in found]) == pytest.approx(0.95, abs=0.01)


def test_holm_by_hand():
    assert intervals.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_that_many_seeds_settle_it_four_times_in_five():
    n = intervals.seeds_to_settle([-0.2, 0.8, 1.8], arms=2)  # a mean of 0.8, a deviation of 1
    sweeps = np.random.default_rng(0).normal(0.8, 1, size=(2000, n))
    assert 0.78 < np.mean([intervals.p_value(x) < 0.025 for x in sweeps]) < 0.86


def test_tied_values_share_a_rank():
    expected = np.corrcoef([1, 2.5, 2.5, 4, 5], [2, 1, 5, 3.5, 3.5])[0, 1]
    found = intervals.rank_correlation([-9, 0, 0, 1, 70], [2, 1, 99, 3, 3])
    assert found == pytest.approx(expected)
