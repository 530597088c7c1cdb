"""Reading text, a bounded piece at a time."""

import codecs
import contextlib
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from taper import UserError

EOT = "<|endoftext|>"
BLOCK = 1 << 16  # characters that are read and tokenised at a time
Text = Iterable[str]  # one file or corpus, a block at a time
LONGEST_LINE = 1 << 26  # characters in one record
WE_READ = "we read plain text, JSON lines and CSV, gzipped or not"
OTHER_FORMATS = """.7z .arrow .bin .bz2 .db .doc .docx .epub .feather .h5 .htm .html .ipynb .lz4
    .mobi .npy .npz .ods .odt .pages .parquet .pdf .pickle .pkl .pptx .pt .rar .rtf .sqlite .tar
    .tgz .xls .xlsx .xml .xz .zip .zst .zstd""".split()


def blocks(file: IO[str]) -> Text:
    with file:
        yield file.read(BLOCK).removeprefix("\N{BYTE ORDER MARK}")
        yield from iter(lambda: file.read(BLOCK), "")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_plainly_utf8(file: IO[bytes], encoding: str) -> bool:
    """Valid UTF-8 that `encoding` would read differently. Longer texts are not that by accident."""
    utf8, differs = codecs.getincrementaldecoder("utf-8")(), "a".encode(encoding) != b"a"
    for data in iter(lambda: file.read(BLOCK), b""):
        differs = differs or not data.isascii()
        try:
            if "\0" in utf8.decode(data):
                return False
        except UnicodeError:
            return False
    return differs and not utf8.getstate()[0]


@contextlib.contextmanager
def opened(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Whatever goes wrong as it is read, the message names the file."""
    if suffix_of(path) in OTHER_FORMATS:
        raise UserError(f"{path} is a {suffix_of(path)} file, and {WE_READ}: save its text as one")
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"Python knows no text encoding called {encoding}") from None
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if not codecs.lookup(encoding).name.startswith("utf-8"):
            with opener(path, "rb") as file:
                if is_plainly_utf8(file, encoding):
                    advice = "save the others as UTF-8 too, and leave out --encoding"
                    raise UserError(f"{path} is UTF-8, not {encoding}: {advice}")
        with opener(path, "rt", encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding} text, and {WE_READ}: leave it out if it is binary, or save "
            "it as UTF-8, or tell prepare_data.py the --encoding that you know it to have"
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is a damaged or cut-off gzip file: copy it again") from None


def file_text(path: Path, encoding: str = "utf-8") -> Text:
    blank = True
    with opened(path, encoding) as file:
        for text in blocks(file):
            if "\0" in text:
                raise UnicodeError
            blank = blank and not text.strip()
            yield text
    if blank:
        raise UserError(f"{path} is empty: leave it out, or put text in it")


def lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    with opened(path, encoding) as file:
        for line in iter(lambda: file.readline(LONGEST_LINE), ""):
            if "\0" in line:
                raise UnicodeError
            if len(line) == LONGEST_LINE:
                raise UserError(f"{path} has a line of over {LONGEST_LINE:,} characters")
            yield line.removeprefix("\N{BYTE ORDER MARK}")  # joined files have one each


def beginning(text: Text, characters: int) -> str:
    """No more is read than that."""
    parts = []
    for block in text:
        parts.append(block[:characters])
        if (characters := characters - len(block)) <= 0:
            break
    return "".join(parts)


def read_text(path: Path) -> str:
    return "".join(file_text(path))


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
