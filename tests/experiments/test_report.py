import math
import re

import pytest
from conftest import ROOT

from experiments import report, results
from taper import UserError


def rows_of(losses):
    blank = dict.fromkeys(results.COLUMNS, "") | dict(experiment="e", baseline="uniform")
    return [
        blank | dict(arm=arm, seed=str(seed), val_loss=str(loss))
        for arm in losses
        for seed, loss in enumerate(losses[arm])
    ]


def verdicts(losses):
    return [summary.verdict for summary in report.summarise(rows_of(losses))]


def test_verdicts_come_from_paired_differences_and_no_seed_is_dropped():
    losses = {
        "uniform": [4.0, 5.0, 6.0],
        "small but steady": [3.99, 4.989, 5.991],
        "large but erratic": [3.5, 5.1, 5.7],
        "unstable": [3.0, math.nan, 5.0],
    }
    assert verdicts(losses) == ["baseline", "better", "inconclusive", "DIVERGED with seed 1"]


def test_a_narrow_win_does_not_survive_more_arms():
    losses = {"uniform": [4, 4, 4], "narrow": [3.97, 3.96, 3.98 - 0.005]}
    assert verdicts(losses)[1] == "better"
    assert verdicts(losses | {str(i): [4, 5, 3] for i in range(3)})[1] == "inconclusive (Holm)"


def test_any_arm_can_be_the_baseline(tmp_path, capsys):
    csv = tmp_path / "results.csv"
    for row in rows_of({"uniform": [4, 5], "cosine": [3.9, 4.7], "zero": [3.5, 4.2]}):
        results.add_row(csv, row, [results.key(row)])
    report.main([str(csv), "--baseline", "zero"])
    table = capsys.readouterr().out
    assert re.search(r"cosine .* \+0.4500 ", table) and re.search(r"uniform .* \+0.6500 ", table)
    with pytest.raises(SystemExit, match="no arm zeros, only .*cosine"):
        report.main([str(csv), "--baseline", "zeros"])


def test_seeds_are_counted_in_pairs():
    table = report.table(report.summarise(rows_of({"uniform": [4, 4], "other": [3, 3.1, 3.2]})))
    assert re.search(r"other +\| 2 ", table)


@pytest.mark.parametrize("column", ["data_hash", "code", "widths", "settings"])
def test_rows_that_measured_other_things_are_not_compared(column):
    rows = [row | {column: str(i)} for i, row in enumerate(rows_of({"uniform": [4, 4]}))]
    with pytest.raises(UserError, match=column):
        report.summarise(rows)


@pytest.mark.parametrize("flags, shown", [("--vocab 4096", True), ("", False)])
def test_the_papers_figure_stands_only_beside_subwords(flags, shown):
    rows = [row | {"paper": "-0.12", "command": flags} for row in rows_of({"cosine": [4]})]
    assert ("-0.120" in report.table(report.summarise(rows))) == shown


def test_the_first_releases_results_open_whole(capsys):
    report.main([str(ROOT / "tests/format1/results.csv")])
    assert re.search(
        r"1.5 to 0.5 +\| 8 .* \+0.0055 .* -0.0027 to \+0.0138", capsys.readouterr().out
    )
