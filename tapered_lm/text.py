"""Reading text, a bounded piece at a time."""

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
        raise UserError(
            f"{path} is not {encoding} text: leave it out if it is binary, or name its encoding, "
            "as in prepare_data.py --encoding cp1252 (or utf-16)"
        ) from None
    except LookupError:
        raise UserError(f"Python knows no text encoding called {encoding}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise UserError(f"{path} is a damaged or cut-off gzip file: copy it again") from None
    if blank:
        raise UserError(f"{path} is empty: leave it out, or put text in it")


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
