from pathlib import Path

import pytest
from conftest import prose, text

from prepare_data import prepare
from tapered_lm.text import EOT


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("faults", [[], ["cut", "cut", "cut"], [503, "cut", 429]])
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
