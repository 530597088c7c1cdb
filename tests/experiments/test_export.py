import os
from pathlib import Path

import pytest
import torch
from conftest import CPU, MERGES, error_of, needs_download, run

import eval as evaluation
import model
import prepare_data
from experiments import export

transformers = pytest.importorskip("transformers")
TEXT = "  It's the 1984 caf\xe9, \n\n at \t that \u732b\xad\x7f . Don't  "


@pytest.mark.parametrize("tied", ["--tied", "--no-tied"])
@pytest.mark.parametrize("vocab", [257, 266, pytest.param(4096, marks=needs_download)])
def test_transformers_gives_our_ids_and_logits(corpus, monkeypatch, tied, vocab):
    if vocab == 266:
        monkeypatch.setattr(prepare_data, "vocabulary", lambda _: MERGES)
    run(f"--vocab {vocab} {tied} --lr 0.02 --out a")
    export.main(["a", "llama"])
    ours, sample = evaluation.load("a", CPU), TEXT + Path(os.__file__).read_text("utf-8")
    theirs = transformers.AutoTokenizer.from_pretrained("llama")
    ids = theirs(sample)["input_ids"]
    assert ids == ours.bpe.encode_ordinary(sample) and theirs.decode(ids) == sample
    assert theirs.eos_token_id == ours.bpe.eot_token and len(theirs) == vocab
    llama, row = (
        transformers.AutoModelForCausalLM.from_pretrained("llama"),
        torch.tensor([ids[:40]]),
    )
    torch.testing.assert_close(llama(row).logits, ours.net(row), atol=1e-4, rtol=0)
    assert "not empty" in error_of("a llama", export.main)


def test_what_is_not_a_llama_is_refused(corpus, monkeypatch):
    run("--steps 1 --mixer gated --out gated")
    assert "only attention" in error_of("gated llama", export.main)
    monkeypatch.setattr(model.SwiGLU, "hidden", lambda m, u: m.gate(u).relu() * m.up(u))
    run("--lr 0.02 --out edited")
    assert "no longer computes" in error_of("edited llama", export.main)
    assert not Path("llama").exists()
