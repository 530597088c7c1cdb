"""Fetching files, and the cache that keeps them."""

import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from tapered_lm.console import say
from tapered_lm.files import locked, write_whole

HUB = "https://huggingface.co"
RETRY_SECONDS = (1, 4, 15)


def cache_dir() -> Path:
    return Path(os.environ.get("TLM_CACHE") or Path.home() / ".cache" / "tlm")


def fetch(url: str) -> Iterator[bytes]:
    """A URL's bytes as they arrive. A broken transfer goes on from where it stopped."""
    import requests  # here, since most runs download nothing

    done, shown, waits = 0, time.monotonic(), iter(RETRY_SECONDS)
    while True:
        status, done_before = None, done
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
        try:
            with requests.get(url, headers=headers, stream=True, timeout=30) as response:
                status = response.status_code
                response.raise_for_status()
                position = done if status == 206 else 0  # a server may ignore Range
                size = position + int(response.headers.get("Content-Length", 0))
                for data in response.iter_content(1 << 16):
                    new = data[max(done - position, 0) :]
                    position, done = position + len(data), done + len(new)
                    yield new
                    if time.monotonic() > shown + 5:
                        shown = time.monotonic()
                        say(f"  {url.split('/')[-1]}: {done / 1e6:,.0f} of {size / 1e6:,.0f} MB")
            return
        except requests.RequestException as error:
            if done > done_before:
                waits = iter(RETRY_SECONDS)
            wait = next(waits, None)
            if wait is None or not (done or status in (200, 429, 500, 502, 503, 504)):
                cause = f"HTTP {status}" if status and status >= 400 else type(error).__name__
                raise OSError(f"could not download {url} ({cause})") from None
            time.sleep(wait)


def checked(url: str, sha256: str | None) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for piece in fetch(url):
        digest.update(piece)
        yield piece
    if sha256 and digest.hexdigest() != sha256:
        raise OSError(f"the download of {url} has the wrong checksum: try again")


def download(url: str, sha256: str | None = None) -> Path:
    path = cache_dir() / url.split("/")[-1]
    if not path.exists():
        with locked(path, wait=True):
            if not path.exists():  # or another process has just fetched it
                say(f"downloading {url}")
                write_whole(path, checked(url, sha256))
    return path
