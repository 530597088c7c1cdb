import dataclasses
from pathlib import Path

import pytest
from conftest import SMALL, error_of, parse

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
        ("--vocab 100", "--vocab"),
        ("--resume nowhere", "no ckpt.pt"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, cause):
    message = error_of(f"{SMALL} {flags}")
    assert cause in message and "\n" not in message and not Path("runs").exists()


def test_settings_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse(SMALL).lr = 1
