"""Working out a text table's separator and decimal mark from its first rows."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

Decimal = Literal[".", ","]
Row = tuple[int, list[str]]
"""A row's number in the file, and its cells."""

COMMENT_MARKS = ("#", "%")
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+−]?\d+)?|[-+]?inf(inity)?", re.IGNORECASE)
_COULD_BE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")


def body_of(rows: Sequence) -> Sequence:
    """A few rows that are well below any title."""
    return rows[len(rows) // 2 :][-50:]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def find_separator(lines: list[str], decimal: Decimal | None) -> str:
    """The separator that yields the most numbers. A comma loses ties: it may be a decimal mark."""
    body = body_of([line for line in lines if line.strip(",;| \t\r\n")])
    body = [line for line in body if not line.startswith(COMMENT_MARKS)] or body
    candidates = [mark for mark in "\t;|," if 2 * sum(mark in line for line in body) > len(body)]
    if decimal == "," and "," in candidates and not any('"' in line for line in body):
        candidates.remove(",")
    if not candidates:
        return " " if body and all(" " in line.strip() for line in body) else "\t"

    def numbers_found(separator: str) -> int:
        with suppress(csv.Error):
            rows = csv.reader(body, delimiter=separator, skipinitialspace=True)
            return sum(is_number(cell) for row in rows for cell in row)
        return 0

    return max(candidates, key=numbers_found)


def find_decimal(rows: list[Row], separator: str, source: str) -> tuple[Decimal, dict[int, str]]:
    """The decimal mark that the data rows prove, and by position the columns left ambiguous.

    1,234 proves no mark, and is refused when it is used.
    """
    marked = [
        (number, position, cell)
        for number, cells in rows
        for position, cell in enumerate(cells)
        if ("." in cell or "," in cell) and is_number(cell)
    ]
    proofs = [cell for *_, cell in marked if not _COULD_BE_THOUSANDS.fullmatch(cell)]
    if proofs:
        return "," if 2 * sum("," in cell for cell in proofs) > len(proofs) else ".", {}
    whole = {i for _, cells in rows for i, cell in enumerate(cells) if cell.lstrip("-").isdigit()}
    return ".", {
        position: f"{source}, row {number}: {cell!r} is ambiguous, as its point may separate "
        "thousands. Remove thousands separators, or set `decimal` to '.'."
        for number, position, cell in reversed(marked)
        if separator != "," and "." in cell and position in whole
    }
