"""One recording as named columns, whatever it was read from."""

import re
import unicodedata
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from lightning_atlas.data.recordings.spill import Columns, Rows, as_index, within
from lightning_atlas.errors import InputError, did_you_mean

Kind = Literal["feature", "time", "other"]

_MISSING = re.compile(r"|nan|n/?a|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)


def is_missing(cell: object) -> bool:
    """Whether a cell is empty, NaN, NA or a spreadsheet's error value."""
    if isinstance(cell, str):
        return _MISSING.fullmatch(cell) is not None
    return cell is None or cell != cell


def clean_text(text: str) -> str:
    """Text without padding, and with one spelling for each accent."""
    return unicodedata.normalize("NFC", text.strip().strip("\0"))


def unnamed(position: int) -> str:
    """What a column without a name is called."""
    return f"column_{position}"


def folded(name: str) -> str:
    """A column's name without the differences that people don't mean: case and spacing."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def listed(names: Sequence[Any], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


@dataclass
class Table:
    source: str
    """What messages call it."""
    columns: MutableMapping[str, np.ndarray]
    """Equally long. A column that isn't all numbers has dtype object, and holds floats and text.

    A look-up may read the column from disk, so take one at a time, and don't write into it.
    """
    file_rows: np.ndarray | None = None
    """For a text file, each row's number as a spreadsheet shows it."""
    notes: list[str] = field(default_factory=list)
    """What the reader skipped."""
    doubts: list[str] = field(default_factory=list)
    """What the reader warns of."""
    faults: dict[str, str] = field(default_factory=dict)
    """By column, a refusal that matters only if the column is used."""
    former_names: dict[str, str] = field(default_factory=dict)
    """Columns by the names in another header row, which older checkpoints and configs use."""
    rows_without_values: list[int] = field(default_factory=list)
    """The numbers of the file's empty rows and event rows. `positions` counts them."""
    missing_values: Sequence[str | float] | None = None
    """What the user says stands for no value. None means the usual spellings."""
    sampling_rate: float | None = None
    """Rows a second, if the file says so."""
    sparse_labels: set[str] = field(default_factory=set)
    """Columns made from events. Each holds indices into its `classes`, and -1 between events."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """By sparse label, the names of the classes in this recording. Each has its own."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    """What the source says that columns are. The rest are judged by their values."""
    origin: Rows | None = None
    """For a part of a table, where its rows are in the whole."""

    def __len__(self) -> int:
        if isinstance(self.columns, Columns):
            return self.columns.num_rows
        return len(next(iter(self.columns.values())))

    def rows(self, selection: slice | np.ndarray) -> "Table":
        """Some rows as a table, whose messages and `positions` count as this one's do."""
        chosen: Rows
        if isinstance(selection, slice):
            span = range(len(self))[selection]
            chosen = span if span.step == 1 else np.array(span, int)
        elif (selection := np.asarray(selection)).dtype == bool:
            chosen = np.flatnonzero(selection)
        else:
            chosen = np.where(selection < 0, selection + len(self), selection).astype(int)
        whole = self.columns if isinstance(self.columns, Columns) else Columns(self.columns)
        return replace(
            self,
            columns=whole.cut(chosen),
            file_rows=None if self.file_rows is None else self.file_rows[as_index(chosen)],
            origin=within(self.origin, chosen),
            notes=list(self.notes),
            doubts=list(self.doubts),
        )

    def place(self, index: int, column: str) -> str:
        if self.file_rows is None:
            row = f"index {index if self.origin is None else self.origin[index]}"
        else:
            row = f"row {self.file_rows[index]}"
        return f"{self.source}, {row}, column {column!r}"

    def positions(self, indices: np.ndarray) -> np.ndarray:
        """Where rows are among the file's rows of data, from 0, counting those without values."""
        in_whole = np.asarray(within(self.origin, indices))
        if self.file_rows is None:
            return in_whole
        return in_whole + np.searchsorted(self.rows_without_values, self.file_rows[indices])

    def mark_missing(self, missing_values: Sequence[str | float]) -> None:
        """Empty the cells that hold one of these values. No other text then counts as missing."""
        self.missing_values = missing_values
        marks: set[str | float] = {clean_text(str(value)) for value in missing_values}
        for value in missing_values:
            with suppress(ValueError):
                marks.add(float(str(value).replace(",", ".")))
        numbers = [mark for mark in marks if isinstance(mark, float)]
        for name in [name for name in self.columns if name not in self.sparse_labels]:
            column = self.columns[name]
            if column.dtype == object:
                self.columns[name] = np.array(["" if c in marks else c for c in column], object)
            elif column.dtype.kind in "iuf":
                precision = column.dtype if column.dtype.kind == "f" else float
                if (marked := np.isin(column, np.array(numbers, precision))).any():
                    self.columns[name] = np.where(marked, np.nan, column)

    def lacks_value(self, cell: object) -> bool:
        return is_missing(cell) if self.missing_values is None else cell == "" or cell != cell

    def find(self, name: str) -> str | None:
        """The column that `name` means, if there is exactly one."""
        if name in self.columns:
            return name
        matches = [column for column in self.columns if folded(column) == folded(name)]
        matches = matches or [c for n, c in self.former_names.items() if folded(n) == folded(name)]
        return matches[0] if len(matches) == 1 else None

    def require(self, name: str, asked_by: str) -> str:
        if (found := self.find(name)) is not None:
            return found
        cure = did_you_mean(name, list(self.columns)[:50])
        if any("\\x" in column for column in self.columns):
            cure = "Its column names are not in UTF-8. Save it as UTF-8."
        elif self.notes and self.file_rows is not None and not cure.startswith("Did"):
            cure += " If the names are in another row, set header_rows."
        raise InputError(f"{self.source} has no column {name!r} ({asked_by}). {cure}")

    def numbers(self, name: str) -> np.ndarray:
        """A column as finite float64, or an error that names the first cell that isn't."""
        column = self.columns[name]
        if column.dtype == object:
            values = np.array([cell if isinstance(cell, float) else np.nan for cell in column])
        else:
            values = np.array(column, dtype=np.float64)
        if (bad := np.flatnonzero(~np.isfinite(values))).size:
            raise self.bad_cells(name, bad)
        return values

    def bad_cells(self, name: str, indices: Sequence[int] | np.ndarray) -> InputError:
        cell = self.columns[name][indices[0]]
        if self.lacks_value(cell):
            cause = "the value is missing"
            cure = (
                "Fill it in, cut the recording into two files there, or leave the column out of "
                "feature_columns and label_columns."
            )
            if isinstance(cell, str) and cell:
                cure += f" If {cell!r} is a class, set missing_values to a list without it."
        elif isinstance(cell, str) and cell.startswith(("#", "%", "//", ";", "!", "*")):
            cause = f"{cell[:40]!r} is not a plain number"
            cure = "If the row is a comment, set `comment` to the mark that starts it."
        elif not isinstance(cell, str):
            cause, cure = "the value is infinite", "Replace it with a number."
        elif re.fullmatch(r"[-+]?\d+[\d.,'’\s]*", cell):
            cause = f"the separators in {cell[:40]!r} are ambiguous, or differ from the file's"
            cure = "Remove thousands separators, or set `decimal` to the decimal mark, ',' or '.'."
        else:
            cause = f"{cell[:40]!r} is not a plain number"
            cure = "Correct it, or list the columns to use in feature_columns."
            if self.file_rows is not None and indices[0] == 0:
                cure += " If the row is part of the header, set header_rows."
        others = f" ({len(indices):,} such cells in this column)" if len(indices) > 1 else ""
        return InputError(f"{self.place(indices[0], name)}: {cause}{others}. {cure}")
