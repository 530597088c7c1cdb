"""The named corpora, and GPT-2's tokenizer files: where they are, and how each is packed."""

import codecs
import hashlib
import sys
import sysconfig
import tokenize
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import tiktoken
import tiktoken.load

from tapered_lm.downloads import HUB, download, fetch
from tapered_lm.text import Text, blocks

CORPORA = ("stdlib", "shakespeare", "tinystories", "wikitext-103", "fineweb-edu")
URLS = {
    "gpt2": f"{HUB}/openai-community/gpt2/resolve/main/",
    "shakespeare": "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/"
    "tinyshakespeare/input.txt",
    "tinystories": f"{HUB}/datasets/roneneldan/TinyStories/resolve/main/TinyStoriesV2-GPT4-",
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
FINEWEB_VAL_TOKENS = 5_000_000  # the start of its validation shard
LoadTokenizer = Callable[[], tiktoken.Encoding]


def gpt2_ranks() -> dict[bytes, int]:
    names = "merges.txt", "vocab.json"
    try:
        merges, ids = (str(download(URLS["gpt2"] + name, SHA256[name])) for name in names)
    except OSError as error:
        raise OSError(f"{error}: --vocab 257 needs no download") from None
    merges_hash, ids_hash = (SHA256[name] for name in names)
    return tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, ids, merges_hash, ids_hash)


def named_corpus(name: str, gpt2: LoadTokenizer) -> tuple[Iterable[Text], Iterable[Text]]:
    """Training texts, and validation texts if it has any. Streams are read only as needed."""
    if name == "stdlib":
        return stdlib_texts(), []
    url = URLS[name]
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
    train_text = codecs.iterdecode(shard_bytes(urls, gpt2()), "utf-8", "replace")
    val_text = codecs.iterdecode(shard_bytes([f"{url}val_000000.bin"], gpt2()), "utf-8", "replace")
    return [train_text], [val_text]


def stdlib_texts() -> Iterator[Text]:
    """This Python's library, without its tests and generated tables."""
    root = Path(sysconfig.get_path("stdlib"))
    skip = {"test", "tests", "idlelib", "lib2to3", "turtledemo", "encodings", "pydoc_data"}
    modules = sys.stdlib_module_names - skip
    paths = [p for m in modules for p in [*root.glob(f"{m}.py"), *(root / m).rglob("*.py")]]
    names = [path.relative_to(root) for path in paths]
    # In a scrambled order, so that the validation set at the front is a fair sample.
    for name in sorted(names, key=lambda name: hashlib.sha256(name.as_posix().encode()).digest()):
        if skip.isdisjoint(name.parts):
            with tokenize.open(root / name) as file:
                yield [file.read()]


def web_text(url: str) -> Text:
    return codecs.iterdecode(fetch(url), "utf-8")


def shard_bytes(urls: Iterable[str], gpt2: tiktoken.Encoding) -> Iterator[bytes]:
    """The text inside llm.c's shards: a header of 256 int32, then GPT-2 tokens as uint16."""
    for url in urls:
        data, missing = b"", None  # how many tokens are still to come, once the header says
        for piece in fetch(url):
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
            raise OSError(f"{url} is not a whole shard of GPT-2 tokens")
