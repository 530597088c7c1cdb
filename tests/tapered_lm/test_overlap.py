import random

import numpy as np
import pytest
from conftest import MERGES, prose, text, tokens, write

import prepare_data
from prepare_data import prepare
from taper import UserError
from tapered_lm import overlap
from tapered_lm.text import EOT


def letters(rng, n):
    return "".join(rng.choices("the at\n\xe9", k=n))


@pytest.mark.parametrize("vocabulary", [MERGES[:256], MERGES], ids=["bytes", "merges"])
@pytest.mark.parametrize("seed", range(8))
def test_no_shared_passage_is_left_and_little_else_goes(vocabulary, seed, monkeypatch):
    monkeypatch.setattr(overlap, "PIECE", 150)  # so that passages cross the borders of pieces
    rng, bpe = random.Random(seed), prepare_data.tokenizer(vocabulary)
    long, short = [letters(rng, n) for n in (100, 130, 400)], [letters(rng, 60) for _ in range(3)]
    val, training = (
        "".join(letters(rng, rng.randint(50, 99)) + part for part in rng.sample(long + short, 6))
        for _ in range(2)
    )
    check = overlap.Overlap(np.array(bpe.encode(val), "<u2"), bpe)
    stream = np.array_split(np.array(bpe.encode(training), "<u2"), 7)
    (left,) = check.unseen(check.watching(stream))
    left = bpe.decode(left.tolist())
    assert not any(part[i : i + 20] in left for part in long for i in range(len(part) - 20))
    assert all(part in left for part in short)
    assert len(val) - len(left) == pytest.approx(630, abs=20)


def test_a_whole_file_beside_its_splits_is_refused():
    whole = prose(2000)
    write("twice/train.txt", whole[:-700]), write("twice/val.txt", whole[-700:])
    assert text(prepare(["twice"]), "val") == whole[-700:] + EOT
    write("twice/input.txt", whole)
    with pytest.raises(UserError, match="also occur in training"):
        prepare(["twice"])


def test_a_copy_past_max_tokens_is_still_left_out():
    copied = prose(100, seed=1)
    write("a.txt", prose(200, seed=2) + copied + prose(40_000) + copied)
    whole, part = prepare(["a.txt"]), prepare(["a.txt"], max_tokens=100)
    assert tokens(part, "val") == tokens(whole, "val") and copied[50:99] not in text(part, "val")
