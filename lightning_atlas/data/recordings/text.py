"""Reading CSV and TSV files as people save them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np

from lightning_atlas.data.recordings.layout import (
    Decimal,
    Row,
    find_decimal,
    find_header,
    find_separator,
)
from lightning_atlas.data.recordings.table import Table, clean_text
from lightning_atlas.errors import InputError
from lightning_atlas.storage import open_text

_HEAD_ROWS = 500
_ROWS_AT_ONCE = 256  # Few enough to be freed before the garbage collector has to trace them.


def read_text(path: Path, decimal: Decimal | None = None) -> Table:
    """Read a table with an optional title, header and row of units. Blank rows are skipped."""
    source = str(path)
    # Bytes of other encodings become escapes, so numbers stay right and labels stay distinct.
    with open_text(path, errors="backslashreplace") as file:
        lines = list(islice(file, _HEAD_ROWS))
        separator = find_separator(lines, decimal)
        rows = _rows(chain(lines, file), separator, source)
        head = [(n, [cell.strip() for cell in cells]) for n, cells in islice(rows, _HEAD_ROWS)]
        if not head:
            raise InputError(f"{source} is empty. Export the recording again.")
        names, first_data_row, skipped = find_header(head, source)
        head = [row for row in head if row[0] >= first_data_row]
        decimal = decimal or find_decimal(head, separator, source)

        rows = chain(head, rows)
        numbers, parts = [], []
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            numbers.append(np.array([number for number, _ in chunk]))
            columns = zip(*(_fitted(row, len(names), source) for row in chunk), strict=True)
            parts.append([_values(cells, decimal) for cells in columns])

    file_rows = np.concatenate(numbers)
    gaps = np.flatnonzero(np.diff(file_rows) > 1)
    if len(names) == 1 and gaps.size:
        raise InputError(
            f"{source}, row {file_rows[gaps[0]] + 1} is blank, and in a table of one "
            "column that may be a missing value. Fill it in, or delete the row."
        )
    whole_columns = {name: np.concatenate([p[i] for p in parts]) for i, name in enumerate(names)}
    notes = [f"skipped above the data: row {', '.join(map(str, skipped))}"] if skipped else []
    return Table(source, whole_columns, file_rows, notes)


def _rows(lines: Iterable[str], separator: str, source: str) -> Iterator[Row]:
    number = 0
    try:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for number, cells in enumerate(reader, 1):
            if "".join(cells).strip():
                yield number, cells
    except csv.Error as error:
        raise InputError(
            f"{source}, row {number + 1} is not valid CSV ({error}). "
            "Look for a stray quotation mark there."
        ) from error


def _fitted(row: Row, width: int, source: str) -> list[str]:
    number, cells = row
    if len(cells) == width:
        return cells
    if len(cells) > width and not "".join(cells[width:]).strip():
        return cells[:width]
    cure = (
        "Complete or delete the row: the file may be cut off, or have a footer."
        if len(cells) < width
        else "Name every column in one header row. If commas are decimal marks, set `decimal`."
    )
    raise InputError(
        f"{source}, row {number} has {len(cells)} cell(s), and the header has {width}. {cure}"
    )


def _values(cells: Sequence[str], decimal: Decimal) -> np.ndarray:
    """float64 if every cell is a number, else floats and text."""
    # float() reads 1_000 as a thousand, and would read the wrong mark as a decimal point.
    forbidden = "_." if decimal == "," else "_"
    joined = "".join(cells)
    if not any(mark in joined for mark in forbidden):
        plain = [cell.replace(",", ".") for cell in cells] if decimal == "," else cells
        with suppress(ValueError):
            return np.fromiter(map(float, plain), np.float64, len(cells))

    @cache
    def value(cell: str) -> float | str:
        if not any(mark in cell for mark in forbidden):
            with suppress(ValueError):
                return float(cell.replace(decimal, ".").replace("−", "-"))
        return clean_text(cell)

    values = [value(cell) for cell in cells]
    return np.array(values, dtype=object if str in map(type, values) else np.float64)
