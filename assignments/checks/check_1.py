"""The fix-up. Any answer with the least squared error passes, however it breaks ties."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

from assignments.checks import check, expect


def cases() -> Iterator[tuple[Any, list[int], str]]:
    """Small requests that can be met, the hand-in's answer, and the call in words."""
    import taper

    rng = random.Random(0)
    for _ in range(400):
        n, multiple = rng.randint(0, 4), rng.choice([1, 16, 64])
        least = rng.randint(1, 4)
        grid = range(least * multiple, (least + rng.randint(1, 6)) * multiple, multiple)
        ideal = [round(rng.uniform(grid[0] - multiple, grid[-1] + multiple), 1) for _ in range(n)]
        request = ideal, sum(rng.choices(grid, k=n)), grid[0], grid[-1], multiple
        answer = taper.fix_up(list(ideal), *request[1:])
        expect(len(answer) == n, f"fix_up{request} must give {n} widths")
        yield request, list(answer), f"fix_up{request} gave {answer}"


@check(2)
def keeps_the_budget() -> None:
    for (_, budget, *_), answer, call in cases():
        expect(sum(answer) == budget, f"{call}, which does not sum to the budget")


@check(2)
def stays_on_the_grid() -> None:
    for (*_, low, high, multiple), answer, call in cases():
        expect(all(isinstance(x, int) for x in answer), f"{call}: widths are integers")
        expect(all(x in range(low, high + 1, multiple) for x in answer), f"{call}, off the grid")


@check(4)
def is_closest_to_the_curve() -> None:
    for (ideal, budget, low, high, multiple), answer, call in cases():
        every = itertools.product(range(low, high + 1, multiple), repeat=len(ideal))
        valid = (widths for widths in every if sum(widths) == budget)
        errors = {x: sum((a - b) ** 2 for a, b in zip(x, ideal, strict=True)) for x in valid}
        expect(tuple(answer) in errors, f"{call}, which is not a valid profile")
        expect(errors[tuple(answer)] < min(errors.values()) + 1e-6, f"{call}, but one is closer")


@check(2)
def handles_a_real_model() -> None:
    """Trying every profile would not end here."""
    import taper

    ideal = taper.curve("cosine", 48, 4096, 1.5, 0.75)[1:-1]
    answer = taper.fix_up(ideal, 46 * 4096 - 1024, 3072, 6144, 16)
    expect(sum(answer) == 46 * 4096 - 1024, "48 layers from 1.5 to 0.75 miss their budget")
    expect(all(x in range(3072, 6145, 16) for x in answer), "48 layers leave the grid")
