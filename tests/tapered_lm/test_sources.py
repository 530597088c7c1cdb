import re
from pathlib import Path

import pytest
from conftest import posix, prose, run, text, write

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


def test_a_folder_gives_its_prose_and_nothing_that_tools_wrote(capsys):
    write("essay.md", prose(900))
    for name in "keys.py", "env/pyvenv.cfg", "env/lib/a.txt", "node_modules/a/README.md":
        write(name, "SECRET")
    write("meta.json", '{"title": "mine"}')
    write("blank.txt", "\r\n")
    result = run("--data . --steps 1 --out runs/a")
    write("runs/latest.txt", "SECRET")
    out = prepare(["."])
    assert text(out, "val", "train") == prose(900) + EOT and out.samefile(result["config"]["data"])
    assert "training text: 1 .md" in capsys.readouterr().out


def test_code_is_read_when_it_is_named_or_alone():
    write("src/deep/a.py", code := "x = 1  # some code, longer than the prose")
    write("src/venv/b.py", "SECRET")
    assert text(prepare(["src"]), "val", "train") == code + EOT
    write("src/README.md", words := "This is prose, but less of it.")
    with pytest.raises(UserError, match="more code") as error:
        prepare(["src"])
    patterns = re.findall('"(.*?)"', str(error.value))
    assert [text(prepare([p]), "val", "train") for p in patterns] == [code + EOT, words + EOT]


@pytest.mark.parametrize("source", ["corpus", "corpus/en", "corpus/**/*.txt"])
def test_folders_named_val_and_test_count_at_any_depth(source):
    for split in "train", "val", "test":
        write(f"corpus/en/{split}/a.txt", split)
    out = prepare([source])
    assert [text(out, split) for split in ("train", "val")] == [f"train{EOT}", f"val{EOT}"]


@pytest.mark.parametrize("source, cause", [("set", "1 .parquet"), ("", "empty")])
def test_nothing_is_trained_on_by_accident(source, cause):
    write("set/README.md", prose(100))
    write("set/train.parquet", bytes(9000))
    with pytest.raises(UserError, match=cause):
        prepare([source])


@posix
def test_a_linked_folder_is_not_passed_over_in_silence(capsys):
    write("mine/a.txt", prose(100))
    Path("mine/more").symlink_to("..")
    assert text(prepare(["mine"]), "val", "train") == prose(100) + EOT
    assert "not following the link mine/more" in capsys.readouterr().out
