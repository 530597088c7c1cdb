import json
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    BOOLQ,
    error_of,
    jsonl,
    prose,
    run,
    scores,
    write,
)

import eval as evaluation
import train
from tapered_lm.scores import Score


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
    same = {task: row | {"acc_diff": 0, "acc_diff_stderr": 0} for task, row in clean.items()}
    assert scores("a ./a --tasks boolq --data-dir sets") == {"a": clean, "./a": same}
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


def test_equal_weights_differ_by_nothing_whatever_each_run_validated_on(corpus, capsys):
    for name, flags in dict(a="--val-tokens 64", b="--val-tokens 2048", c="--context 32").items():
        run(f"{flags} --out {name}")
    result = scores("a b c --tasks val")
    assert result["b"]["val"]["loss_diff"] == 0 and "loss_diff" not in result["c"]["val"]
    assert "other data" in capsys.readouterr().out


def test_the_paired_error_is_the_bootstraps():
    rng = np.random.default_rng(0)
    words = rng.integers(5, 50, size=400)
    first = words * rng.normal(3, 0.5, size=400)
    second, both = first + words * rng.normal(0.1, 0.05, size=400), [Score(), Score()]
    for score, nats in zip(both, (first, second), strict=True):
        score.add("perplexity", nats, per=words, exp=True)
    both[1].compare(both[0])
    picks = rng.integers(400, size=(2000, 400))
    a, b = (np.exp(nats[picks].sum(1) / words[picks].sum(1)) for nats in (first, second))
    assert both[1]["perplexity_stderr"] == pytest.approx(b.std(), rel=0.06)
    assert both[1]["perplexity_diff_stderr"] == pytest.approx((b - a).std(), rel=0.06)


def test_cut_prompts_are_counted_and_blind_answers_are_not_scored(trained, capsys):
    def piqa(*rows):
        write("sets/piqa/valid.jsonl", jsonl(dict(goal=g, sol1=s, sol2="b") for g, s in rows))
        write("sets/piqa/valid-labels.lst", "0\n" * len(rows))
        return scores("a --tasks piqa --data-dir sets"), capsys.readouterr().out

    result, output = piqa(("fits", "a"), ("far too long to fit " * 3, "a"))
    assert result["piqa"]["cut"] == 0.5 and "acc" in result["piqa"] and "(50.0% cut)" in output
    result, output = piqa(("fits", "a"), ("fits", "an answer that fills the context"))
    assert list(result) == ["piqa"] and "acc" not in result["piqa"] and "not scored" in output


def test_a_task_of_ones_own_stays_out_of_the_average(trained, monkeypatch):
    monkeypatch.setitem(evaluation.TASKS, "mine", evaluation.Task(["m.jsonl"], 1, evaluation.boolq))
    write("sets/m.jsonl", jsonl(BOOLQ[:1])), write("sets/boolq/val.jsonl", jsonl(BOOLQ))
    result = scores("a --tasks mine,boolq --data-dir sets")
    assert result["mine"]["n"] == 1 and result["average"]["n"] == 1


def test_each_score_is_on_disk_before_the_next_begins(trained, monkeypatch):
    def next_task(*_):
        assert "val" in json.loads(Path("out.json").read_bytes())
        assert "still writing" in error_of("a --tasks val --json out.json", evaluation.main)
        signal.raise_signal(signal.SIGTERM)

    write("sets/boolq/val.jsonl", jsonl(BOOLQ))
    monkeypatch.setattr(evaluation, "score_task", next_task)
    assert error_of("a --tasks val,boolq --data-dir sets --json out.json", evaluation.main) == "130"


@pytest.mark.parametrize("name", ["a/ckpt.pt", "a/result.json", "corpus.txt"])
def test_scores_replace_only_scores(trained, name):
    before = Path(name).read_bytes()
    assert "something else" in error_of(f"a --tasks val --json {name}", evaluation.main)
    assert Path(name).read_bytes() == before
