import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import (
    ROOT,
    error_of,
    parse,
    posix,
    prose,
)

import taper
import train
from experiments import results, sweep, workers
from prepare_data import prepare

SMALL = "--layers 3 --d-model 16 --heads 2 --d-ff 128 --context 16 --batch-tokens 32 --device cpu"
FLAGS = f"{SMALL} --data corpus.txt --steps 4 --jobs 1"


def rows():
    return results.read_rows(Path("runs/sweep/results.csv"))


def trained():
    return len(list(Path("runs/sweep").glob("*/result.json")))


@pytest.mark.parametrize("name", sweep.EXPERIMENTS)
def test_every_arm_keeps_the_budget(name):
    arms, flags, _ = sweep.EXPERIMENTS[name]
    for arm in arms:
        assert arm.baseline in [other.name for other in arms]
        args = parse(f"{flags} {arm.flags}")
        assert sum(args.model_config().widths) == args.layers * args.d_ff


def test_stored_runs_play_no_part_in_the_time_left(corpus, capsys):
    sweep.main(f"headline --seeds 1 --first-seed 1 {FLAGS}".split())
    capsys.readouterr()
    sweep.main(f"headline --seeds 2 {FLAGS}".split())
    notes = re.findall(r", seed \d: [\d.]+ \((\d+ to go|stored)", capsys.readouterr().out)
    assert notes == ["2 to go", "1 to go", "0 to go", *["stored"] * 3]


def test_runs_are_shared_only_when_settings_data_and_code_agree(corpus, monkeypatch):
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
    Path(corpus).write_text(prose(999, seed=1), encoding="utf-8")
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    monkeypatch.setattr(sweep, "code_hash", lambda: "edited")
    sweep.main(f"headline --seeds 1 {FLAGS}".split())
    assert trained() == 13


def test_an_edited_schedule_does_not_get_the_old_ones_rows(corpus, monkeypatch):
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
    unbroken = results.read_rows(Path("unbroken/results.csv"))
    assert [row["val_loss"] for row in rows()] == [row["val_loss"] for row in unbroken]


def test_a_diverged_run_is_reported(corpus, capsys):
    sweep.main(f"headline --seeds 1 {FLAGS} --lr 1e20".split())
    assert len(rows()) == 3 and capsys.readouterr().out.count("DIVERGED with seed 0") == 3


@pytest.mark.parametrize("flag", ["--seed=1", "--mixer titans", "--start 1.25", "--widths 1"])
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


def test_how_a_sweep_is_spelt_or_split_keeps_its_finished_runs(corpus):
    prepare([corpus], out=Path("tok"))
    for more in "--data tok", "--data tok/ --micro-batch 1", "--data . --threads 1 --lr 0.003":
        sweep.main(f"headline --seeds 1 {FLAGS} {more}".split())
    sweep.main(f"headline --seeds 1 {FLAGS} --data .".split())
    assert len(rows()) == trained() == 3
    assert not any(row["paper"] for row in rows())  # the paper's are not nats a byte


@pytest.mark.figures
def test_custom_arms_on_fresh_seeds(corpus, capsys):
    arms = ["--arm", "plain=", "--arm", "more=--widths 256 128 128", "--arm", "fast=--lr=0.01"]
    sweep.main(["custom", *arms, *f"--first-seed 7 --seeds 2 {FLAGS} --lr 0.005".split()])
    assert [(row["seed"], row["baseline"]) for row in rows()] == [(s, "plain") for s in "777888"]
    rates = [json.loads(Path(r["run"], "result.json").read_bytes())["config"]["lr"] for r in rows()]
    assert rates == [0.005, 0.005, 0.01] * 2
    assert len({row["settings"] for row in rows()}) == 3
    output = capsys.readouterr().out
    assert re.search(r"more .*\+23.\d+% parameters", output) and output.count("% parameters") == 1
    assert all(row["run"] in output for row in rows())


@pytest.mark.parametrize(
    "arm, cause",
    [
        ("b --lr 1", "NAME"),
        ("b=--lr 3e-3", "same run"),
        ("=1+1=", "NAME"),
        ("a=", "new name"),
        ("b=--context 32", "alike"),
        ("b=--lr '", "quotation"),
    ],
)
def test_a_bad_arm_is_refused(arm, cause, corpus):
    with pytest.raises(SystemExit, match=cause):
        sweep.main(["custom", "--arm", "a=", "--arm", arm, "--data", corpus])


def test_a_sweep_stops_if_its_tokens_are_replaced(corpus, monkeypatch):
    def swap(*args):
        add_row(*args)
        shutil.rmtree("tok")
        prepare([corpus], max_tokens=999, out=Path("tok"))

    add_row = workers.add_row
    prepare([corpus], out=Path("tok"))
    monkeypatch.setattr(workers, "add_row", swap)
    assert "changed during" in error_of(f"headline {FLAGS} --data tok", sweep.main)
    assert len(rows()) == 1


@posix
def test_workers_split_the_runs_and_take_over_from_one_that_is_killed(corpus):
    command = f"headline --seeds 2 {FLAGS} --steps 100 --threads 1".split()
    start = [sys.executable, "-m", "experiments.sweep", *command]
    with subprocess.Popen(start, env=os.environ | {"PYTHONPATH": str(ROOT)}) as killed:
        while killed.poll() is None and not list(Path("runs/sweep").glob("*/ckpt.pt")):
            time.sleep(0.005)
        killed.kill()
    assert not trained()
    with ThreadPoolExecutor() as pool:
        other = pool.submit(subprocess.run, start, env=os.environ | {"PYTHONPATH": str(ROOT)})
        sweep.main([*command, "--jobs", "2"])
    assert other.result().returncode == 0
    assert len(Path("runs/sweep/results.csv").read_bytes().splitlines()) == 1 + 6
    assert [row["seed"] for row in rows()] == list("000111")
    logs = [path.read_text("utf-8") for path in Path("runs/sweep").glob("*.log")]
    assert [log.count("validation loss") for log in logs] == [1] * 6
    again = train.train(shlex.split(rows()[0]["command"])[2:])
    assert f"{again['val_loss']:.5f}" == rows()[0]["val_loss"]


def test_each_gpu_gets_a_worker(monkeypatch):
    monkeypatch.setattr(workers, "pick_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert workers.worker_devices(parse(""), 10**9, None, 9) == ["cuda:0", "cuda:1"]
    assert workers.worker_devices(parse("--device cuda:1"), 10**9, None, 9) == ["cuda:1"]
