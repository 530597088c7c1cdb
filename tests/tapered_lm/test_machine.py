import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch
from conftest import (
    CPU,
    ROOT,
    SMALL,
    TRAIN,
    assert_same_run,
    before_step,
    ctrl_c,
    error_of,
    parse,
    run,
    slow,
)

import model
import train
from prepare_data import prepare
from tapered_lm import checkpoints, machine
from tapered_lm.tokens import TokenFolder

pytestmark = pytest.mark.usefixtures("corpus")


def test_resuming_on_other_hardware_chooses_the_precision_again(monkeypatch):
    monkeypatch.setattr(machine, "native_dtype", lambda _: "fp16")
    run("--steps 2 --out a")
    monkeypatch.setattr(machine, "native_dtype", lambda _: "fp32")
    assert train.run(resume="a")["config"]["dtype"] == "fp32"


def test_out_of_memory_names_the_flag(monkeypatch):
    monkeypatch.setattr(train, "batch_loss", lambda *_: torch.empty(2**50))
    assert "--micro-batch" in error_of(SMALL)


def test_without_a_compiler_it_goes_on_uncompiled():
    run("--no-compile --out plain")
    no_compiler = {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve())}
    command = [*TRAIN, *SMALL.split(), "--compile", "--out", "tried"]
    output = subprocess.check_output(command, env=os.environ | no_compiler, text=True)
    assert "going on without it" in output
    assert_same_run("plain", "tried")


@slow
@pytest.mark.parametrize("mixer", model.MIXERS)
def test_a_compiled_run_follows_the_plain_one_and_resumes(mixer, monkeypatch, capsys):
    flags = f"--mixer {mixer} --dtype fp32 --batch-tokens 512"
    plain = run(f"{flags} --no-compile")["val_loss"]
    assert run(f"{flags} --compile --out whole")["val_loss"] == pytest.approx(plain, abs=1e-3)
    before_step(monkeypatch, 7, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(f"{flags} --compile --out broken")
    train.run(resume="broken")
    assert "going on without it" not in capsys.readouterr().out
    assert_same_run("whole", "broken")


@pytest.mark.skipif(sys.platform != "linux", reason="tried on Linux only")
def test_two_processes_match_one_and_resume():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    launch += ["--local-addr", "127.0.0.1", "--", str(ROOT / "train.py")]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    flags = "--dtype fp32 --micro-batch 1 --steps 100 --start 1.25"
    start = [*launch, *SMALL.split(), *flags.split(), "--out"]
    subprocess.run([*start, "two"], check=True, env=env)
    two = json.loads(Path("two/result.json").read_bytes())
    assert two["val_loss"] == pytest.approx(run(flags)["val_loss"], abs=1e-4)

    process, log = subprocess.Popen([*start, "broken"], env=env), Path("broken/log.jsonl")
    while process.poll() is None and not (log.exists() and log.stat().st_size):
        time.sleep(0.005)
    process.terminate()
    process.wait()
    assert 0 < checkpoints.load(Path("broken"))["step"] < 100
    subprocess.run([*launch, "--resume", "broken"], check=True, env=env)
    assert_same_run("two", "broken")


def test_an_overflow_in_fp16_skips_every_optimizer():
    settings = parse(f"{SMALL} --dtype fp16 --optimizer muon --init fixed")
    trainer = train.set_up(settings, TokenFolder(prepare(["corpus.txt"])))
    before = {name: weight.clone() for name, weight in trainer.gpt.state_dict().items()}
    trainer.gpt.embed.weight.register_hook(lambda grad: grad + torch.inf)  # AdamW's alone
    train.loop(trainer, range(1), lambda *_: None)
    torch.testing.assert_close(trainer.gpt.state_dict(), before, rtol=0, atol=0)
    assert trainer.scaler.get_scale() == 2**15


@pytest.mark.parametrize("most, expected", [(2**40, 2**30), (2**25, 2**25), (0, None)])
def test_the_trim_threshold_is_never_set_alone(monkeypatch, most, expected):
    options = {}

    def mallopt(option, value):
        return (option == -1 or value <= most) and options.setdefault(option, value)

    monkeypatch.setattr(machine.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(machine.ctypes, "CDLL", lambda _: types.SimpleNamespace(mallopt=mallopt))
    machine.reuse_freed_memory()
    assert options == ({-3: expected, -1: 2**30} if expected else {})


@pytest.mark.parametrize(
    "chip, dtype", [("gfx906", "fp16"), ("gfx90a:xnack-", "bf16"), ("gfx1030", "fp16")]
)
def test_on_rocm_the_chip_decides_the_precision(monkeypatch, chip, dtype):
    properties = types.SimpleNamespace(gcnArchName=chip, major=9, minor=0)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert machine.native_dtype(torch.device("cuda")) == dtype


def test_a_gpus_owner_is_told_why_it_is_not_used(monkeypatch, capsys):
    def fail(*_):
        raise error

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(machine.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    error = AssertionError("Torch not compiled with CUDA enabled")
    machine.explain_unused_gpu.cache_clear()
    assert machine.pick_device(None) == CPU and "built without CUDA" in capsys.readouterr().out
    error = RuntimeError("The driver is too old\nand more")
    assert "The driver is too old)" in error_of(f"{SMALL} --device cuda")


def test_tf32_is_for_training_only(monkeypatch):
    net = types.SimpleNamespace(training=True, train=bool, eval=bool)
    net.parameters = lambda: iter([types.SimpleNamespace(is_cuda=True)])
    monkeypatch.setattr(machine, "pick_device", lambda _: torch.device("cuda"))
    with machine.torch_set_up(parse("")):
        with machine.evaluating(net):
            assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("mixer", model.MIXERS)
def test_a_step_reads_no_value_back_from_the_device(mixer, monkeypatch):
    """The meta device has no values, so any read fails. Fused AdamW alone cannot run there."""
    trainer = train.set_up(
        parse(f"{SMALL} --mixer {mixer} --dtype fp32"), TokenFolder(prepare(["corpus.txt"]))
    )
    meta, norms = torch.device("meta"), []
    on_meta = dataclasses.replace(trainer.machine, device=meta)
    trainer = trainer._replace(machine=on_meta, gpt=trainer.gpt.to(meta), optimizers=[])
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch.Tensor, "is_mps", True)  # so as to clip without foreach
    train.loop(trainer, range(1), lambda *row: norms.append(row[-1]))
    assert norms[0].is_meta
