import numpy as np
import pytest
from conftest import MERGES, SMALL, error_of, parse, tokens, write

import prepare_data
from prepare_data import prepare
from tapered_lm import tokens as tokens_of

IDS = np.random.default_rng(0).integers(50257, size=300).astype("<u2")


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    monkeypatch.setattr(
        prepare_data, "vocabulary", lambda n: [*MERGES, *map(str, range(99, n))][: n - 1]
    )
    write("nano/prepare.py", "print('not the corpus')")
    write("nano/train.bin", IDS.tobytes())
    write("nano/val.bin", IDS[:40].tobytes())


def test_its_tokens_are_taken_as_gpt2s():
    data = tokens_of.open_tokens(parse(f"{SMALL} --data nano"), prepare)
    assert data.vocab_size == 50257
    assert (tokens(data.path, "train"), tokens(data.path, "val")) == (list(IDS), list(IDS[:40]))


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("meta.pkl", b"never opened", "the text itself"),
        ("train.bin", IDS.astype("<u4").tobytes(), "not GPT-2's"),
        ("train.bin", IDS.clip(max=256).tobytes(), "not GPT-2's"),
        ("train.bin", np.array([20240520, 1], "<i4").tobytes() + IDS.tobytes(), "not GPT-2's"),
        ("val.bin", IDS.tobytes() + b"\xff\xff", "not GPT-2's"),
    ],
    ids=range(5),
)
def test_other_tokens_are_refused(name, content, cause):
    write(f"nano/{name}", content)
    assert cause in error_of(f"{SMALL} --data nano")
