"""The paper's constraints (section 2.3), as tests. Run them with: python -m pytest test_taper.py"""

import itertools
import random

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import model
import taper


def test_cases_worked_by_hand():
    # 192 falls to 64 in four equal steps.
    assert taper.widths("linear", 5, 128, 1.5, 0.5) == [192, 160, 128, 96, 64]
    # s(1/4) = 0.854, and 64 + 128 * 0.854 = 173.3, which rounds to 176.
    assert taper.widths("cosine", 5, 128, 1.5, 0.5) == [192, 176, 128, 80, 64]
    # The sigmoid starts at 3058, not 3072, so pinning shows. s(1/4) = 0.924 gives 2916.6.
    assert taper.widths("sigmoid", 5, 2048, 1.5, 0.5) == [3072, 2912, 2048, 1184, 1024]
    # Ends that average 1.125 leave 224 for the middle, where the curve wants 160 + 128.
    assert taper.widths("linear", 4, 128, 1.5, 0.75) == [192, 128, 96, 96]
    assert taper.widths("uniform", 3, 128) == [128, 128, 128]
    assert taper.group_widths([0.5, 2, 0.5], 6, 128) == [64, 64, 256, 256, 64, 64]


def test_one_end_implies_the_other():
    both = taper.widths("cosine", 12, 2048, 1.25, 0.75)
    assert taper.widths("cosine", 12, 2048, start=1.25) == both
    assert taper.widths("cosine", 12, 2048, end=0.75) == both


@pytest.mark.parametrize("schedule", taper.SCHEDULES)
def test_the_constraints_hold_at_any_depth_and_width(schedule):
    rng = random.Random(0)
    for _ in range(500):
        n_layer, multiple = rng.randint(2, 64), rng.choice([16, 64, 128])
        d_ff, start = multiple * rng.randint(6, 100), rng.uniform(0.2, 1.8)
        widths = taper.widths(schedule, n_layer, d_ff, start, 2 - start, multiple)
        assert len(widths) == n_layer and sum(widths) == n_layer * d_ff
        assert all(width > 0 and width % multiple == 0 for width in widths)
        assert widths == sorted(widths, reverse=start > 1)
        assert abs(widths[0] - start * d_ff) <= multiple / 2
        assert abs(widths[-1] - (2 - start) * d_ff) <= multiple / 2


@pytest.mark.parametrize("schedule", taper.SCHEDULES)
def test_no_valid_profile_is_closer_to_the_curve(schedule):
    rng = random.Random(0)
    for _ in range(300):
        n_layer, d_ff = rng.randint(2, 7), 16 * rng.randint(3, 7)
        first, last = 16 * rng.randint(1, 6), 16 * rng.randint(5, 11)
        first, last = rng.sample([first, last], 2)
        grid = sorted(range(min(first, last), max(first, last) + 1, 16), reverse=first > last)
        inners = itertools.combinations_with_replacement(grid, n_layer - 2)  # all monotone ones
        valid = [[first, *x, last] for x in inners if first + sum(x) + last == n_layer * d_ff]
        request = schedule, n_layer, d_ff, first / d_ff, last / d_ff
        if not valid:
            with pytest.raises(ValueError):
                taper.widths(*request)
            continue
        curve = taper.curve(*request)
        errors = [sum((w - c) ** 2 for w, c in zip(x, curve, strict=True)) for x in valid]
        assert errors[valid.index(taper.widths(*request))] == pytest.approx(min(errors))


def test_groups_stay_equal_and_keep_the_budget():
    widths = taper.group_widths([1.4, 1.4, 0.2], 9, 160)
    assert widths == [224] * 6 + [32] * 3
    widths = taper.group_widths([1.33, 1.33, 0.34], 6, 128)  # off the grid
    assert sum(widths) == 6 * 128 and widths[::2] == widths[1::2]


@pytest.mark.parametrize(
    "request_, advice",
    [
        (lambda: taper.widths("cosine", 12, 2048, 1.5, 1.2), "to 0.955"),
        (lambda: taper.widths("cosine", 12, 2048, 2.5), "such as 1.5 and 0.5"),
        (lambda: taper.widths("cosine", 12, 2048, float("nan")), "such as 1.5 and 0.5"),
        (lambda: taper.widths("cosine", 12, 1000), "1008"),
        (lambda: taper.widths("cosine", 1, 2048), "at least 2"),
        (lambda: taper.widths("square", 12, 2048), "choose from"),
        (lambda: taper.group_widths([2, 1, 1], 12, 2048), "1.5 0.75 0.75"),
        (lambda: taper.group_widths([1.5, 1, 0.5], 8, 2048), "divides"),
    ],
)
def test_an_impossible_request_says_what_is_possible(request_, advice):
    with pytest.raises(ValueError, match=advice):
        request_()


def test_a_schedule_that_is_not_monotone_is_refused(monkeypatch):
    monkeypatch.setitem(taper.SCHEDULES, "bump", lambda x: 1 - x + 2 * x * (1 - x))
    with pytest.raises(ValueError, match="monotone"):
        taper.widths("bump", 12, 2048)


@pytest.mark.parametrize("mixer", model.MIXERS)
def test_twins_have_equal_parameters_and_flops(mixer):
    def cost(widths):
        gpt = model.GPT(model.Config(257, 32, 2, widths, mixer, context=32, chunk=8))
        with FlopCounterMode(display=False) as counter:
            gpt(torch.zeros(1, 32, dtype=torch.long)).sum().backward()
        return sum(p.numel() for p in gpt.parameters()), counter.get_total_flops()

    uniform = cost([128] * 3)
    assert cost(taper.widths("cosine", 3, 128, 1.75, 0.25)) == uniform
    assert cost(taper.group_widths([0.5, 2, 0.5], 3, 128)) == uniform
    wider = cost([144, 128, 128])  # the counts do see a width
    assert wider[0] > uniform[0] and wider[1] > uniform[1]
