import http.server
import os
import random
import threading
from pathlib import Path

import pytest
import torch

import model
import prepare_data

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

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
    settings = dict(vocab_size=257, d_model=16, n_head=2, widths=[48, 16], context=32, chunk=8)
    return randomise(model.GPT(model.Config(mixer=mixer, **settings | changes)))


def prose(words, seed=0):
    rng = random.Random(seed)
    stock = "the cat sat on a mat. A dog didn't! café 1984 \n \n\n naïve 猫".split(" ")
    return " ".join(rng.choices(stock, k=words))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def corpus():
    Path("corpus.txt").write_text(prose(5000), encoding="utf-8")
    return "corpus.txt"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves server.files. Each entry of server.faults spoils one reply: a status, or "cut"."""

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        fault = server.faults.pop(0) if server.faults else None
        body = server.files.get(self.path)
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
    server.url = f"http://127.0.0.1:{server.server_port}"
    local = {name: f"{server.url}/{url.split('/')[-1]}" for name, url in prepare_data.URLS.items()}
    monkeypatch.setattr(prepare_data, "URLS", local)
    monkeypatch.setattr(prepare_data, "RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("TLM_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
