from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import CPU, MERGES, error_of, prose, run, scores, write

import eval as evaluation
import prepare_data
from prepare_data import prepare
from tapered_lm.text import read_text


def test_other_text_is_scored_through_the_runs_tokenizer(corpus, monkeypatch):
    other = write("other.txt", prose(300, seed=1))
    as_bytes = prepare([corpus], val=other)
    monkeypatch.setattr(prepare_data, "vocabulary", lambda _: MERGES)
    run("--vocab 266 --dtype fp32 --val-tokens 32 --out a")
    subject = evaluation.load("a", CPU)
    rows = torch.tensor(subject.bpe.encode(prose(300, seed=1)) + [265]).unfold(0, 17, 16)
    expected = F.cross_entropy(subject.net(rows[:, :-1]).mT, rows[:, 1:]).item()
    for source in other, as_bytes:
        loss = scores(f"a --tasks val --val-data {source}")["val"]["loss"]
        assert loss == pytest.approx(expected, abs=1e-5)


def test_what_the_run_trained_on_is_not_scored(trained):
    write("copy.txt", read_text(Path("corpus.txt"))[-2000:])
    assert "also occur in training" in error_of(
        "a --tasks val --val-data copy.txt", evaluation.main
    )
