import json
from pathlib import Path

import pytest
import torch
from conftest import CPU, SHARED, needs_download, needs_shared, prose, random_gpt, run, write

import model
from experiments import export, novelty
from tapered_lm.text import read_text


@needs_shared
@needs_download
def test_gpt2_novelty_matches_the_reference():
    reference = json.loads((SHARED / "reference/gpt2_novelty.json").read_bytes())["gpt2"]
    text = read_text(SHARED / "data/wikitext-2-raw/wiki.test.raw")
    result = novelty.measure(*novelty.rows_of("gpt2", text, 2048, CPU))
    for name, expected in reference.items():
        assert result[name] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("mixer", model.MIXERS)
def test_novelty_is_taken_against_the_blocks_raw_input(mixer):
    gpt, tokens = random_gpt(mixer), torch.arange(30)
    got, h = novelty.cosines(gpt, [tokens]), gpt.embed(tokens[None])
    for layer, block in enumerate(gpt.blocks):
        z, following = h + block.mixer(block.norm(h)), block(h)
        for name, update in ("block", following - h), ("mlp", following - z):
            cosine = (update * h).sum(-1) / update.norm(dim=-1) / h.norm(dim=-1)
            torch.testing.assert_close(got[name][layer], cosine[0])
        h = following


@pytest.mark.figures
def test_only_the_beginning_of_a_long_text_is_read(trained):
    write("long.txt", prose(50_000).encode() + b"\xff")  # reading it all would fail
    novelty.main("a --text long.txt --tokens 100 --json n.json".split())
    assert json.loads(Path("n.json").read_bytes())["a"]["tokens"] == 100


def test_a_llama_from_transformers_has_the_novelty_of_the_run_that_it_came_from(corpus):
    pytest.importorskip("transformers")
    run("--layers 5 --lr 0.02 --out a")
    export.main(["a", "llama"])
    novelty.main(f"a llama --text {corpus} --tokens 100 --json n.json".split())
    ours, theirs = json.loads(Path("n.json").read_bytes()).values()
    for name, expected in ours.items():
        assert theirs[name] == pytest.approx(expected, abs=1e-4)
