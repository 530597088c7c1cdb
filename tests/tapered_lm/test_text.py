import gzip
import re
from pathlib import Path

import pytest
from conftest import (
    error_of,
    prose,
    text,
    write,
)

import prepare_data
from prepare_data import prepare
from taper import UserError
from tapered_lm.text import EOT


@pytest.mark.parametrize(
    "name, save, encoding",
    [
        ("bom.txt", lambda t: t.encode("utf-8-sig"), "utf-8"),
        ("crlf.txt", lambda t: t.replace("\n", "\r\n").encode(), "utf-8"),
        ("mes écrits [1]/a b.txt", lambda t: t.encode(), "utf-8"),
        ("zipped.txt.gz", lambda t: gzip.compress(t.encode()), "utf-8"),
        ("wide.txt", lambda t: t.encode("utf-16"), "utf-16"),
    ],
)
def test_how_a_file_was_saved_changes_nothing(name, save, encoding, monkeypatch):
    monkeypatch.setattr("tapered_lm.text.BLOCK", 101)  # cuts fall inside characters and line ends
    out = prepare([write(name, save(prose(2000)))], encoding=encoding)
    assert text(out, "val", "train") == prose(2000) + EOT


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("latin.txt", "café au lait".encode("cp1252"), "--encoding"),
        ("wide.txt", "plain words".encode("utf-16-le"), "--encoding"),
        ("picture.txt", b"\x89PNG\0\0", "binary"),
        ("empty.txt", b"", "empty"),
        ("cut.txt.gz", gzip.compress(prose(999).encode())[:-20], "cut-off"),
        ("paper.pdf", b"%PDF-1.4 all of it ASCII " * 9, "we read plain text"),
        ("rows.parquet", b"PAR1\x15\xff", "we read plain text"),
        ("rows.jsonl.zst", b"(\xb5/\xfd", "we read plain text"),
        ("short.txt", b"hello", "too small"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing_behind(name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        prepare([write(name, content)], out=Path("tokens/out"))
    assert not list(Path("tokens").glob("*"))


@pytest.mark.parametrize(
    "content, encoding", [("caf\xe9 " * 30, "cp1252"), ("ab" * 60, "utf-16-le")]
)
def test_utf8_is_never_read_as_something_else(content, encoding):
    with pytest.raises(UserError, match=f"a.txt is UTF-8, not {encoding}"):
        prepare([write("a.txt", content)], encoding=encoding)


def test_the_advice_guesses_no_encoding():
    words = "\u8001\u5e08" * 20
    message = error_of(write("a.txt", words.encode("gbk")), prepare_data.main)
    assert "--encoding" in message and not re.search("1252|16|gbk", message)
    assert text(prepare(["a.txt"], encoding="gbk"), "val", "train") == words + EOT
