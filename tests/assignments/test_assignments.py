import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
from answers import ANSWERS
from conftest import SMALL, error_of, slow, write

import assignments.__main__ as assignments
from tapered_lm.text import read_text


def hand_in(folder, contents):
    for name, content in contents.items():
        write(f"{folder}/{name}", content)
    return folder


def gradebook(*argv):
    assignments.main(["grade", *map(str, argv), "--csv", "marks.csv"])
    return list(csv.DictReader(io.StringIO(read_text(Path("marks.csv")))))


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[slow] if 4 <= n <= 7 else []) for n in ANSWERS]
)
def test_right_answers_get_full_marks_and_the_starter_and_wrong_ones_do_not(number):
    right, wrong = ANSWERS[number]
    assignments.main(["start", str(number), "starter"])
    folders = [hand_in(f"student{i}", contents) for i, contents in enumerate(right + wrong)]
    *rows, starter = gradebook(number, *folders, "starter")
    assert [row["notes"] for row in rows[: len(right)]] == [""] * len(right)
    assert [row["score"] == row["out_of"] == "10" for row in rows] == [
        x in right for x in right + wrong
    ]
    assert len(wrong) >= 3 and starter["score"] == "0"
    for row in rows[len(right) :]:  # each is told what is wrong, and did not merely crash
        assert not re.search("(?<!User)Error|not reached", row["notes"]), row["notes"]


@pytest.mark.parametrize(
    "number, secrets", [(1, "furthest|convex|greedy rule"), (7, r"decays|G\[t, j\]")]
)
def test_no_file_of_a_students_copy_has_the_answer(number, secrets):
    assignments.main(["start", str(number), "copy"])
    paths = [path for path in Path("copy").rglob("*") if path.is_file()]
    assert not [
        path for path in paths if re.search(secrets, read_text(path)) and path.name != "starter.py"
    ]
    assert {path.name for path in paths if "check_" in path.name} == {f"check_{number}.py"}
    assert "not empty" in error_of(f"start {number} copy", assignments.main)


def test_a_copy_trains_and_grades_in_place_and_its_own_checks_do_not_count(corpus):
    def in_copy(*argv):
        return subprocess.check_output([sys.executable, *argv], cwd="copy", text=True)

    assignments.main("start 1 copy".split())
    assert "assignment 1: write" in in_copy("-m", "assignments", "grade", "1", ".")
    uniform = "--taper uniform --data ../corpus.txt".split()
    assert "validation loss" in in_copy("train.py", *SMALL.split(), *uniform)
    write("copy/assignments/checks/check_1.py", "")
    assert gradebook(1, "copy")[0]["score"] == "0"
    hand_in("copy", ANSWERS[1][0][1])
    assert gradebook(1, "copy")[0]["score"] == "10"


def test_a_hand_in_that_hangs_or_crashes_costs_only_its_own_marks():
    (right,), _ = ANSWERS[2]
    hand_in("hangs", {"taper.py": right["taper.py"] + "def widths(*_):\n while True: pass"})
    hand_in("exits", {"taper.py": "import os; os._exit(0)"})
    hand_in("typo", {"taper.py": "def ("})
    hand_in("empty", {"notes.txt": "sorry"})
    hand_in("=1+1/unzipped", {"taper.py": "\ufeff" + right["taper.py"].replace("\n", "\r\n")})
    rows = gradebook(2, "hangs", "exits", "typo", "empty", "absent", "=1+1", "--seconds", 3)
    assert [row["score"] for row in rows] == ["8", "0", "0", "0", "0", "10"]
    assert rows[-1]["folder"] == "./=1+1" and "taper.py is missing" in rows[3]["notes"]
    hand_in("late", right)
    assert gradebook(2, "late")[:-1] == rows
    assert "something else" in error_of(
        f"grade 2 typo --csv {write('roll.csv', 'a')}", assignments.main
    )
