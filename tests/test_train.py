import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, slow

import model
import train
from experiments import bench

SMALL = "--layers 2 --d-model 32 --heads 2 --d-ff 64 --context 16 --chunk 8 --batch-tokens 64"
SMALL += " --taper cosine --steps 20 --device cpu --data corpus.txt"
COMMAND = [sys.executable, str(ROOT / "train.py")]

pytestmark = pytest.mark.usefixtures("corpus")


def run(flags=""):
    return train.run(train.parse(f"{SMALL} {flags}".split()))


def error_of(flags):
    with pytest.raises(SystemExit) as stop, train.one_line_errors():
        train.run(train.parse(flags.split()))
    return str(stop.value)


def weights(folder):
    return torch.load(f"{folder}/ckpt.pt", weights_only=True)["model"]


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert Path(a, "log.jsonl").read_bytes() == Path(b, "log.jsonl").read_bytes()


def before_step(monkeypatch, when, action):
    get_batch = train.get_batch

    def hooked(args, step):
        if step == when:
            monkeypatch.setattr(train, "get_batch", get_batch)
            action()
        return get_batch(args, step)

    monkeypatch.setattr(train, "get_batch", hooked)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("mixer", model.MIXERS)
@pytest.mark.parametrize("flags", ["--optimizer adamw", "--optimizer muon --dtype fp32"])
def test_it_learns_and_resumes_bit_for_bit(mixer, flags, monkeypatch):
    flags += f" --mixer {mixer} --lr 0.02"
    assert run(f"{flags} --out whole")["val_loss"] < 3.2  # from ln 257 = 5.5
    before_step(monkeypatch, 7, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(f"{flags} --out broken")
    assert not Path("broken/result.json").exists()
    run(f"{flags} --out broken --resume broken")  # the same command again
    assert_same_run("whole", "broken")


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("kind", ["SIGTERM", "SIGKILL"])
def test_a_killed_process_resumes_bit_for_bit(kind):
    run("--steps 300 --out whole")
    process = subprocess.Popen([*COMMAND, *SMALL.split(), "--steps", "300", "--out", "broken"])
    log = Path("broken/log.jsonl")
    while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") > 1):
        time.sleep(0.005)
    process.send_signal(getattr(signal, kind))
    assert process.wait() != 0
    train.run(train.parse(["--resume", "broken"]))
    assert_same_run("whole", "broken")


def test_the_result_matches_a_plain_evaluation():
    result = run("--dtype fp32 --out a")
    assert result == json.loads(Path("a/result.json").read_bytes())
    gpt = model.GPT(model.Config(257, 32, 2, result["widths"]))
    gpt.load_state_dict(weights("a"))
    val = torch.tensor(np.fromfile(Path(result["config"]["data"], "val.bin"), "<u2").astype(int))
    rows = val.unfold(0, 17, 16)
    loss = F.cross_entropy(gpt(rows[:, :-1]).transpose(1, 2), rows[:, 1:]).item()
    assert result["val_loss"] == pytest.approx(loss, abs=1e-5)
    assert result["val_bpb"] == pytest.approx(loss / math.log(2), abs=1e-5)
    assert result["params"] == sum(p.numel() for p in gpt.parameters())


def test_the_micro_batch_does_not_change_the_result():
    whole, split = (run(f"--dtype fp32 --micro-batch {n}")["val_loss"] for n in (4, 3))
    assert split == pytest.approx(whole, abs=1e-5)


def test_fp16_with_a_scaler_follows_fp32():
    half, full = (run(f"--dtype {dtype}")["val_loss"] for dtype in ("fp16", "fp32"))
    assert half == pytest.approx(full, abs=0.02)


def test_a_pass_reads_every_window_once():
    np.arange(16 * 12 + 1, dtype="<u2").tofile("train.bin")
    args = train.parse([*SMALL.split(), "--data", "."])
    rows = torch.cat([train.get_batch(args, step) for step in range(3)])
    assert sorted(rows[:, 1:].flatten().tolist()) == list(range(1, 16 * 12 + 1))
    args.seed = 1
    assert not torch.equal(train.get_batch(args, 0), rows[:4])


def test_the_rate_warms_up_then_follows_a_cosine():
    args = train.parse("--steps 100 --warmup 0.2 --lr 1".split())
    rates = [train.learning_rate(args, step) for step in (0, 19, 20, 60, 99)]
    assert rates == pytest.approx([0.05, 1, 1, 0.5, 0], abs=1e-3)


@pytest.mark.parametrize("preset", ["124m", "440m", "760m", "1.3b"])
def test_a_preset_is_the_size_of_its_name(preset):
    size = float(preset[:-1]) * {"m": 1e6, "b": 1e9}[preset[-1]]
    config = train.model_config(train.parse(["--preset", preset, "--taper", "cosine"]))
    assert train.count_parameters(config) == pytest.approx(size, rel=0.05)


@slow
@pytest.mark.parametrize("mixer", model.MIXERS)
@pytest.mark.parametrize("preset", ["440m", "1.3b"])
def test_large_presets_fit_in_80_gb(preset, mixer):
    """What real, uncompiled blocks hold for backward on one row, scaled to the whole model."""
    args = train.parse(["--preset", preset, "--mixer", mixer])
    config, h = train.model_config(args), torch.randn(1, args.context, args.d_model)
    block = model.Block(config, args.d_ff)
    model.initialise(block, config)

    def peak(depth):
        with torch.autocast("cpu"):
            stack = torch.nn.Sequential(*[block] * depth)
            return bench.peak_memory(lambda: stack(h.requires_grad_()), h.device)

    row = args.layers * (peak(2) - peak(1)) + 8 * args.context * args.vocab
    # A parameter takes 18 bytes: itself, its gradient and Adam's two moments, and a bf16 copy.
    total = args.micro_batch * row + 18 * train.count_parameters(config)
    print(f"{preset} {mixer}: {row / 1e9:.1f} GB a row, {total / 1e9:.0f} GB in all")
    assert 20e9 < total < 72e9


def test_resuming_on_other_hardware_chooses_the_precision_again(monkeypatch):
    monkeypatch.setattr(train, "native_dtype", lambda _: "fp16")
    run("--steps 2 --out a")
    monkeypatch.setattr(train, "native_dtype", lambda _: "fp32")
    assert train.run(train.parse(["--resume", "a"]))["config"]["dtype"] == "fp32"


def test_running_twice_never_overwrites():
    run(), run()
    assert len(list(Path("runs").glob("*/result.json"))) == 2
    assert "not empty" in error_of(f"{SMALL} --out runs/attention-cosine-1")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--heads 3", "3 heads"),
        ("--lr nan", "--lr"),
        ("--start 3", "cannot be 3"),
        ("--device nonesuch", "--device nonesuch"),
        ("--data nowhere", "nowhere is not"),
        ("--context 4096", "corpus.txt is too small"),
        ("--vocab 100", "--vocab"),
        ("--resume nowhere", "no ckpt.pt"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, cause):
    message = error_of(f"{SMALL} {flags}")
    assert cause in message and "\n" not in message and not Path("runs").exists()


def test_resuming_refuses_other_settings_and_other_data():
    folder = Path(run("--out a")["config"]["data"])
    assert "--lr cannot change" in error_of("--resume a --lr 0.5")
    other = train.prepare_data.prepare(["corpus.txt"], max_tokens=999)
    assert "not the data" in error_of(f"--resume a --data {other}")
    with (folder / "train.bin").open("r+b") as file:
        file.write(b"\1\0")
    assert "train.bin has changed" in error_of("--resume a")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_damaged_checkpoint_gets_one_line_and_runs_no_code():
    run("--out a")
    path = Path("a/ckpt.pt")
    good = path.read_bytes()
    at = good.index(weights("a")["embed.weight"].numpy().tobytes())
    for bad in b"", good[:-99], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]:
        path.write_bytes(bad)
        assert "damaged" in error_of("--resume a")
    torch.save({"format": 1, "model": Trap()}, path)
    assert "damaged" in error_of("--resume a") and not Path("sprung").exists()
    torch.save({"format": train.FORMAT + 1}, path)
    assert "newer release" in error_of("--resume a")


def test_a_checkpoint_from_another_model_py_is_not_called_damaged(monkeypatch):
    run("--steps 1 --mixer gated --out a")
    monkeypatch.setitem(model.MIXERS, "gated", model.MIXERS["attention"])
    assert re.search("needs the model.py .*gate.weight", error_of("--resume a"))
    monkeypatch.delitem(model.MIXERS, "gated")
    assert re.search("needs the model.py .*no mixer 'gated'", error_of("--resume a"))


def test_a_diverged_run_stops_and_keeps_a_good_checkpoint():
    assert "lower --lr" in error_of(f"{SMALL} --lr 1e20 --out a")
    assert all(weight.isfinite().all() for weight in weights("a").values())
    assert not Path("a/result.json").exists()


def test_out_of_memory_names_the_flag(monkeypatch):
    monkeypatch.setattr(train, "batch_loss", lambda *_: torch.empty(2**50))
    assert "--micro-batch" in error_of(SMALL)


def test_without_a_compiler_it_goes_on_uncompiled():
    run("--no-compile --out plain")
    no_compiler = {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve())}
    command = [*COMMAND, *SMALL.split(), "--compile", "--out", "tried"]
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
    train.run(train.parse(["--resume", "broken"]))
    assert "going on without it" not in capsys.readouterr().out
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("mixer", ["titans", "hope"])
@pytest.mark.parametrize("lengths", [(768, 1024), (2560, 4096)])  # the longer are recomputed
def test_more_chunks_do_not_mean_more_to_compile(mixer, lengths):
    def nodes_compiled(length):
        nodes = []
        torch.compiler.reset()
        gpt = model.GPT(model.Config(257, 16, 2, [16], mixer, context=256, chunk=64))
        count = lambda graph, _: nodes.append(len(graph.graph.nodes)) or graph  # noqa: E731
        torch.compile(gpt, backend=count, dynamic=False)(torch.zeros(2, length, dtype=torch.long))
        return sum(nodes)

    assert nodes_compiled(lengths[0]) == nodes_compiled(lengths[1]) > 0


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
    assert 0 < train.load_checkpoint(Path("broken"))["step"] < 100
    subprocess.run([*launch, "--resume", "broken"], check=True, env=env)
    assert_same_run("two", "broken")
