from pathlib import Path

import pytest
from conftest import prose, text, write

from prepare_data import prepare
from taper import UserError
from tapered_lm.text import EOT


def test_a_folder_keeps_validation_and_test_files_out_of_training():
    names = "a.txt", "sub/b.md", "wiki.valid.raw", "wiki.test.raw", "index.tsv", ".git/c.txt"
    for name in *names, "interval.txt":
        write(f"books/{name}", f"<{name}>")
    write("books/__init__.py", "")
    out = prepare(["books", "books/a.txt"])
    assert text(out, "train") == f"<a.txt>{EOT}<interval.txt>{EOT}<sub/b.md>{EOT}"
    assert text(out, "val") == f"<wiki.valid.raw>{EOT}"
    assert "<a.txt>" not in text(prepare(["books"], val="books/a.txt"), "train")
    Path("books/wiki.valid.raw").unlink()
    assert "test" not in text(prepare(["books"]), "val", "train")


def test_a_folder_named_like_a_corpus_is_not_passed_over(server):
    write("shakespeare/sonnets.txt", prose(100))
    with pytest.raises(UserError, match="write ./shakespeare"):
        prepare(["shakespeare"])
    assert text(prepare(["./shakespeare"]), "val", "train") == prose(100) + EOT
