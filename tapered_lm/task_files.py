"""The evaluation sets' files: finding or downloading them, and reading their rows."""

import contextlib
import json
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from taper import UserError
from tapered_lm.console import say
from tapered_lm.downloads import HUB_ROWS_API, cache_dir, download, fetch
from tapered_lm.files import locked, write_whole
from tapered_lm.records import json_records
from tapered_lm.text import lines

AI2 = "https://storage.googleapis.com/ai2-mosaic/public/"
PAUSE = 0.25  # seconds between pages of the rows API, which throttles fast callers
# file: (URL, its SHA-256, and the folder inside it if it is a zip)
# fmt: off
SIQA_ZIP = (AI2 + "socialiqa/socialiqa-train-dev.zip",
    "ee073914a0fc33265cfbcfc50ec20df9b2e07809c3f420f599138d1f394ef5c3", "socialiqa-train-dev")
DOWNLOADS = {
    "wikitext-2-raw/wiki.test.raw": (
        "https://huggingface.co/datasets/ggml-org/ci/resolve/main/wikitext-2-raw-v1.zip",
        "ef7edb566e3e2b2d31b29c1fdb0c89a4cc683597484c3dc2517919c615435a11", "wikitext-2-raw"),
    "lambada/lambada_test.jsonl": (
        "https://openaipublic.blob.core.windows.net/gpt-2/data/lambada_test.jsonl",
        "4aa8d02cd17c719165fc8a7887fddd641f43fcafa4b1c806ca8abc31fabdb226", ""),
    "piqa/valid.jsonl": ("https://yonatanbisk.com/piqa/data/valid.jsonl",
        "93503cc97c679e459b065c3d13e848282e44b2a25213985bed3e5d458abef72d", ""),
    "piqa/valid-labels.lst": ("https://yonatanbisk.com/piqa/data/valid-labels.lst",
        "b4192dc3a2a0363d9d60ccf79800cbbe2f32ebb17726efdde6970e0b8131bceb", ""),
    "winogrande/dev.jsonl": (AI2 + "winogrande/winogrande_1.1.zip",
        "3619ab104d8be2977b25c90ff420cb42d491707dcc75362a1e5d22bc082b7318", "winogrande_1.1"),
    "siqa/dev.jsonl": SIQA_ZIP,
    "siqa/dev-labels.lst": SIQA_ZIP,
    "boolq/val.jsonl": ("https://dl.fbaipublicfiles.com/glue/superglue/data/v2/BoolQ.zip",
        "853fbe7922f70c59629f06a39e8d9ca440c3d740e760fd3b87a5ddf3dcba2436", "BoolQ"),
}
# fmt: on
# These exist only as parquet, which the Hub's rows API serves as JSON: (dataset, config, split)
HUB_ROWS = {
    "hellaswag/hellaswag_val.jsonl": ("Rowan/hellaswag", "default", "validation"),
    "arc/ARC-Easy-Test.jsonl": ("allenai/ai2_arc", "ARC-Easy", "test"),
    "arc/ARC-Challenge-Test.jsonl": ("allenai/ai2_arc", "ARC-Challenge", "test"),
}


class Inputs(contextlib.ExitStack):
    """Reads what the wanted tasks need. A dead host costs its own task, and the exit status."""

    def __init__(self, wanted: Sequence[str]) -> None:
        super().__init__()
        self.wanted, self.failed = wanted, dict[str, None]()
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.push(self.report)

    def read(self, task: str, reader: Callable[..., Any], *args: Any) -> Any:
        try:
            return reader(*args) if task in self.wanted else None
        except OSError as error:
            self.failed[task] = None
            say(f"skipping {task}: {error}")

    def report(self, error: object, *_: object) -> None:
        if self.failed and not error:
            raise UserError(f"not scored: {', '.join(self.failed)}")


def hub_rows(dataset: str, config: str, split: str, rows: int) -> Iterator[bytes]:
    """JSON lines. Pages are cached one by one, so a throttled download goes on next time."""
    for offset in range(0, rows, 100):
        query = urlencode(dict(dataset=dataset, config=config, split=split, offset=offset))
        page = cache_dir() / "pages" / f"{dataset}-{config}-{offset}.jsonl"
        if not page.exists():
            say(f"downloading {dataset} {config}: row {offset} of {rows}")
            body = b"".join(fetch(f"{HUB_ROWS_API}?{query}&length=100"))
            try:
                records = [item["row"] for item in json.loads(body)["rows"]]
            except (ValueError, KeyError, TypeError):
                records = []
            if len(records) != min(100, rows - offset):
                raise OSError(f"{HUB_ROWS_API} did not send the rows of {dataset} from {offset}")
            write_whole(page, (json.dumps(r).encode() + b"\n" for r in records))
            time.sleep(PAUSE)
        yield page.read_bytes()


def locate(file: str, rows: int, data_dir: Path | None) -> Path:
    """A file under --data-dir, or else in the cache, where it is downloaded on first use."""
    path = (data_dir or cache_dir()) / file
    if path.exists():
        return path
    if data_dir:
        # A part of a set may stand in for it, such as hellaswag_val_activitynet.jsonl.
        subsets = list(path.parent.glob(f"{path.stem}_*{path.suffix}"))
        if len(subsets) != 1:
            raise UserError(f"{path} is missing")
        return subsets[0]
    with locked(path, wait=True):
        if file in HUB_ROWS:
            write_whole(path, hub_rows(*HUB_ROWS[file], rows))
        else:
            url, sha256, folder = DOWNLOADS[file]
            source = download(url, sha256)
            member = zipfile.Path(source, f"{folder}/{path.name}") if folder else source
            write_whole(path, [member.read_bytes()])
    return path


def read_questions(paths: Sequence[Path], ask: Callable[[dict[str, Any]], Any]) -> list[Any]:
    """ask(row) for each JSON line of the first file. A second file holds the rows' labels."""
    path, *label_files = paths
    records, questions = list(json_records(path)), []
    if not records:
        raise UserError(f"{path} is empty")
    labels = [(n, x) for file in label_files for n, x in enumerate(lines(file), 1) if x.strip()]
    if label_files and len(labels) != len(records):
        raise UserError(f"{path} has {len(records)} rows, {label_files[0]} has {len(labels)}")
    for i, (number, record) in enumerate(records):
        place = f"{path}, line {number}"
        row = {key: value for key, value in record.items() if value is not None}
        if labels:
            place, row["label"] = f"{place} and {label_files[0]}, line {labels[i][0]}", labels[i][1]
        if isinstance(row.get("label"), str):  # spreadsheets write TRUE, and some exports "true"
            row["label"] = {"true": 1, "false": 0}.get(row["label"].strip().lower(), row["label"])
        try:
            question = ask(row)
            if question.gold not in range(len(question.candidates)):
                raise ValueError("the label is not one of the answers")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"no field {error}" if isinstance(error, KeyError) else error
            raise UserError(f"{place}: {cause}") from None
        questions.append(question)
    return questions
