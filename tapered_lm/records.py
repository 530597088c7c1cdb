"""Files of records: JSON lines, and tables as spreadsheets save them."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from taper import UserError
from tapered_lm.files import write_whole
from tapered_lm.text import EOT, LONGEST_LINE, Text, file_text, lines, suffix_of

JSON_LINES, TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
DELIMITERS = ",;\t|"


class NoField(UserError):
    pass


def json_records(path: Path, encoding: str = "utf-8") -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record, after its line's number."""
    for number, line in enumerate(lines(path, encoding), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise UserError(f"{path}, line {number}: each line must be one whole JSON object")
            yield number, record


class Table(NamedTuple):
    delimiter: str
    above: list[str]  # the lines before the header, such as a title
    header: list[str]
    rows: Iterator[tuple[int, list[str]]]  # each after its line's number; none is blank

    @property
    def names(self) -> list[str]:
        return [column_name(cell) for cell in self.header]


def column_name(cell: str) -> str:
    return "_".join(cell.lower().split())


def cells_of(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])


def is_data(cells: list[str], above: Iterable[list[str]]) -> bool:
    """A row that only happens to hold the word `text`: what stands above it is no title."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in above]
    has_number = any(cell.strip().isdigit() for cell in cells)
    return any(n > 1 and (n >= len(cells) or has_number) for n in filled)


def read_table(path: Path, wanted: Sequence[str], encoding: str = "utf-8") -> Table:
    """The header is the first line that has the wanted columns. It also shows the delimiter."""
    csv.field_size_limit(LONGEST_LINE)
    source, needed = lines(path, encoding), set(map(column_name, wanted))
    top = list(itertools.islice(source, 20))
    for i, delimiter in itertools.product(range(len(top)), DELIMITERS):
        header, above = cells_of(top[i], delimiter), (cells_of(x, delimiter) for x in top[:i])
        if needed <= set(map(column_name, header)) and not is_data(header, above):
            if any(list(map(column_name, header)).count(name) > 1 for name in needed):
                raise UserError(f"{path}, line {i + 1}: two columns have the same name")
            rest = itertools.chain(top[i + 1 :], source)
            return Table(
                delimiter, top[:i], header, table_rows(path, rest, i + 1, header, delimiter)
            )
    first = next((line.strip() for line in top if line.strip()), "")
    raise NoField(f"{path} has no column {', '.join(wanted)}: its first line is {first[:200]}")


def table_rows(
    path: Path, source: Iterator[str], skipped: int, header: list[str], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    # One column shows no delimiter, so nothing in its rows is taken for one.
    reader = csv.reader(source, delimiter=delimiter if len(header) > 1 else "\x1f", strict=True)
    number = skipped + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under {len(header)} columns")
            if any(cell.strip() for cell in row):
                yield number, (row + [""] * len(header))[: len(header)]
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}: check its quotation marks") from None


def write_table(
    path: Path, rows: list[list[str]], above: str = "", errors: str = "strict", **dialect: Any
) -> None:
    csv.writer(table := io.StringIO(), **dialect).writerows(rows)
    text = above + table.getvalue()
    # Excel needs the mark to see that anything but ASCII is UTF-8.
    write_whole(path, [text.encode("utf-8" if text.isascii() else "utf-8-sig", errors)])


def field_values(path: Path, field: str, encoding: str) -> Iterator[str]:
    if suffix_of(path) in TABLES:
        table = read_table(path, [field], encoding)
        column = table.names.index(column_name(field))
        yield from (row[column] for _, row in table.rows)
        return
    for number, record in json_records(path, encoding):
        if field not in record:
            has = ", ".join(record)[:200]
            raise NoField(f"{path}, line {number}, has no field {field}, only {has}")
        if not isinstance(record[field], str | None):
            raise NoField(f"{path}, line {number}: its field {field} is not text")
        # Half of an emoji is valid JSON, but has no UTF-8.
        yield (record[field] or "").replace("\r\n", "\n").encode(errors="replace").decode()


def documents(path: Path, field: str = "text", encoding: str = "utf-8") -> Text:
    """A file's text. In JSON lines and tables, each record's `field` is one document."""
    if suffix_of(path) not in JSON_LINES + TABLES:
        yield from file_text(path, encoding)
        return
    count = 0
    try:
        for text in filter(str.strip, field_values(path, field, encoding)):
            count += 1
            yield text if text.rstrip().endswith(EOT) else text + EOT
    except NoField as error:
        raise NoField(f"{error}: name the one to read with prepare_data.py --field") from None
    if not count:
        raise NoField(f"{path} has no text under {field}")
