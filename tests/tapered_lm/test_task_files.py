import hashlib
import io
import json
import zipfile
from pathlib import Path

import pytest
from conftest import BOOLQ, jsonl, scores, write

import eval as evaluation
from tapered_lm import task_files


@pytest.mark.parametrize(
    "line",
    ["{", "[]", '{"passage": null, "question": "q", "label": 1}', jsonl([BOOLQ[0] | {"label": 2}])],
)
def test_a_malformed_line_is_named_before_any_scoring(trained, line, monkeypatch):
    monkeypatch.setattr("tapered_lm.val_sets.validate", None)
    write("sets/boolq/val.jsonl", jsonl(BOOLQ) + line)
    with pytest.raises(SystemExit, match="val.jsonl, line 7"):
        scores("a --tasks val,boolq --data-dir sets")


def test_missing_files_and_labels_are_named(trained):
    write("sets/piqa/valid.jsonl", jsonl([{"goal": "g", "sol1": "a", "sol2": "b"}] * 2))
    for labels, cause in (
        (None, "labels.lst is missing"),
        ("0\n", "2 rows"),
        ("0\n2\n", "lst, line 2"),
    ):
        if labels:
            write("sets/piqa/valid-labels.lst", labels)
        with pytest.raises(SystemExit, match=cause):
            scores("a --tasks piqa --data-dir sets")


def test_downloads_are_cached_and_one_failure_costs_one_task(trained, server, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("__MACOSX/BoolQ/val.jsonl", "junk")
        file.writestr("BoolQ/val.jsonl", jsonl(BOOLQ))
    server.files["/BoolQ.zip"] = archive.getvalue()
    digest = hashlib.sha256(archive.getvalue()).hexdigest()
    local = {
        file: (f"{server.url}/{url.split('/')[-1]}", digest, folder)
        for file, (url, _, folder) in task_files.DOWNLOADS.items()
    }
    monkeypatch.setattr(task_files, "DOWNLOADS", local)
    monkeypatch.setattr(task_files, "HUB_ROWS_API", f"{server.url}/rows")
    monkeypatch.setitem(
        evaluation.TASKS, "arc_easy", evaluation.TASKS["arc_easy"]._replace(rows=130)
    )
    row = {"question": "Q", "choices": {"text": ["a", "b"], "label": ["1", "2"]}, "answerKey": "2"}

    def serve_page(offset, rows):
        query = f"dataset=allenai%2Fai2_arc&config=ARC-Easy&split=test&offset={offset}&length=100"
        server.files[f"/rows?{query}"] = json.dumps({"rows": [{"row": row}] * rows}).encode()

    serve_page(0, 100)
    with pytest.raises(SystemExit, match="not scored: lambada, arc_easy"):
        scores("a --tasks lambada,arc_easy,boolq")
    assert json.loads(Path("out.json").read_bytes())["boolq"]["n"] == 6
    serve_page(100, 30)
    server.requests.clear()
    assert scores("a --tasks arc_easy,boolq")["arc_easy"]["n"] == 130
    assert len(server.requests) == 1
