"""The named corpora, and GPT-2's tokenizer files: where they are, and how each is packed."""

import codecs
import hashlib
import re
import sys
import sysconfig
import tokenize
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

import numpy as np
import tiktoken
import tiktoken.load

from taper import UserError
from tapered_lm.downloads import HUB, download, fetch, fetch_and_keep
from tapered_lm.text import EOT, Text, blocks

CORPORA = ("stdlib", "books", "shakespeare", "tinystories", "wikitext-103", "fineweb-edu")
HUGE = ("tinystories", "fineweb-edu")  # a run fetches only what it will read
GITHUB = "https://raw.githubusercontent.com"
# Each is pinned by its commit or its checksum, except fineweb-edu, for which we know neither.
URLS = {
    "gpt2": f"{HUB}/openai-community/gpt2/resolve/607a30d783dfa663caf39e06633721c8d4cfcd7e/",
    "books": f"{GITHUB}/mlschmitt/classic-books-markdown/944882722e9a96fa6cf2739dc2ea757e101f412f/",
    "shakespeare": f"{GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/"
    "data/tinyshakespeare/input.txt",
    "tinystories": f"{HUB}/datasets/roneneldan/TinyStories/resolve/"
    "f54c09fd23315a6f9c86f9dc80f725de7d8f9c64/TinyStoriesV2-GPT4-",
    "wikitext-103": f"{HUB}/datasets/mattdangerw/wikitext-103-raw/resolve/main/"
    "wikitext-103-raw-v1.zip",
    "fineweb-edu": f"{HUB}/datasets/karpathy/fineweb-edu-100B-gpt2-token-shards/resolve/main/"
    "edu_fineweb_",
}
SHA256 = {
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "wikitext-103-raw-v1.zip": "91c00ae287f0d699e18605c84afc9e45c192bc6b7797ff8837e5474655a33794",
}
FINEWEB_SHARDS = 1001


def gpt2_ranks() -> dict[bytes, int]:
    names = "merges.txt", "vocab.json"
    try:
        merges, ids = (str(download(URLS["gpt2"] + name, SHA256[name])) for name in names)
    except OSError as error:
        raise OSError(f"{error}: text at --vocab 257 needs no download") from None
    merges_hash, ids_hash = (SHA256[name] for name in names)
    return tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, ids, merges_hash, ids_hash)


def named_corpus(
    name: str, gpt2: Callable[[], tiktoken.Encoding], shards: Path
) -> tuple[Iterable[Text], list[Text]]:
    """Training texts, and validation texts if it has any. Each is fetched only as it is read."""
    if name == "stdlib":
        return stdlib_texts(), []
    url = URLS[name]
    if name == "books":
        listing = Path(__file__).with_name("books.txt").read_text(encoding="utf-8")
        train_paths, val_paths = (part.splitlines() for part in listing.split("\n\n"))
        return map(book, train_paths[1:]), [*map(book, val_paths)]
    if name == "shakespeare":
        return [web_text(url)], []
    if name == "tinystories":
        return [web_text(url + "train.txt")], [web_text(url + "valid.txt")]
    if name == "wikitext-103":  # a zip's index is at its end, so it cannot stream
        folder = zipfile.Path(download(url, SHA256[url.split("/")[-1]]), "wikitext-103-raw/")
        train, val = (folder / f"wiki.{part}.raw" for part in ("train", "valid"))
        return [blocks(train.open(encoding="utf-8"))], [blocks(val.open(encoding="utf-8"))]
    # Shards are cut anywhere, even inside a character, and crawled text has stray bytes.
    urls = [f"{url}train_{i:06}.bin" for i in range(1, FINEWEB_SHARDS + 1)]
    train_text, val_text = (
        codecs.iterdecode(shard_bytes(part, gpt2(), shards), "utf-8", "replace")
        for part in (urls, [f"{url}val_000000.bin"])
    )
    return [train_text], [val_text]


def stdlib_texts() -> Iterator[Text]:
    """This Python's library, without its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    skip = {"test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings", "pydoc_data"}
    modules = sys.stdlib_module_names - skip
    paths = [p for m in modules for p in [*root.glob(f"{m}.py"), *(root / m).rglob("*.py")]]
    if len(paths) < 100:  # Windows' embeddable Python, for one, has only a zip of bytecode
        raise UserError(
            "this Python ships without its .py files: give --data a text file, or books"
        )
    names = [path.relative_to(root) for path in paths]
    # In a scrambled order, so that the validation set at the front is a fair sample.
    for name in sorted(names, key=lambda name: hashlib.sha256(name.as_posix().encode()).digest()):
        if skip.isdisjoint(name.parts):
            with tokenize.open(root / name) as file:
                yield [file.read()]


def book(path: str) -> Text:
    """Without its title block, spaces at line ends, or runs of blank lines."""
    file = download(URLS["books"] + quote(path), name=f"books/{quote(path)}")
    parts = re.split(r"^-------[ \t]*\n", file.read_text("utf-8"), maxsplit=1, flags=re.MULTILINE)
    if len(parts) < 2:  # a network's sign-in page, perhaps
        file.unlink()
        raise OSError(f"the download of {path} is not the book: try again")
    body = "\n".join(line.rstrip(" \t") for line in parts[1].split("\n"))
    yield re.sub(r"\n\n\n+", "\n\n", body).strip() + f"\n{EOT}\n"


def web_text(url: str) -> Text:
    return codecs.iterdecode(fetch(url), "utf-8")


def shard_bytes(urls: Iterable[str], gpt2: tiktoken.Encoding, folder: Path) -> Iterator[bytes]:
    """The text inside llm.c's shards: a header of 256 int32, then GPT-2 tokens as uint16."""
    for url in urls:
        data, missing = b"", None  # how many tokens are still to come, once the header says
        kept = folder / url.split("/")[-1]
        for piece in fetch_and_keep(url, kept):
            data += piece
            if missing is None and len(data) >= 1024:
                magic, version, missing = np.frombuffer(data, "<i4", 3).tolist()
                if (magic, version) != (20240520, 1):
                    break
                data = data[1024:]
            if missing is not None:
                tokens = np.frombuffer(data, "<u2", len(data) // 2)
                data, missing = data[tokens.nbytes :], missing - len(tokens)
                yield gpt2.decode_bytes(tokens.tolist())
        if missing != 0 or data:
            kept.unlink(missing_ok=True)
            raise OSError(f"{url} is not a whole shard of GPT-2 tokens")
