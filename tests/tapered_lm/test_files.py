import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import ROOT, SMALL, TRAIN, posix, prose, write

from prepare_data import prepare
from tapered_lm import checkpoints, files


def test_two_first_runs_on_one_text_both_get_it():
    write("a.txt", prose(200_000))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(prepare, [["a.txt"]] * 2)
    assert list(Path("data").iterdir()) == [first] == [second]


def test_a_kill_frees_the_lock_and_its_partial_file_goes():
    code = """if True:
        import pathlib, time
        from tapered_lm import files
        with files.locked(pathlib.Path("a")), files.replacing(pathlib.Path("a")) as partial:
            partial.write_text("half")
            print(flush=True)
            time.sleep(60)
    """
    write("a", "whole")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=env) as holder:
        holder.stdout.readline()
        with pytest.raises(files.Busy), files.locked(Path("a")):
            pass
        holder.kill()
    with files.locked(Path("a"), wait=True):
        pass
    assert os.listdir() == ["a"] and Path("a").read_text() == "whole"


def test_renaming_waits_for_a_reader_as_windows_needs(monkeypatch):
    def replace(source, target):
        if refusals and refusals.pop():
            raise PermissionError
        return os.replace(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(files, "RENAME_WAITS", [0] * 3)
    refusals = [True] * 2
    files.write_whole(Path("a"), [b"first"])
    refusals = [True] * 3
    with pytest.raises(OSError, match="close the program"):
        files.write_whole(Path("a"), [b"second"])
    assert os.listdir() == ["a"] and Path("a").read_bytes() == b"first"


@posix
def test_a_full_disk_gets_one_line_and_leaves_no_partial_file(corpus):
    import resource

    fills_up = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000,) * 2)  # noqa: E731
    command = [*TRAIN, *SMALL.split(), "--out", "a"]
    done = subprocess.run(command, preexec_fn=fills_up, capture_output=True, text=True)
    assert re.fullmatch("error: .*too large.*ckpt.pt'\n", done.stderr)
    assert sorted(os.listdir("a")) == ["ckpt.pt", "log.jsonl"]
    assert checkpoints.load(Path("a"))["step"] == 0
