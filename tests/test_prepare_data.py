import gzip
import hashlib
import io
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import SHARED, needs_download, needs_shared, prose

import prepare_data
from prepare_data import EOT, prepare

BYTES = prepare_data.vocabulary(257)
MERGES = BYTES + ["th", "the", " the", "at", "\n\n", " \n", "  ", "'t", "19"]


def tokens(folder, split):
    return np.fromfile(Path(folder, f"{split}.bin"), "<u2").tolist()


def text(folder, *splits):
    return prepare_data.tokenizer(BYTES).decode([t for s in splits for t in tokens(folder, s)])


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def test_bytes_are_tokens_and_each_file_ends_one_document():
    first, second = f"a é{EOT}b" * 9, f"c\n{EOT}\n"
    out = prepare([write("1.txt", first), write("2.txt", second)], val=write("v.txt", "vé"))
    assert tokens(out, "val") == [118, 0xC3, 0xA9, 256]
    assert text(out, "train") == first + EOT + second
    assert tokens(out, "train").count(256) == 11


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
    monkeypatch.setattr(prepare_data, "BLOCK", 101)  # cuts fall inside characters and line ends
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
        ("short.txt", b"hello", "too small"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing_behind(name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        prepare([write(name, content)], out=Path("tokens/out"))
    assert not list(Path("tokens").glob("*"))


def test_cutting_a_stream_does_not_change_its_tokens(monkeypatch):
    monkeypatch.setattr(prepare_data, "BLOCK", 64)
    bpe, whole = prepare_data.tokenizer(MERGES), prose(3000) + ("x" * 37 + EOT) * 30
    stream = (whole[i : i + 50] for i in range(0, len(whole), 50))
    streamed = np.concatenate(list(prepare_data.encode([stream], bpe)))
    assert streamed.tolist() == bpe.encode(whole, allowed_special="all")


def test_memory_is_flat_for_one_file_without_separators(monkeypatch):
    monkeypatch.setattr(prepare_data, "BLOCK", 4096)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    source, val = write("big.txt", "x" * 8_000_000), write("v.txt", "held out")
    tracemalloc.start()
    out = prepare([source], val=val)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 and prepare_data.load_meta(out)["train_tokens"] == 8_000_001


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


def test_validation_does_not_depend_on_max_tokens(corpus):
    whole, part = prepare([corpus]), prepare([corpus], max_tokens=100)
    assert tokens(part, "val") == tokens(whole, "val")
    assert tokens(part, "train") == tokens(whole, "train")[:100]


def test_tokens_are_reused_only_while_the_text_is_the_same(corpus):
    first = prepare([corpus])
    assert prepare([corpus]) == first
    write(corpus, "something else entirely, and long enough")
    assert text(prepare([corpus]), "val", "train").startswith("something else")
    with pytest.raises(ValueError, match="already holds"):
        prepare([corpus], out=first)


def test_a_folder_named_like_a_corpus_is_not_passed_over(server):
    write("shakespeare/sonnets.txt", prose(100))
    with pytest.raises(ValueError, match="write ./shakespeare"):
        prepare(["shakespeare"])
    assert text(prepare(["./shakespeare"]), "val", "train") == prose(100) + EOT


def test_the_standard_library_is_about_ten_megabytes_of_python():
    out = prepare(["stdlib"])
    assert 5e6 < prepare_data.load_meta(out)["train_tokens"] < 15e6
    assert text(out, "val").count("def ") > 200


# ---- Downloads, from a loopback server


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("faults", [[], ["cut", "cut", "cut"], [503, "cut", 429]])
def test_a_download_survives_cuts_and_busy_hosts(server, faults, ranges):
    server.files["/input.txt"] = prose(200_000).encode()
    server.faults, server.ranges = list(faults[: 3 if ranges else 2]), ranges
    assert text(prepare(["shakespeare"]), "val", "train") == prose(200_000) + EOT


@pytest.mark.parametrize("faults", [[404], [403], [500] * 9, ["cut"] * 9])
def test_a_failed_download_is_never_taken_for_data(server, faults):
    server.files["/input.txt"] = prose(200_000).encode()
    server.faults, server.ranges = list(faults), False
    with pytest.raises(OSError, match="could not download .*input.txt"):
        prepare(["shakespeare"])
    assert not list(Path("data").glob("*"))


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
    monkeypatch.setitem(prepare_data.SHA256, name, hashlib.sha256(archive.getvalue()).hexdigest())
    out = prepare(["wikitext-103"])
    assert text(out, "train", "val") == f" = train = \n{EOT} = valid = \n{EOT}"


def test_fineweb_shards_lose_their_headers(server, monkeypatch):
    def shard(ids, magic=20240520, extra=0):
        header = np.array([magic, 1, len(ids) + extra] + [0] * 253, "<i4")
        return header.tobytes() + np.array(ids, "<u2").tobytes()

    # A stand-in for GPT-2's table, in which 50256 is still end-of-text.
    gpt2 = MERGES + [f"\xff{i}" for i in range(len(MERGES), 50256)]
    monkeypatch.setattr(prepare_data, "vocabulary", {257: BYTES, 50257: gpt2}.get)
    monkeypatch.setattr(prepare_data, "FINEWEB_SHARDS", 2)
    server.files["/edu_fineweb_val_000000.bin"] = shard([50256, 257, 33])
    server.files["/edu_fineweb_train_000001.bin"] = shard([50256] + [258] * 50_000 + [0xC3])
    for bad in shard([1], extra=5), shard([1], magic=7), b"<html>":
        server.files["/edu_fineweb_train_000002.bin"] = bad
        with pytest.raises(OSError, match="000002.bin is not a whole shard"):
            prepare(["fineweb-edu"])
    server.files["/edu_fineweb_train_000002.bin"] = shard([0xA9, 50256, 259])
    out = prepare(["fineweb-edu"])
    assert text(out, "val", "train") == f"{EOT}the!{EOT}{EOT}{' the' * 50_000}é{EOT}at{EOT}"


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
