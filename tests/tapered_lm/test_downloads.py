import hashlib
from pathlib import Path

import pytest
from conftest import (
    prose,
    text,
)

from prepare_data import prepare
from tapered_lm import downloads
from tapered_lm.text import EOT


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("faults", [[], ["cut", "cut", "cut"], [503, "cut", 429], ["drop"]])
def test_a_download_survives_cuts_and_busy_hosts(server, faults, ranges):
    server.files["/input.txt"] = prose(200_000).encode()
    server.faults, server.ranges = list(faults[: 3 if ranges else 2]), ranges
    assert text(prepare(["shakespeare"]), "val", "train") == prose(200_000) + EOT


@pytest.mark.parametrize("faults", [[404], [403], [500] * 9, ["cut"] * 9])
def test_a_failed_download_is_never_taken_for_data(server, faults):
    server.files["/input.txt"] = prose(200_000).encode()
    server.faults, server.ranges = list(faults), False
    with pytest.raises(OSError, match="could not download .*input.txt"):
        prepare(["shakespeare"])
    assert not list(Path("data").glob("*"))


@pytest.mark.parametrize("header", [("Retry-After", "7"), ("RateLimit", '"api";r=0;t=7')])
def test_a_throttled_download_waits_as_long_as_it_is_asked(server, monkeypatch, header):
    waits = []
    monkeypatch.setattr(downloads.time, "sleep", waits.append)
    server.files["/a"], server.faults = b"text", [(429, *header)]
    assert b"".join(downloads.fetch(f"{server.url}/a")) == b"text" and waits == [7]


def test_the_hubs_token_goes_to_the_hub_alone(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    for url, sent in (downloads.HUB_ROWS_API, True), (f"{downloads.HUB}.example/a", False):
        assert ("Authorization" in downloads.address(url)[1]) == sent
    monkeypatch.setenv("HF_ENDPOINT", f"{server.url}/")
    assert "Authorization" not in downloads.address(downloads.HUB_ROWS_API)[1]
    other_host = server.url.replace("127.0.0.1", "localhost")
    server.files["/a"], server.faults = b"text", [(302, "Location", f"{other_host}/a")]
    for url in f"{downloads.HUB}/a", f"{other_host}/a":
        assert b"".join(downloads.fetch(url)) == b"text"
    assert server.credentials == ["Bearer made-up", None, None]


def test_a_cut_off_file_in_the_cache_is_fetched_again(server):
    server.files["/merges.txt"] = b"whole"
    request = f"{server.url}/merges.txt", hashlib.sha256(b"whole").hexdigest()
    downloads.download(*request).write_bytes(b"who")
    assert downloads.download(*request).read_bytes() == b"whole"
    assert downloads.download(*request) and len(server.requests) == 2
