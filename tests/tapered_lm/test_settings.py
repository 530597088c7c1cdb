import dataclasses
from pathlib import Path

import pytest
from conftest import (
    SMALL,
    error_of,
    parse,
)

import train

pytestmark = pytest.mark.usefixtures("corpus")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--heads 3", "3 heads"),
        ("--lr nan", "--lr"),
        ("--start 3", "cannot be 3"),
        ("--device nonesuch", "--device nonesuch"),
        ("--data nowhere", "nowhere is not"),
        ("--context 4096", "corpus.txt is too small"),
        ("--vocab -1", "--vocab"),
        ("--batch 32", "unrecognized"),
        ("--layers 1000000", "1,024"),
        ("--d-model 1000000", "65,536"),
        ("--d-model 65536 --layers 64", "lower --d-model"),
        ("--batch-tokens 1000000000000", "67,108,864"),
        ("--widths 8 8", "only one of"),
        ("--resume nowhere", "no ckpt.pt"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, cause):
    message = error_of(f"{SMALL} {flags}")
    assert cause in message and "\n" not in message and not Path("runs").exists()


def test_settings_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse(SMALL).lr = 1


def test_widths_may_be_any_profile(capsys):
    result = train.run(widths=[5, 100, 27], d_ff=32, d_model=16, steps=1, data="corpus.txt")
    assert result["widths"] == [5, 100, 27] and "132 (uniform 96)" in capsys.readouterr().out
    assert "needs 2 widths" in error_of("--widths 16 16 16 --layers 2")
