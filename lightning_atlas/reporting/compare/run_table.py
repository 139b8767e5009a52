"""Adding to a table of runs, for results that come in over weeks or from several machines."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from lightning_atlas.errors import InputError
from lightning_atlas.reporting.compare.groups import natural_order
from lightning_atlas.reporting.metrics_file import Row
from lightning_atlas.storage import UNDECODED, read_small_file

_IDENTITY = ("recipe", "overrides", "data", "seed", "run")
_AFTER_SCORES = "data"
_MAX_BYTES = 2**28
_NEGATIVE = re.compile(r"-\d+(\.\d+)?(e[-+]\d+)?")


def read_rows(path: Path) -> list[Row]:
    """The rows of a file that `--runs-csv` wrote."""
    text = read_small_file(path, _MAX_BYTES, "a table of runs")
    try:
        reader = csv.DictReader(io.StringIO(text, newline=""))
        rows = list(reader)
        columns = list(reader.fieldnames or ())
    except csv.Error:
        rows, columns = [], []
    is_ragged = any(None in row or None in row.values() for row in rows)
    has_our_columns = set(_IDENTITY) <= set(columns) and len(set(columns)) == len(columns)
    if is_ragged or not has_our_columns or UNDECODED in text:
        raise InputError(
            f"{path} is not a table as --runs-csv writes it: UTF-8, with commas, and the columns "
            f"{', '.join(_IDENTITY)}. Restore it, or name another file."
        )
    # Parse negative scores, or `as_csv` would take them for formulas and put a `'` in front.
    return [
        {name: float(cell) if _NEGATIVE.fullmatch(cell) else cell for name, cell in row.items()}
        for row in rows
        if any(row.values())
    ]


def merged_rows(earlier: Sequence[Row], new: Sequence[Row]) -> list[Row]:
    """All rows in order. A run that is in both keeps its new row."""
    if not earlier:
        return list(new)
    replaced = {(_identity(row), mark) for row in new for mark in ("", _fingerprint(row))}
    rows = [*(row for row in earlier if (_identity(row), _fingerprint(row)) not in replaced), *new]
    ends = list(new[0])[list(new[0]).index(_AFTER_SCORES) :]
    names = dict.fromkeys(name for row in (earlier[0], new[0]) for name in row if name not in ends)
    rows.sort(key=lambda row: list(map(natural_order, _identity(row))))
    return [{name: row.get(name) for name in [*names, *ends]} for row in rows]


def _fingerprint(row: Row) -> str:
    """A run on other contents at the same path is another run. Older tables lack the column."""
    return str(row.get("fingerprint") or "")


def _identity(row: Row) -> tuple[str, ...]:
    """What identifies a run, ignoring the quotes and spaces that `as_csv` changes."""
    cells = ("" if row[name] is None else str(row[name]) for name in _IDENTITY)
    return tuple(" ".join(cell.replace("'", "").split()) for cell in cells)
