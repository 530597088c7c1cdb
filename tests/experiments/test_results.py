import re
from pathlib import Path

import pytest
from conftest import error_of, write

from experiments import report, results
from tapered_lm.text import read_text

CLEAN = """experiment,arm,seed,baseline,val_loss,paper,tokens_per_s
e,uniform,0,uniform,4.10000,,30243
e,cosine,0,uniform,4.05123,0.0000,31091
"""
SAVED = {
    "repeated": CLEAN + CLEAN,
    "trimmed": CLEAN.replace("4.10000", "4.1").replace("0.0000", "0") + ",,,,,,\n\n",
    "european": "\ufeffMy runs\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
    "moved": """Notes,Val Loss,seed,arm,experiment,baseline,paper,tokens_per_s
=1+1,4.1,0.0,uniform,e,uniform,,"30,243"
,4.05123,0,cosine ,e,uniform,0,"31,091"
""",
}


def shown(path):
    return report.table(report.summarise(results.read_rows(Path(path))))


@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_file_gives_the_same_table_and_can_be_extended(form):
    assert shown(write("saved.csv", SAVED[form])) == shown(write("clean.csv", CLEAN))
    row = results.read_rows(Path("clean.csv"))[0] | {"seed": "1", "val_loss": "4.2", "run": "r"}
    for path in Path("saved.csv"), Path("clean.csv"):
        results.add_row(path, row, [results.key(row)])
    assert shown("saved.csv") == shown("clean.csv") and "4.1500" in shown("saved.csv")
    for kept in "My runs", "=1+1":
        assert (kept in read_text(Path("saved.csv"))) == (kept in SAVED[form])


@pytest.mark.parametrize(
    "content, cause",
    [
        (CLEAN.replace("4.05123", "#N/A"), "line 3, column val_loss"),
        (CLEAN.replace("4.05123", "405123"), "line 3, column val_loss"),
        (CLEAN.replace("cosine,0", "cosine,"), "line 3, column seed"),
        (CLEAN + "e,cosine,0,uniform,4.06,,1", "lines 3 and 4, disagree"),
        (CLEAN + CLEAN.replace("val_loss,paper", "paper,val_loss"), "line 4.*order"),
        ("step,loss\n1,2\n", "no column experiment"),
    ],
)
def test_a_bad_cell_is_named(content, cause):
    assert re.search(cause, error_of(write("a.csv", content), report.main))
