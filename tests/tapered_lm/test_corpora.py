import hashlib
import io
import os
import urllib.parse
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    MERGES,
    ROOT,
    prose,
    text,
    tokens,
    write,
)

import prepare_data
from prepare_data import prepare
from taper import UserError
from tapered_lm import corpora
from tapered_lm.text import EOT
from tapered_lm.tokens import TokenFolder


def test_the_standard_library_is_about_ten_megabytes_of_python():
    out = prepare(["stdlib"])
    assert 5e6 < TokenFolder(out).size("train") < 15e6
    assert text(out, "val").count("def ") > 200


def test_max_tokens_stops_the_download(server, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    story = f"Once upon a time.\n{EOT}\n".encode()
    server.files["/TinyStoriesV2-GPT4-train.txt"] = story * 3_000_000
    server.files["/TinyStoriesV2-GPT4-valid.txt"] = story * 2
    out = prepare(["tinystories"], max_tokens=1000)
    assert len(tokens(out, "train")) == 1000 and text(out, "val") == story.decode() * 2
    assert server.sent < 30e6  # of 96 MB; the sockets buffer some


def test_wikitext_comes_from_a_checked_zip(server, monkeypatch):
    name, archive = "wikitext-103-raw-v1.zip", io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file:
        for split in "train", "valid", "test":
            file.writestr(f"wikitext-103-raw/wiki.{split}.raw", f" = {split} = \n")
    server.files[f"/{name}"] = archive.getvalue()
    with pytest.raises(OSError, match="checksum"):
        prepare(["wikitext-103"])
    monkeypatch.setitem(corpora.SHA256, name, hashlib.sha256(archive.getvalue()).hexdigest())
    out = prepare(["wikitext-103"])
    assert text(out, "train", "val") == f" = train = \n{EOT} = valid = \n{EOT}"


def test_fineweb_shards_lose_their_headers(server, monkeypatch):
    def shard(ids, magic=20240520, extra=0):
        header = np.array([magic, 1, len(ids) + extra] + [0] * 253, "<i4")
        return header.tobytes() + np.array(ids, "<u2").tobytes()

    # A stand-in for GPT-2's table, in which 50256 is still end-of-text.
    gpt2 = MERGES + [f"\xff{i}" for i in range(len(MERGES), 50256)]
    monkeypatch.setattr(prepare_data, "vocabulary", {257: MERGES[:256], 50257: gpt2}.get)
    monkeypatch.setattr(corpora, "FINEWEB_SHARDS", 2)
    server.files["/edu_fineweb_val_000000.bin"] = shard([50256, 257, 33])
    server.files["/edu_fineweb_train_000001.bin"] = shard([50256] + [258] * 50_000 + [0xC3])
    for bad in shard([1], extra=5), shard([1], magic=7), b"<html>":
        server.files["/edu_fineweb_train_000002.bin"] = bad
        with pytest.raises(OSError, match="000002.bin is not a whole shard"):
            prepare(["fineweb-edu"])
    server.files["/edu_fineweb_train_000002.bin"] = shard([0xA9, 50256, 259])
    out = prepare(["fineweb-edu"])
    assert server.requests.count("/edu_fineweb_train_000001.bin") == 1  # for all four tries
    assert list(Path("data").iterdir()) == [out]
    assert text(out, "val", "train") == f"{EOT}the!{EOT}{EOT}{' the' * 50_000}é{EOT}at{EOT}"


def test_books_are_cleaned_and_a_local_folder_of_that_name_wins(server):
    paths = (ROOT / "tapered_lm/books.txt").read_text(encoding="utf-8").splitlines()[1:]
    for i, path in enumerate(filter(None, paths)):
        book = f"# Title\n\n-------\n\n{i} \t\r\n\r\n\r\n\r\n-------\nend\n\n"
        server.files["/" + urllib.parse.quote(path)] = book.encode()
    out, clean = prepare(["books"]), [f"{i}\n\n-------\nend\n{EOT}\n" for i in range(131)]
    assert (text(out, "train"), text(out, "val")) == ("".join(clean[:126]), "".join(clean[126:]))
    write("books/mine.txt", prose(100))
    assert text(prepare(["books"]), "val", "train") == prose(100) + EOT


def test_a_python_without_its_sources_is_told_what_to_do(monkeypatch):
    monkeypatch.setattr(corpora.sysconfig, "get_path", lambda _: ".")
    with pytest.raises(UserError, match="without its .py files"):
        prepare(["stdlib"])
