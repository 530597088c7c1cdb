import gzip
import os
import tracemalloc

import numpy as np
import pytest
from conftest import MERGES, SHARED, needs_download, needs_shared, prose, text, tokens, write

import prepare_data
from prepare_data import prepare
from taper import UserError
from tapered_lm.text import EOT
from tapered_lm.tokens import TokenFolder


def test_bytes_are_tokens_and_each_file_ends_one_document():
    first, second = f"a é{EOT}b" * 9, f"c\n{EOT}\n"
    out = prepare([write("1.txt", first), write("2.txt", second)], val=write("v.txt", "vé"))
    assert tokens(out, "val") == [118, 0xC3, 0xA9, 256]
    assert text(out, "train") == first + EOT + second
    assert tokens(out, "train").count(256) == 11


def test_cutting_a_stream_does_not_change_its_tokens(monkeypatch):
    monkeypatch.setattr("tapered_lm.text.BLOCK", 64)
    bpe, whole = prepare_data.tokenizer(MERGES), prose(3000) + ("x" * 37 + EOT) * 30
    stream = (whole[i : i + 50] for i in range(0, len(whole), 50))
    streamed = np.concatenate(list(prepare_data.encode([stream], bpe)))
    assert streamed.tolist() == bpe.encode(whole, allowed_special="all")


def test_memory_is_flat_for_one_file_without_separators(monkeypatch):
    monkeypatch.setattr("tapered_lm.text.BLOCK", 4096)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    source, val = write("big.txt", "x" * 8_000_000), write("v.txt", "held out")
    tracemalloc.start()
    out = prepare([source], val=val)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 and TokenFolder(out).size("train") == 8_000_001


def test_validation_does_not_depend_on_max_tokens(corpus):
    whole, part = prepare([corpus]), prepare([corpus], max_tokens=100)
    assert tokens(part, "val") == tokens(whole, "val")
    assert tokens(part, "train") == tokens(whole, "train")[:100]


def test_tokens_are_reused_only_while_the_text_is_the_same(corpus):
    first = prepare([corpus])
    assert prepare([corpus]) == first
    write(corpus, "something else entirely, and long enough")
    assert text(prepare([corpus]), "val", "train").startswith("something else")
    with pytest.raises(UserError, match="already holds"):
        prepare([corpus], out=first)


@needs_download
@needs_shared
def test_the_cut_vocabulary_is_gpt2s():
    full, cut = (prepare_data.tokenizer(prepare_data.vocabulary(n)) for n in (50257, 4096))
    assert full.encode("Hello world" + EOT, allowed_special="all") == [15496, 995, 50256]
    assert (cut.n_vocab, cut.eot_token) == (4096, 4095)
    book = SHARED / "data/books/val.txt.gz"
    out = prepare([str(book)], vocab=4096)
    whole = cut.encode(gzip.decompress(book.read_bytes()).decode(), allowed_special="all")
    assert tokens(out, "val") + tokens(out, "train") == whole
