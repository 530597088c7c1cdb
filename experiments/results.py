"""A sweep's CSV: one row for each run. It may have been through a spreadsheet."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from taper import UserError
from tapered_lm.files import locked
from tapered_lm.records import Table, column_name, read_table, write_table

NEEDED = ["experiment", "arm", "seed", "baseline", "val_loss"]
COLUMNS = [*NEEDED, "paper", "tokens_per_s", "widths", "data_hash", "code", "command"]
COLUMNS += ["params", "vocab", "settings", "run"]
Row = dict[str, str]


def number(column: str, cell: str) -> str:
    """As Python writes it. Raises ValueError if it is not what the column holds."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if column in ("val_loss", "paper"):  # never in the thousands, so a comma is the decimal one
        if abs(float(cell := cell.replace(",", "."))) > 700:
            raise ValueError
        return cell
    if re.fullmatch(r"\d{1,3}([,.'\s]\d{3})+([,.]\d\d?)?", cell) and column != "seed":
        cell = re.sub(r"[,.'\s](?=\d{3})", "", cell)
    value = float(cell.replace(",", "."))
    if column == "seed" and not (value.is_integer() and value >= 0):
        raise ValueError
    return str(round(value)) if math.isfinite(value) else ""


def parsed(path: Path, table: Table, line: int, cells: list[str]) -> Row:
    row = dict.fromkeys(COLUMNS, "") | dict(zip(table.names, map(str.strip, cells), strict=True))
    for column in NEEDED:
        if not row[column]:
            hint = " (a run that diverged has nan)" if column == "val_loss" else ""
            raise UserError(f"{path}, line {line}, column {column}: the cell is empty{hint}")
    for column in "seed", "val_loss", "paper", "tokens_per_s", "params", "vocab":
        try:
            row[column] = row[column] and number(column, row[column])
        except ValueError:
            place = f"{path}, line {line}, column {column}"
            raise UserError(f"{place}: {row[column]!r} is not a number that fits there") from None
    return row


def key(row: Row) -> tuple[str, str, str]:
    return row["experiment"], row["arm"], row["seed"]


def agree(a: Row, b: Row) -> bool:
    """Whether two rows tell of the same run."""
    losses = [f"{float(row['val_loss']):.5f}" for row in (a, b)]
    return losses[0] == losses[1] and all(a[x] == b[x] for x in ("baseline", "widths", "data_hash"))


def read_rows(path: Path) -> list[Row]:
    """Each run once, however often it is listed."""
    table, found = read_table(path, NEEDED), dict[tuple[str, ...], tuple[int, Row]]()
    for line, cells in table.rows:
        names = list(map(column_name, cells))
        if set(NEEDED) <= set(names):  # the header again: two files were joined
            if any(a not in ("", b) for a, b in zip(names, table.names, strict=True)):
                raise UserError(f"{path}, line {line}: put these columns in the same order")
            continue
        row = parsed(path, table, line, cells)
        first_line, first = found.setdefault(key(row), (line, row))
        if not agree(first, row):
            raise UserError(
                f"{path}, lines {first_line} and {line}, disagree about {row['arm']} with seed "
                f"{row['seed']} in {row['experiment']}: give one of them another experiment name"
            )
    return [row for _, row in found.values()]


def read_experiments(path: Path, names: Sequence[str] = ()) -> dict[str, list[Row]]:
    """The rows of those named, in that order; or of all in the file."""
    found: dict[str, list[Row]] = {}
    for row in read_rows(path):
        found.setdefault(row["experiment"], []).append(row)
    if not found:
        raise UserError(f"{path} has no rows")
    if unknown := [name for name in names if name not in found]:
        raise UserError(f"{path} has no experiment {unknown[0]}, only {', '.join(found)}")
    return {name: found[name] for name in names or found}


def add_row(path: Path, row: Row, order: Sequence[tuple[str, str, str]]) -> None:
    """In the file's own layout, keeping all that is in it. `order` says where the row belongs."""
    with locked(path, wait=True):
        table = read_table(path, NEEDED) if path.exists() else Table(",", [], COLUMNS, iter([]))
        header = table.header + [column for column in COLUMNS if column not in table.names]
        names = list(map(column_name, header))
        rows = [cells + [""] * (len(header) - len(cells)) for _, cells in table.rows]
        keys = [tuple(cells[names.index(x)].strip() for x in NEEDED[:3]) for cells in rows]
        if key(row) in keys:  # another worker was quicker
            return
        if any("," in cells[names.index("val_loss")] for cells in rows):
            row = row | {column: row[column].replace(".", ",") for column in ("val_loss", "paper")}
        later = set(order[order.index(key(row)) :])
        place = next((i for i, other in enumerate(keys) if other in later), len(rows))
        rows.insert(place, [row.get(name, "") for name in names])
        above = "".join(table.above)
        write_table(path, [header, *rows], above, delimiter=table.delimiter, lineterminator="\n")
