"""The quadratic schedule."""

from assignments.checks import check, expect


def value(name: str, x: float) -> float:
    import taper

    expect("quadratic" in taper.SCHEDULES, 'taper.SCHEDULES has no "quadratic"')
    return round(taper.SCHEDULES[name](x), 6)


@check(2)
def falls_from_one_to_zero() -> None:
    values = [value("quadratic", i / 100) for i in range(101)]
    expect((values[0], values[-1]) == (1, 0), f"it goes from {values[0]} to {values[-1]}")
    expect(values == sorted(values, reverse=True), "it rises somewhere")


@check(6)
def is_the_parabola_described() -> None:
    # A parabola's third differences vanish, and its vertex is where it is level.
    s = [value("quadratic", i / 20) for i in range(21)]
    thirds = [s[i + 3] - 3 * s[i + 2] + 3 * s[i + 1] - s[i] for i in range(18)]
    expect(max(map(abs, thirds)) < 1e-4, "it is not a parabola")
    expect(abs(3 * s[20] - 4 * s[19] + s[18]) < 1e-4, "it is not level at the last layer")
    expect((s[0], s[20]) == (1, 0), "it does not go from 1 to 0")


@check(2)
def gives_widths_and_leaves_the_others_alone() -> None:
    import taper

    others = [value(name, 0.25) for name in ("linear", "cosine", "sigmoid")]
    expect(others == [0.75, 0.853553, 0.924142], "one of the paper's schedules has changed")
    expect(sum(taper.widths("quadratic", 6, 384)) == 6 * 384, "its widths miss the budget")
