"""Reading CSV and TSV files as people save them."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np

from lightning_atlas.data.recordings.formats.header import Header, find_header, is_comment
from lightning_atlas.data.recordings.formats.layout import (
    COMMENT_MARKS,
    Decimal,
    Row,
    find_decimal,
    find_separator,
    is_number,
)
from lightning_atlas.data.recordings.formats.signals import VALUES_AT_ONCE
from lightning_atlas.data.recordings.spill import Column, Columns, kept
from lightning_atlas.data.recordings.table import Table, clean_text
from lightning_atlas.data.recordings.times import looks_like_time
from lightning_atlas.errors import InputError
from lightning_atlas.storage import open_text

_HEAD_ROWS = 500
_ROWS_AT_ONCE = 256  # Few enough to be freed before the garbage collector has to trace them.


@dataclass
class _Skipped:
    """The numbers of the rows that are no time steps."""

    comments: list[int] = field(default_factory=list)
    events: list[int] = field(default_factory=list)
    empty: list[int] = field(default_factory=list)
    """Rows of separators alone, which is how a time step without values is saved."""
    blank: list[int] = field(default_factory=list)


def read_text(
    path: Path,
    decimal: Decimal | None = None,
    header_rows: Sequence[int] | None = None,
    comment: str | None = None,
    missing_values: Sequence[str] = (),
) -> Table:
    """Read a table with an optional title, header, row of units and comments."""
    source, skipped = str(path), _Skipped()
    num_head_rows = _HEAD_ROWS + 2 * max(header_rows or [0])
    # Bytes of other encodings become escapes, so numbers stay right and labels stay distinct.
    with open_text(path, errors="backslashreplace") as file:
        lines = _blank_out_comments(file, comment, header_rows or (), skipped) if comment else file
        first_lines = list(islice(lines, num_head_rows + _HEAD_ROWS * bool(comment)))
        separator = find_separator(first_lines, decimal)
        rows = _rows(chain(first_lines, lines), separator, source, skipped)
        head = [(n, [cell.strip() for cell in cells]) for n, cells in islice(rows, num_head_rows)]
        if not head:
            raise InputError(f"{source} is empty. Export the recording again.")
        marks = () if comment else COMMENT_MARKS
        header = find_header(head, source, header_rows, marks, missing_values)
        head = [row for row in head if row[0] > header.last_row]
        ambiguous: dict[int, str] = {}
        if decimal is None:
            decimal, ambiguous = find_decimal(head, separator, source)

        table = Table(source, Columns({}), doubts=header.doubts, former_names=header.former_names)
        rows = _time_steps(chain(head, rows), header, marks, separator, skipped, table)
        numbers, parts = [], []
        pieces: list[Sequence[Column]] = []
        while chunk := list(islice(rows, _ROWS_AT_ONCE)):
            numbers.append(np.array([number for number, _ in chunk]))
            columns = zip(*(cells for _, cells in chunk), strict=True)
            parts.append([_values(cells, decimal) for cells in columns])
            if len(parts) * _ROWS_AT_ONCE * len(header.names) >= VALUES_AT_ONCE:
                pieces.append([kept(np.concatenate(part)) for part in zip(*parts, strict=True)])
                parts.clear()

    if not numbers:
        raise InputError(f"{source} has no rows of data. Check header_rows and `comment`.")
    names, table.file_rows = header.names, np.concatenate(numbers)
    pieces += parts
    for index, name in enumerate(names):
        table.columns[name] = np.concatenate([piece[index][:] for piece in pieces])
    table.faults |= {n: ambiguous[i] for i, n in enumerate(names) if i in ambiguous} | header.faults
    _account_for_skipped_rows(table, header, skipped, table.file_rows[0], table.file_rows[-1])
    return table


def _account_for_skipped_rows(
    table: Table, header: Header, skipped: _Skipped, first: int, last: int
) -> None:
    empty = [number for number in skipped.empty if header.last_row < number < last]
    blank = sorted({n for n in skipped.blank if first < n < last} - set(skipped.comments))
    if len(table.columns) == 1 and (gaps := blank + empty):
        raise InputError(
            f"{table.source}, row {min(gaps)} is blank, and in a table of one "
            "column that may be a missing value. Fill it in, or delete the row."
        )
    if empty:
        table.doubts.append(
            f"{table.source}: {_spans(empty)} {'are' if empty[1:] else 'is'} empty and left out, "
            "so windows join the rows on either side. If time passed there, save each unbroken "
            "stretch as its own file."
        )
    table.rows_without_values = sorted(empty + skipped.events)
    for what, numbers in (
        ("above the data", header.skipped_rows),
        ("as comments", skipped.comments),
        ("as events without a signal", skipped.events),
    ):
        if numbers:
            table.notes.append(f"skipped {what}: {_spans(numbers)}")


def _spans(numbers: Sequence[int], most: int = 5) -> str:
    """Rising row numbers as "rows 2, 5 to 9"."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most]]
    more = f" and {sum(map(len, runs[most:])):,} more" if runs[most:] else ""
    return f"row{'s' * (len(numbers) > 1)} {', '.join(spans)}{more}"


def _blank_out_comments(
    lines: Iterable[str], mark: str, header_rows: Sequence[int], skipped: _Skipped
) -> Iterator[str]:
    """Comments go before the CSV is parsed, so they may hold anything. Rows keep their numbers."""
    for number, line in enumerate(lines, 1):
        if not line.lstrip().startswith(mark):
            yield line
        elif number in header_rows:
            yield line.lstrip().removeprefix(mark)
        else:
            skipped.comments.append(number)
            yield "\n"


def _rows(lines: Iterable[str], separator: str, source: str, skipped: _Skipped) -> Iterator[Row]:
    number = 0
    try:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        for number, cells in enumerate(reader, 1):
            if "".join(cells).strip():
                yield number, cells
            else:
                is_empty = len(cells) > 1 and separator != " "
                (skipped.empty if is_empty else skipped.blank).append(number)
    except csv.Error as error:
        raise InputError(
            f"{source}, row {number + 1} is not valid CSV ({error}). "
            "Look for a stray quotation mark there. If the row is a comment, set `comment`."
        ) from error


def _time_steps(
    rows: Iterable[Row],
    header: Header,
    marks: tuple[str, ...],
    separator: str,
    skipped: _Skipped,
    table: Table,
) -> Iterator[Row]:
    """The rows that hold a signal, each with one cell for each name."""
    width, usual = len(header.names), header.usual_width
    # Spaces can't mark an empty cell, so a short row would not show which cell it lacks.
    fewest = width if separator == " " else min(header.fewest_cells, width)
    lengths: Counter[int] = Counter()
    number = length = 0
    for number, cells in rows:
        length = len(cells)
        if cells[0].startswith(marks) and is_comment(cells, marks, usual):
            skipped.comments.append(number)
            length = width
        elif usual < length <= width and _is_event(cells, usual):
            skipped.events.append(number)
        elif length < fewest:
            raise _wrong_width(table.source, number, length, width)
        else:
            if length > width and "".join(cells[width:]).strip():
                # If a last column of text follows the numbers, its separators shift nothing else.
                error = _wrong_width(table.source, number, length, width)
                if fewest != width - 1 or is_number(cells[fewest]) or not cells[fewest].strip():
                    raise error
                table.faults.setdefault(header.names[-1], str(error))
            lengths[length] += 1
            yield number, cells if length == width else (cells + [""] * width)[:width]
    if length < width and lengths[length] == 1 < lengths.total() and length == min(lengths):
        raise _wrong_width(table.source, number, length, width)  # Only the last row ends early.
    if lengths and max(lengths) < width and not skipped.events:
        table.doubts.append(
            f"{table.source}: the header has {width} names, and no row has over {max(lengths)} "
            "cells. Names are matched from the left. If that is wrong, correct the header, or "
            "choose another with header_rows."
        )


def _is_event(cells: list[str], usual_width: int) -> bool:
    """Whether a row has a time, no signal, and something in a column that most rows leave empty."""
    if not cells[-1] or "".join(cells[1:usual_width]).strip():
        return False
    return usual_width > (1 if looks_like_time(cells[0]) else 2)


def _wrong_width(source: str, number: int, length: int, width: int) -> InputError:
    cure = (
        "Complete or delete the row: the file may be cut off, or have a footer."
        if length < width
        else "If commas are decimal marks, set `decimal`."
    )
    return InputError(
        f"{source}, row {number} has {length} cell(s), and the header has {width}. {cure} "
        "If the row is a comment, set `comment`. If the names are elsewhere, set header_rows."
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
