import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import (
    ROOT,
    SMALL,
    assert_same_run,
    before_step,
    ctrl_c,
    error_of,
    posix,
    run,
    weights,
)

import model
import train
from prepare_data import prepare
from tapered_lm import checkpoints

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
