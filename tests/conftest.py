import http.server
import json
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import eval as evaluation
import model
import prepare_data
import train
from tapered_lm import corpora, downloads, figures, settings, task_files

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
BYTES = prepare_data.tokenizer(prepare_data.vocabulary(257))
MERGES = prepare_data.vocabulary(257) + ["th", "the", " the", "at", "\n\n", " \n", "  ", "'t", "19"]

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or limits")
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")
needs_download = pytest.mark.skipif(
    not os.environ.get("TLM_TEST_DOWNLOADS"), reason="downloads GPT-2: set TLM_TEST_DOWNLOADS=1"
)
slow = pytest.mark.skipif(
    not os.environ.get("TLM_TEST_SLOW"),
    reason="compiles or trains for a while: set TLM_TEST_SLOW=1",
)


def randomise(module, std=0.3):
    """A fresh model's output projections are zero, which would hide any fault in a mixer."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(std * torch.randn_like(parameter))
    return module


def random_gpt(mixer, **changes):
    sizes = dict(vocab_size=257, d_model=16, n_head=2, widths=[48, 16], context=32, chunk=8)
    return randomise(model.GPT(model.Config(mixer=mixer, **sizes | changes)))


def prose(words, seed=0):
    rng = random.Random(seed)
    stock = "the cat sat on a mat. A dog didn't! café 1984 \n \n\n naïve 猫".split(" ")
    return " ".join(rng.choices(stock, k=words))


# ---- Files


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def tokens(folder, split):
    return np.fromfile(Path(folder, f"{split}.bin"), "<u2").tolist()


def text(folder, *splits):
    return BYTES.decode([token for split in splits for token in tokens(folder, split)])


# ---- Small runs

SMALL = "--layers 2 --d-model 32 --heads 2 --d-ff 64 --context 16 --chunk 8 --batch-tokens 64"
SMALL += " --taper cosine --steps 20 --device cpu --data corpus.txt"
TRAIN = [sys.executable, str(ROOT / "train.py")]


def parse(flags):
    return settings.new_settings(settings.read_flags(flags.split(), train.PRESETS), train.PRESETS)


def run(flags=""):
    return train.train(f"{SMALL} {flags}".split())


def error_of(flags, main=train.main):
    with pytest.raises(SystemExit) as stop:
        main(flags.split())
    return str(stop.value)


def weights(folder):
    return torch.load(f"{folder}/ckpt.pt", weights_only=True)["model"]


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert Path(a, "log.jsonl").read_bytes() == Path(b, "log.jsonl").read_bytes()


def before_step(monkeypatch, when, action):
    learning_rate = train.learning_rate

    def hooked(settings, step):
        if step == when:
            monkeypatch.setattr(train, "learning_rate", learning_rate)
            action()
        return learning_rate(settings, step)

    monkeypatch.setattr(train, "learning_rate", hooked)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


# ---- Scoring

CPU = torch.device("cpu")
BOOLQ = [{"passage": "Cats purr.", "question": f"is {i} odd", "label": i % 3 > 0} for i in range(6)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def scores(flags):
    evaluation.main(f"{flags} --device cpu --json out.json".split())
    return json.loads(Path("out.json").read_bytes())


# ---- Fixtures


@pytest.fixture
def trained(corpus):
    """The result of a run in the folder `a`."""
    return run("--taper uniform --layers 1 --d-model 16 --d-ff 16 --context 32 --steps 3 --out a")


@pytest.fixture(scope="session")
def gpt2():
    return evaluation.load("gpt2", CPU)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_figures(request, monkeypatch):
    """Drawing would take most of a small run's time."""
    if "figures" not in request.keywords:
        monkeypatch.setattr(figures, "panels", lambda *_, **__: [])


@pytest.fixture
def corpus():
    Path("corpus.txt").write_text(prose(5000), encoding="utf-8")
    return "corpus.txt"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves server.files. Each entry of server.faults spoils one reply: a status, or a name."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        server.credentials.append(self.headers.get("Authorization"))
        fault = server.faults.pop(0) if server.faults else None
        body = server.files.get(self.path)
        if fault == "drop":
            return self.connection.close()
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            self.send_header(*fault[1:])
            return self.end_headers()
        if body is None or isinstance(fault, int):
            return self.send_error(fault if isinstance(fault, int) else 404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        body = body[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        body = body[: len(body) // 2] if fault == "cut" else body
        try:
            for i in range(0, len(body), 1 << 16):
                server.sent += self.wfile.write(body[i : i + (1 << 16)])
        except ConnectionError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A loopback host that stands in for every corpus's, with an empty download cache."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.faults, server.requests, server.ranges, server.sent = {}, [], [], True, 0
    server.credentials = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    local = {name: f"{server.url}/{url.split('/')[-1]}" for name, url in corpora.URLS.items()}
    monkeypatch.setattr(corpora, "URLS", local)
    monkeypatch.setattr(downloads, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(task_files, "PAUSE", 0)
    monkeypatch.setenv("TLM_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
