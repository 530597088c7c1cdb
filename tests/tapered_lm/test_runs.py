import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import (
    MERGES,
    ROOT,
    SMALL,
    assert_same_run,
    before_step,
    ctrl_c,
    error_of,
    posix,
    prose,
    run,
    scores,
    weights,
    write,
)

import eval as evaluation
import model
import prepare_data
import taper
import train
from prepare_data import prepare
from tapered_lm import checkpoints
from tapered_lm.text import read_text
from tapered_lm.tokens import TokenFolder

pytestmark = pytest.mark.usefixtures("corpus")


@pytest.mark.parametrize("mixer", model.MIXERS)
@pytest.mark.parametrize("flags", ["--optimizer adamw", "--optimizer muon --dtype fp32"])
def test_it_resumes_bit_for_bit(mixer, flags, monkeypatch):
    flags += f" --mixer {mixer} --lr 0.02"
    run(f"{flags} --out whole")
    before_step(monkeypatch, 7, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(f"{flags} --out broken")
    assert not Path("broken/result.json").exists()
    run(f"{flags} --out broken --resume broken")  # the same command again
    assert_same_run("whole", "broken")


# train.py, but saving every 30 steps, and waiting for its signal in the middle of step 41.
WAITS = """
import sys, time, train
from tapered_lm import runs
log = runs.Run.log
def hooked(self, step, *rest):
    if step == 30:
        self.next_save = 0
    if step == 41:
        open("waiting", "w").close()
        while not self.stops:
            train.say("waiting")
            time.sleep(0.01)
    log(self, step, *rest)
runs.Run.log = hooked
train.main()
"""


def waiting_run(**options):
    command = [sys.executable, "-c", WAITS, *SMALL.split(), "--steps", "60", "--out", "broken"]
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **options)
    while process.poll() is None and not Path("waiting").exists():
        time.sleep(0.01)
    return process


@posix
@pytest.mark.parametrize(
    "ending, saved", [("SIGKILL", 30), ("SIGTERM", 41), ("SIGHUP", 41), ("closed pipe", 41)]
)
def test_a_process_that_is_ended_resumes_bit_for_bit(ending, saved):
    run("--steps 60 --out whole")
    hangs_up = lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)  # noqa: E731
    process = waiting_run(stdout=subprocess.PIPE, preexec_fn=hangs_up)
    assert "still writing" in error_of("--resume broken")
    if ending == "closed pipe":
        process.stdout.close()
    else:
        process.send_signal(getattr(signal, ending))
    assert process.wait() != 0 and checkpoints.load(Path("broken"))["step"] == saved
    train.run(resume="broken")
    assert_same_run("whole", "broken")
    assert not list(Path("broken").glob(".*"))


def test_running_twice_never_overwrites():
    run(), run()
    assert len(list(Path("runs").glob("*/result.json"))) == 2
    assert "not empty" in error_of(f"{SMALL} --out runs/attention-cosine-1")


def test_resuming_refuses_other_settings_and_other_data():
    folder = Path(run("--out a")["config"]["data"])
    assert "--lr cannot change" in error_of("--resume a --lr 0.5")
    other = prepare(["corpus.txt"], max_tokens=999)
    assert "not the data" in error_of(f"--resume a --data {other}")
    with (folder / "train.bin").open("r+b") as file:
        file.write(b"\1\0")
    assert "train.bin has changed" in error_of("--resume a")


def test_a_diverged_run_stops_and_keeps_a_good_checkpoint():
    assert "lower --lr" in error_of(f"{SMALL} --lr 1e20 --out a")
    assert all(weight.isfinite().all() for weight in weights("a").values())
    assert not Path("a/result.json").exists()


def test_the_first_ctrl_c_is_acknowledged_inside_the_step_and_the_second_leaves(monkeypatch, capfd):
    def twice():
        ctrl_c()
        assert "Ctrl-C again" in capfd.readouterr().err
        ctrl_c()

    before_step(monkeypatch, 7, twice)
    assert error_of(f"{SMALL} --out a") == "130" and checkpoints.load(Path("a"))["step"] == 0


@pytest.mark.parametrize("again", ["--resume a", f"{SMALL} --out a"])
def test_a_run_killed_in_its_first_save_starts_again_there(again, monkeypatch):
    run("--out whole")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda *_: sys.exit("killed"))
        error_of(f"{SMALL} --out a")
    write("a/.ckpt.pt.partial-x/ckpt.pt", "half")
    train.main(again.split())
    assert_same_run("whole", "a")
    assert sorted(os.listdir("a")) == sorted(os.listdir("whole"))


def test_a_run_that_ends_far_worse_than_guessing_has_diverged():
    assert "guessing gives 5.5" in error_of(f"{SMALL} --lr 10 --out a")
    assert not Path("a/result.json").exists()


def test_a_run_stops_if_its_tokens_change_but_not_if_they_are_touched(monkeypatch):
    path = prepare(["corpus.txt"]) / "train.bin"
    before_step(monkeypatch, 7, lambda: os.utime(path, (0, 0)))
    run()
    before_step(monkeypatch, 7, lambda: path.write_bytes(path.read_bytes()[::-1]))
    assert "changed during the run" in error_of(SMALL)


def test_a_resumed_run_keeps_its_widths_when_the_schedule_is_edited(monkeypatch):
    whole = run("--layers 5 --out whole")
    before_step(monkeypatch, 7, ctrl_c)
    error_of(f"{SMALL} --layers 5 --out a")
    monkeypatch.setitem(taper.SCHEDULES, "cosine", lambda x: 1 - x**4)
    assert train.run(resume="a")["val_loss"] == whole["val_loss"]


def log_of(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_bytes().splitlines()]


def test_validating_changes_no_weight_and_is_logged_with_the_gradients_norm():
    result = run("--val-every 5 --val-tokens 64 --out often")
    run("--val-every 0 --out never")
    torch.testing.assert_close(weights("often"), weights("never"), rtol=0, atol=0)
    assert [row["step"] for row in log_of("often") if "val_loss" in row] == [5, 10, 15, 20]
    assert log_of("often")[-1]["val_loss"] == result["val_loss"] == result["best_val_loss"]
    assert log_of("never")[0]["grad_norm"] > 1  # so it is taken before clipping
    assert result["best_step"] == 20 and not Path("often/best.pt").exists()


def test_the_best_weights_are_kept_when_validation_turns(monkeypatch, capsys):
    flags = f"--data {write('story.txt', prose(150))} --steps 200 --batch-tokens 256 --lr 0.01"
    result = run(f"{flags} --out whole")
    assert result["best_val_loss"] < result["val_loss"] - 0.1 and result["best_step"] < 150
    assert f"at step {result['best_step']}" in capsys.readouterr().out
    for name, key in ("whole/best.pt", "best_val_loss"), ("whole/ckpt.pt", "val_loss"):
        assert scores(f"{name} --tasks val")["val"]["loss"] == pytest.approx(result[key], abs=1e-5)
    before_step(monkeypatch, 150, ctrl_c)
    error_of(f"{SMALL} {flags} --out broken")
    assert train.run(resume="broken")["best_val_loss"] == result["best_val_loss"]
    assert_same_run("whole", "broken")


def test_the_closing_commands_train_the_twin_and_compare(capsys):
    tapered = run("--seed 3 --no-tied --out a")
    advice = capsys.readouterr().out.split("Next, ")[1]
    assert advice.endswith("sweep finding\n")
    lines = [shlex.split(x) for x in advice.splitlines()[1:3]]
    twin = train.train(lines[0][1:])
    assert twin["widths"] == [64, 64]
    differing = {k for k, value in twin["config"].items() if tapered["config"][k] != value}
    assert differing == {"taper", "out"}
    evaluation.main(lines[1][1:])
    assert f"{tapered['val_loss'] - twin['val_loss']:+.4f} +-" in capsys.readouterr().out


def test_init_from_keeps_the_shape_and_the_tokenizer_on_a_fresh_schedule(monkeypatch):
    monkeypatch.setattr(prepare_data, "vocabulary", lambda _: MERGES)
    parent = run("--vocab 266 --mixer gated --lr 0.02 --out a")
    assert "--init-from" in error_of("--resume a --steps 40")
    assert "--layers cannot change" in error_of("--init-from a --layers 3")
    copied = read_text(Path("corpus.txt"))[-300:]  # what the parent trained on is not scored
    write("other.txt", copied + prose(2000, seed=1))
    child = train.run(init_from="a", data="other.txt", steps=10, lr=1e-9, out="b")
    torch.testing.assert_close(weights("b"), weights("a"), atol=1e-6, rtol=0)
    assert log_of("b")[0]["step"] == 1 and child["config"]["vocab"] == 266
    assert [(x["step"], x["data_hash"]) for x in child["parents"]] == [(20, parent["data_hash"])]
    assert copied[99:150] not in "".join(TokenFolder(Path(child["config"]["data"])).text("val"))
    before_step(monkeypatch, 7, ctrl_c)
    error_of("--init-from a --out broken")
    assert train.run(init_from="a", out="whole")["val_loss"] < parent["val_loss"]
    assert train.run(resume="broken")["parents"] == child["parents"]
    assert_same_run("whole", "broken")


def test_a_model_of_another_size_is_not_suggested_as_the_twin(corpus, capsys):
    train.run(widths=[96, 32], d_model=16, data=corpus, steps=1, batch_tokens=128, val_tokens=128)
    assert capsys.readouterr().out.endswith("mean width, 64, as --d-ff.\n")
