import json
import re
from pathlib import Path

import pytest
from conftest import BOOLQ, jsonl, prose, scores, write

import eval as evaluation
import train


def test_val_repeats_the_runs_own_figure(trained):
    assert scores("a --tasks val")["val"]["loss"] == pytest.approx(trained["val_loss"], abs=1e-6)


def test_val_finds_moved_tokens_and_does_not_compare_other_data(trained, capsys):
    Path("other.txt").write_text(prose(900, seed=1), encoding="utf-8")
    flags = "--data other.txt --layers 1 --context 32 --steps 1 --device cpu --out b"
    train.main(flags.split())
    scores("a b --tasks val")
    assert "other data" in capsys.readouterr().out
    Path(trained["config"]["data"]).rename("moved")
    with pytest.raises(SystemExit, match="not scored: val"):
        scores("a --tasks val")
    assert scores("a --tasks val --val-data moved")["val"]["n"] == trained["val_tokens"]


def test_a_partial_file_is_marked_and_the_average_says_what_it_lacks(trained, capsys):
    write("sets/boolq/val.jsonl", jsonl(BOOLQ))
    clean = scores("a --tasks boolq --data-dir sets")
    assert clean["boolq"]["partial"] and clean["boolq"]["majority"] == pytest.approx(4 / 6)
    assert clean["average"]["missing"] == [task for task in evaluation.EIGHT if task != "boolq"]
    write("sets/boolq/val.jsonl", "\ufeff" + jsonl(BOOLQ).replace("\n", "\r\n") + "\r\n")
    assert scores("a ./a --tasks boolq --data-dir sets") == {"a": clean, "./a": clean}
    assert re.search(r"boolq .* \+0.00 .* majority 66.7; partial", capsys.readouterr().out)


def test_niah_marks_lengths_beyond_the_context_and_sampling_continues_a_prompt(trained, capsys):
    result = scores("a --tasks niah --lengths 1024 --limit 1 --haystack corpus.txt --sample Once")
    assert result["niah"]["beyond_context"] == [1024] and result["niah"]["MQ-NIAH@1024"] == 0
    output = capsys.readouterr().out
    assert output.count("beyond context") == 4 and "a:\nOnce" in output


def test_finished_needle_scores_survive_ctrl_c(trained, monkeypatch):
    seen = []

    def answer(subject, budget, n, prompts, label):
        seen.append(label)
        if len(seen) == 6:
            raise KeyboardInterrupt
        return prompts

    monkeypatch.setattr(evaluation, "greedy_answers", answer)
    with pytest.raises(SystemExit):
        scores("a ./a --tasks niah --lengths 1024 --limit 1 --haystack corpus.txt")
    saved = json.loads(Path("out.json").read_bytes())
    first, second = saved["a"]["niah"], saved["./a"]["niah"]
    assert first["MQ-NIAH@1024"] == second["S-NIAH-1@1024"] == 100 and "S-NIAH-2@1024" not in second
