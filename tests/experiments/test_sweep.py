import shlex
import signal
from pathlib import Path

import pytest
from conftest import ROOT, error_of, parse

import taper
import train
from experiments import report, sweep

SMALL = "--layers 3 --d-model 16 --heads 2 --d-ff 128 --context 16 --batch-tokens 32 --device cpu"
FLAGS = f"{SMALL} --data corpus.txt --steps 4"


def rows():
    return report.read_rows(Path("runs/sweep/results.csv"))


def trained():
    return len(list(Path("runs/sweep").glob("*/result.json")))


@pytest.mark.parametrize("name", sweep.EXPERIMENTS)
def test_every_arm_keeps_the_budget(name):
    for arm in sweep.EXPERIMENTS[name]:
        args = parse(arm.flags)
        assert sum(args.model_config().widths) == args.layers * args.d_ff


def test_runs_are_shared_only_when_settings_data_and_code_agree(corpus, monkeypatch):
    monkeypatch.setattr(report, "pyplot", lambda: None)
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    assert len(rows()) == trained() == 3
    again = train.train(shlex.split(rows()[1]["command"])[2:])
    assert f"{again['val_loss']:.5f}" == rows()[1]["val_loss"]
    sweep.main(f"groups --seeds 1 {FLAGS}".split())
    assert trained() == 4  # with 3 layers, only "wider middle" has new widths
    sweep.main(f"headline --seeds 1 {FLAGS} --lr 0.01 --label fast".split())
    assert trained() == 7
    with pytest.raises(SystemExit, match="other flags"):
        sweep.main(f"headline --seeds 1 {FLAGS} --lr 0.02 --label fast".split())
    Path(corpus).write_text("another text altogether. " * 99, encoding="utf-8")
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    monkeypatch.setattr(sweep, "code_hash", lambda: "edited")
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    assert trained() == 13


def test_an_edited_schedule_does_not_get_the_old_ones_rows(corpus, monkeypatch):
    monkeypatch.setattr(report, "pyplot", lambda: None)
    command = f"headline --seeds 1 {FLAGS} --layers 6".split()
    sweep.main(command)
    sweep.main([*command, "--label", "named"])
    monkeypatch.setitem(taper.SCHEDULES, "cosine", taper.SCHEDULES["sigmoid"])
    sweep.main(command)
    assert trained() == 5 and rows()[-2]["widths"] != rows()[1]["widths"]
    with pytest.raises(SystemExit, match="change --label"):
        sweep.main([*command, "--label", "named"])


def test_an_interrupted_sweep_goes_on(corpus, monkeypatch):
    get_batch = train.get_batch

    def interrupting(args, data, step):
        if args.taper == "cosine" and step == 2:
            signal.raise_signal(signal.SIGINT)
        return get_batch(args, data, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(train, "get_batch", interrupting)
        sweep.main(f"headline --seeds 2 {FLAGS}".split())
    sweep.main(f"headline --seeds 2 {FLAGS}".split())
    sweep.main(f"headline --seeds 2 {FLAGS} --out unbroken".split())
    unbroken = report.read_rows(Path("unbroken/results.csv"))
    assert [row["val_loss"] for row in rows()] == [row["val_loss"] for row in unbroken]


def test_a_diverged_run_is_reported(corpus, capsys):
    sweep.main(f"headline --seeds 1 {FLAGS} --lr 1e20".split())
    assert len(rows()) == 3 and capsys.readouterr().out.count("DIVERGED with seed 0") == 3


@pytest.mark.parametrize("flag", ["--seed=1", "--mixer titans", "--start 1.25"])
def test_a_flag_that_the_experiment_would_override_is_refused(flag):
    assert "the experiment sets" in error_of(f"mixers {flag}", sweep.main)


@pytest.mark.parametrize("file", ["model.py", "train.py", "tapered_lm/validation.py"])
def test_the_code_hash_follows_every_file_that_decides_a_loss(file, monkeypatch):
    def hash_with(addition):
        edited = lambda path: read(path) + addition * path.samefile(ROOT / file)  # noqa: E731
        monkeypatch.setattr(Path, "read_bytes", edited)
        return sweep.code_hash()

    read = Path.read_bytes
    assert hash_with(b"") == hash_with(b"# a comment") != hash_with(b"x = 1")
