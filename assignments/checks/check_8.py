"""When does the taper help? The numbers are checked against the student's own runs."""

import statistics

from assignments.checks import check
from assignments.checks.evidence import expect_number, expect_verdict, losses


def differences() -> tuple[list[float], list[float]]:
    """The cosine's loss minus its twin's, and minus the zero-initialised uniform model's."""
    twin, cosine, zero = losses("finding", ["gpt2 uniform", "gpt2 cosine", "zero uniform"], seeds=6)
    a, b = ([c - x for c, x in zip(cosine, other, strict=True)] for other in (twin, zero))
    return a, b


@check(2)
def has_six_seeds() -> None:
    differences()


@check(4)
def against_its_twin() -> None:
    pairs = differences()[0]
    expect_number("minus_twin", statistics.fmean(pairs), "the cosine's loss minus its twin's")
    expect_verdict("verdict_twin", pairs)


@check(4)
def against_zero_uniform() -> None:
    pairs = differences()[1]
    expect_number("minus_zero", statistics.fmean(pairs), "the cosine's loss minus zero uniform's")
    expect_verdict("verdict_zero", pairs)
