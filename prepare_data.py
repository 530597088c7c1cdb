"""Text in, token folder out: the tokenizer, downloads, and a stream from one to the other.

A token folder holds train.bin and val.bin (bare little-endian uint16) and meta.json.
"""

import argparse
import codecs
import contextlib
import gzip
import hashlib
import itertools
import json
import os
import re
import sys
import sysconfig
import tempfile
import time
import tokenize
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np
import tiktoken
import tiktoken.load
from tiktoken_ext.openai_public import r50k_pat_str

FORMAT = 1
EOT = "<|endoftext|>"
BLOCK = 1 << 16  # characters that are read and tokenised at a time
HELD_OUT = 500_000  # most tokens taken for validation from a corpus that has no such split
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tex", ".py")
CORPORA = ("stdlib", "shakespeare", "tinystories", "wikitext-103", "fineweb-edu")

HUB = "https://huggingface.co"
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
RETRY_SECONDS = (1, 4, 15)

Text = Iterable[str]  # one file or corpus, a block at a time
Tokens = Iterator[np.ndarray]


def say(message: str) -> None:
    """Print in ASCII, which every console can show."""
    print(message.encode("ascii", "backslashreplace").decode(), flush=True)


# ---- The tokenizer


def vocabulary(size: int) -> list[str]:
    """Each token's bytes, spelt in Latin-1 so that they fit in JSON. EOT follows as the last id.

    OURS: the first N merges of a BPE are themselves a BPE, so GPT-2's serves for any size.
    """
    if not 257 <= size <= 50257:
        raise ValueError(f"--vocab must be from 257 (bytes) to 50257 (all of GPT-2), not {size}")
    if size == 257:
        return [chr(byte) for byte in range(256)]
    names = "merges.txt", "vocab.json"
    try:
        merges, ids = (str(download(URLS["gpt2"] + name)) for name in names)
    except OSError as error:
        raise OSError(f"{error}: --vocab 257 needs no download") from None
    merges_hash, ids_hash = (SHA256[name] for name in names)
    ranks = tiktoken.load.data_gym_to_mergeable_bpe_ranks(merges, ids, merges_hash, ids_hash)
    return [token.decode("latin-1") for token in sorted(ranks, key=ranks.__getitem__)[: size - 1]]


def tokenizer(tokens: Sequence[str]) -> tiktoken.Encoding:
    ranks = {token.encode("latin-1"): rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding(
        "gpt2-cut", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={EOT: len(tokens)}
    )


# ---- Text to tokens


def pieces(texts: Iterable[Text]) -> Iterator[str]:
    """The texts, each ending in EOT, in bounded pieces that are cut where no token spans."""
    last_word_end = re.compile(r".*\S(?=[ \n])", re.DOTALL)
    for text in texts:
        rest, ended = "", True  # ended: nothing but whitespace since the text's own last EOT
        for more in text:
            rest += more
            while len(rest) > BLOCK:
                if match := last_word_end.match(rest, 0, BLOCK):
                    cut = match.end()
                else:  # one enormous word: cut anywhere but inside an EOT
                    at = rest.find(EOT, BLOCK - 2 * len(EOT), BLOCK)
                    cut = at if at > 0 else BLOCK - len(EOT)
                piece, rest = rest[:cut], rest[cut:]
                ended = piece.endswith(EOT)
                yield piece
        ended = rest.rstrip().endswith(EOT) if rest.strip() else ended
        yield rest if ended else rest + EOT


def encode(texts: Iterable[Text], encoding: tiktoken.Encoding) -> Tokens:
    """Token arrays in order. tiktoken releases the GIL, so threads use every core."""

    def encode_piece(piece: str) -> np.ndarray:
        if encoding.n_vocab > 257:
            return encoding.encode_to_numpy(piece, allowed_special={EOT}).astype("<u2")
        data = np.frombuffer(piece.encode().replace(EOT.encode(), b"\xff"), np.uint8)
        return data.astype("<u2") + (data == 255)  # UTF-8 never uses 255, so it can stand for 256

    # Let this thread use the tokenizer first. If a worker does, the pool runs at half the speed.
    encode_piece("It's 1 word,  or\n\n two. ")
    workers = os.cpu_count() or 1
    queue: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for piece in pieces(texts):
            queue.append(pool.submit(encode_piece, piece))
            if len(queue) > 2 * workers:  # reading no further ahead keeps memory flat
                yield queue.popleft().result()
        yield from (future.result() for future in queue)


def hold_out(stream: Tokens) -> tuple[Tokens, Tokens]:
    """Training and validation streams. Validation is the first tenth, up to HELD_OUT tokens.

    It comes from the front, so that it does not depend on how much of the corpus is read.
    """
    head, count = [], 0
    while count < 10 * HELD_OUT and (tokens := next(stream, None)) is not None:
        head.append(tokens)
        count += len(tokens)
    val, train = np.split(np.concatenate(head), [min(count // 10, HELD_OUT)])
    return itertools.chain([train], stream), iter([val])


def at_most(limit: int, stream: Tokens) -> Tokens:
    for tokens in stream:
        yield tokens[:limit]
        limit -= len(tokens)
        if limit <= 0:
            return


# ---- Token folders


def prepare(
    sources: Sequence[str],
    vocab: int = 257,
    val: str | None = None,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    out: Path | None = None,
) -> Path:
    """Tokenise named corpora, files and folders, unless that has been done. Returns the folder."""
    if max_tokens is not None and max_tokens < 1:
        raise ValueError("--max-tokens must be at least 1")
    names = [source for source in sources if source in CORPORA]
    if name := next(filter(os.path.exists, names), None):
        raise ValueError(f"{name} is both a corpus and a path here: write ./{name}, or rename it")
    train_files, val_files = split_files([s for s in sources if s not in CORPORA], val)
    # What the tokens depend on. A change to any of it, an edited file included, makes a new folder.
    stamps = [
        [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        for files in (train_files, val_files)
    ]
    inputs = [names, stamps, vocab, max_tokens, encoding, "stdlib" in names and sys.version]
    recipe = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:8]
    out = out or Path("data", f"{Path(sources[0]).resolve().name.split('.')[0]}-{vocab}-{recipe}")
    if (out / "meta.json").exists() and load_meta(out)["recipe"] == recipe:
        return out
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise ValueError(f"{out} already holds something else: delete it or choose another --out")

    tokens = vocabulary(vocab)
    bpe = tokenizer(tokens)
    corpora = [named_corpus(name) for name in names]
    train_texts = itertools.chain(
        *(train for train, _ in corpora), (file_text(path, encoding) for path in train_files)
    )
    val_texts = [] if val else [text for _, texts in corpora for text in texts]
    val_texts += [file_text(path, encoding) for path in val_files]
    say(f"preparing {' '.join(sources)} with {vocab:,} vocabulary entries")
    if val_texts:
        train_stream, val_stream = encode(train_texts, bpe), encode(val_texts, bpe)
    else:
        train_stream, val_stream = hold_out(encode(train_texts, bpe))
    if max_tokens:
        train_stream = at_most(max_tokens, train_stream)
    if "fineweb-edu" in names:
        val_stream = at_most(FINEWEB_VAL_TOKENS, val_stream)

    meta: dict[str, Any] = {"format": FORMAT, "recipe": recipe, "vocab_size": vocab}
    meta |= {"sources": [Path(source).resolve().name for source in sources], "tokenizer": tokens}
    write_folder(out, meta, {"val": val_stream, "train": train_stream})
    origin = f" from {len(val_files)} file(s), such as {val_files[0]}" if val_files else ""
    say(f"{meta['train_tokens']:,} training tokens, {meta['val_tokens']:,} for validation{origin}")
    return out


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to what this yields, and it is renamed at the end: `path` is whole or untouched."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        yield Path(scratch, "new")
        Path(scratch, "new").replace(path)


def write_folder(out: Path, meta: dict[str, Any], splits: dict[str, Tokens]) -> None:
    """Write the splits, and `meta` with their sizes and hashes added."""
    with replacing(out) as partial:
        partial.mkdir()
        for split, stream in splits.items():
            meta[f"{split}_tokens"] = write_tokens(partial / f"{split}.bin", stream)
            meta[f"{split}_hash"] = file_hash(partial / f"{split}.bin")
        if meta["val_tokens"] < 2:
            sources = " ".join(meta["sources"])
            raise ValueError(f"{sources} is too small to validate on: add more text")
        (partial / "meta.json").write_text(json.dumps(meta, indent=0), encoding="ascii")
        if out.exists():
            out.rmdir()


def write_tokens(path: Path, stream: Tokens) -> int:
    count, shown = 0, time.monotonic()
    with path.open("wb") as file:
        for tokens in stream:
            file.write(tokens.tobytes())
            count += len(tokens)
            if time.monotonic() > shown + 5:
                shown = time.monotonic()
                say(f"  {path.name}: {count:,} tokens")
    return count


def file_hash(path: Path) -> str:
    """SHA-256 of a file up to 256 MiB; of its size and 256 evenly spaced MiB of a larger one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode() if size > 1 << 28 else b"")
    with path.open("rb") as file:
        for offset in range(0, size, max(1 << 20, size >> 8)):
            file.seek(offset)
            digest.update(file.read(1 << 20))
    return digest.hexdigest()[:16]


def load_meta(folder: Path) -> dict[str, Any]:
    """A token folder's description, once its files are known to match it."""
    try:
        meta = json.loads((folder / "meta.json").read_bytes())
        if meta["format"] > FORMAT:
            raise OSError(f"{folder} is from a newer release (format {meta['format']}): upgrade")
        for split in ("train", "val"):
            if file_hash(folder / f"{split}.bin") != meta[f"{split}_hash"]:
                raise OSError(f"{folder / split}.bin has changed: delete {folder} and prepare anew")
        identity = json.dumps([meta["train_hash"], meta["val_hash"], meta["tokenizer"]])
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / 'meta.json'} is damaged: prepare the data again") from None
    return meta | {"data_hash": hashlib.sha256(identity.encode()).hexdigest()[:16]}


# ---- Your own files


def blocks(file: IO[str]) -> Text:
    with file:
        yield file.read(BLOCK).removeprefix("\N{BYTE ORDER MARK}")
        yield from iter(lambda: file.read(BLOCK), "")


def file_text(path: Path, encoding: str = "utf-8") -> Text:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    blank = True
    try:
        for text in blocks(opener(path, "rt", encoding=encoding)):
            if "\0" in text:
                raise UnicodeError
            blank = blank and not text.strip()
            yield text
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding} text: leave it out if it is binary, or name its encoding, "
            "as in prepare_data.py --encoding cp1252 (or utf-16)"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ValueError(f"{path} is a damaged or cut-off gzip file: copy it again") from None
    if blank:
        raise ValueError(f"{path} is empty: leave it out, or put text in it")


def list_files(source: str) -> list[Path]:
    path = Path(source)
    if not path.exists():
        raise ValueError(f"{source} is not a file, a folder or one of {', '.join(CORPORA)}")
    if not path.is_dir():
        return [path]
    visible = (p for p in path.rglob("*") if "/." not in "/" + p.relative_to(path).as_posix())
    files = sorted((p for p in visible if p.is_file()), key=Path.as_posix)
    texts = [p for p in files if p.name.lower().removesuffix(".gz").endswith(TEXT_SUFFIXES)]
    texts = [path for path in texts if path.stat().st_size]
    if not texts:
        raise ValueError(f"{source} has no text in {' '.join(TEXT_SUFFIXES)} files: name some")
    if others := sorted(set(files) - set(texts)):
        say(f"skipping {len(others)} file(s), empty or not named as text, such as {others[0]}")
    return texts


def split_files(sources: Sequence[str], val: str | None) -> tuple[list[Path], list[Path]]:
    """Training and validation files. No file is in both, and none is read twice."""

    def named(path: Path, words: str) -> bool:  # val.txt, wiki.valid.raw, val_00.txt.gz, val/a.txt
        name = rf"(^|[._ -])({words})[\d_-]*\.(?!py$)\w+(\.gz)?$|^({words})/"
        inside = [path.relative_to(s).as_posix() for s in sources if path.parent.is_relative_to(s)]
        return any(re.search(name, part, re.IGNORECASE) for part in [path.name, *inside])

    files = list({p.resolve(): p for source in sources for p in list_files(source)}.values())
    val_files = [path for path in files if len(files) > 1 and named(path, "val|valid|validation")]
    test_files = [path for path in files if len(files) > 1 and named(path, "test")]
    if test_files:
        say(f"not training on {len(test_files)} test file(s), such as {test_files[0]}")
    val_files = list_files(val) if val else val_files
    taken = {path.resolve() for path in val_files + test_files}
    train_files = [path for path in files if path.resolve() not in taken]
    if sources and not train_files:
        raise ValueError(f"{sources[0]} has only validation and test files: name one to train on")
    return train_files, val_files


# ---- Named corpora


def named_corpus(name: str) -> tuple[Iterable[Text], Iterable[Text]]:
    """Training texts, and validation texts if it has any. Streams are read only as needed."""
    if name == "stdlib":
        return stdlib_texts(), []
    url = URLS[name]
    if name == "shakespeare":
        return [web_text(url)], []
    if name == "tinystories":
        return [web_text(url + "train.txt")], [web_text(url + "valid.txt")]
    if name == "wikitext-103":  # a zip's index is at its end, so it cannot stream
        folder = zipfile.Path(download(url), "wikitext-103-raw/")
        train, val = (folder / f"wiki.{part}.raw" for part in ("train", "valid"))
        return [blocks(train.open(encoding="utf-8"))], [blocks(val.open(encoding="utf-8"))]
    # Shards are cut anywhere, even inside a character, and crawled text has stray bytes.
    urls = [f"{url}train_{i:06}.bin" for i in range(1, FINEWEB_SHARDS + 1)]
    train_text = codecs.iterdecode(shard_bytes(urls), "utf-8", "replace")
    val_text = codecs.iterdecode(shard_bytes([f"{url}val_000000.bin"]), "utf-8", "replace")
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


def shard_bytes(urls: Iterable[str]) -> Iterator[bytes]:
    """The text inside llm.c's shards: a header of 256 int32, then GPT-2 tokens as uint16."""
    gpt2 = tokenizer(vocabulary(50257))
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


# ---- Downloads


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


def write_whole(path: Path, pieces: Iterable[bytes], sha256: str | None = None) -> None:
    digest = hashlib.sha256()
    with replacing(path) as partial, partial.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            digest.update(piece)
        if sha256 and digest.hexdigest() != sha256:
            raise OSError(f"the download of {path.name} has the wrong checksum: try again")


def download(url: str, sha256: str | None = None) -> Path:
    path = cache_dir() / url.split("/")[-1]
    if not path.exists():
        say(f"downloading {url}")
        write_whole(path, fetch(url), sha256 or SHA256.get(path.name))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, description="Turn text into tokens.")
    add = parser.add_argument
    add("sources", nargs="+", help=f"files (.gz too), folders, or any of {', '.join(CORPORA)}")
    add("--val", help="validation file or folder (default: files named val, or the first tenth)")
    add("--vocab", type=int, default=257, help="from 257 (bytes, the default) to 50257 (GPT-2)")
    add("--max-tokens", type=int, help="stop after this many training tokens")
    add("--encoding", default="utf-8", help="of your files (default: utf-8)")
    add("--out", type=Path, help="the token folder (default: under data/)")
    try:
        say(f'ready: train with --data "{prepare(**vars(parser.parse_args()))}"')
    except (ValueError, OSError, LookupError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130, "stopped; nothing was written\n")


if __name__ == "__main__":
    main()
