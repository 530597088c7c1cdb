"""Is this gain real? The numbers are checked against the student's own runs."""

import math
import statistics

from assignments.checks import check
from assignments.checks.evidence import expect_number, expect_verdict, losses


def runs() -> tuple[list[float], list[float], list[float]]:
    uniform, cosine = losses("real", ["uniform", "cosine 1.5 to 0.5"], seeds=4)
    return uniform, cosine, [c - u for u, c in zip(uniform, cosine, strict=True)]


@check(2)
def has_four_seeds() -> None:
    runs()


@check(3)
def paired_interval() -> None:
    from experiments.intervals import interval

    mean, margin = interval(runs()[2])
    expect_number("difference", mean, "is it the cosine's loss minus uniform's?")
    expect_number("paired_margin", margin, "look at your deviation, and at t's degrees of freedom")


@check(2)
def unpaired_interval() -> None:
    from experiments.intervals import t_critical

    uniform, cosine, _ = runs()
    n, variance = len(uniform), statistics.variance(uniform) + statistics.variance(cosine)
    margin = t_critical(2 * n - 2) * math.sqrt(variance / n)
    expect_number("unpaired_margin", margin, "both arms vary, and there are twice as many runs")


@check(1)
def seeds_needed() -> None:
    needed = (2.8 * statistics.stdev(runs()[2]) / 0.005) ** 2
    expect_number("seeds_needed", needed, "use the deviation of the differences", 1 + needed / 20)


@check(2)
def verdict() -> None:
    expect_verdict("verdict", runs()[2])
