"""What each format's reader gives: named columns of one length, and what the file states."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.files import reading
from lightning_atlas.data.names import find_column
from lightning_atlas.data.recordings.formats.cells import Column, as_numbers, bad_cell, holds, typed
from lightning_atlas.errors import InputError, did_you_mean

VALUES_AT_ONCE = 2**22
Role = Literal["feature", "typed", "assumed", "time", "other"]
"""The first three are features. Only a FIF file types its channels: elsewhere MNE assumes EEG."""


class Signal(NamedTuple):
    """Columns of numbers that stay in their file, since they may not fit in memory."""

    names: Sequence[str] = ()
    read: Callable[[list[int], int, int], np.ndarray] = lambda *_: np.empty(0)
    """Gives these channels, from a start to a stop, as `[rows, channels]`."""
    may_have_holes: bool = False


@dataclass
class Table:
    source: str
    """What messages call it."""
    frame: pd.DataFrame
    """The columns in memory. For a text file, the index is named "row" and numbers its lines."""
    signal: Signal = field(default_factory=Signal)
    rate: float | None = None
    roles: dict[str, Role] = field(default_factory=dict)
    """What the file says that columns are. The rest are judged by name and values."""
    units: dict[str, str] = field(default_factory=dict)
    """By column, those of the values as they are read, where the file states them."""
    steps: dict[str, float] = field(default_factory=dict)
    """How far each clock without a unit moves from row to row."""
    trial_length: int | None = None
    """Set if the rows are equally long trials, end to end."""
    trial_onsets: np.ndarray | None = None
    """The row at which each trial started in its recording, if that is known."""
    events: pd.DataFrame | None = None
    """`onset` and `duration`, in seconds from the first row, and columns that describe them."""
    trials: np.ndarray | None = None
    """For each row, the event that labels it, or -1. None until events have labelled the rows."""
    breaks: list[tuple[float, float]] = field(default_factory=list)
    """The start and end of each bad stretch, in seconds. A join has no length."""
    marks: dict[str, list[str | float]] = field(default_factory=dict)
    """By column, what the user says stands for no value."""
    kept_marks: dict[tuple[str, str | float], bool] = field(default_factory=dict)
    """For each feature and each such mark that it holds, whether that is a value."""
    is_file: bool = True
    suffix: str = ""
    """What follows the file's name in the table's, if the file has several."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [*self.signal.names, *self.frame.columns.tolist()]

    @property
    def rows_at_once(self) -> int:
        return max(VALUES_AT_ONCE // len(self.names), 1)

    def take(self, names: list[str], rows: np.ndarray | None = None) -> pd.DataFrame:
        """These columns at these rows, or at all rows."""
        position = {name: index for index, name in enumerate(self.names)}
        width = len(self.signal.names)
        in_memory = [position[name] - width for name in names if position[name] >= width]
        taken = self.frame.take(in_memory, axis=1)
        taken = taken if rows is None else taken.take(rows)
        if stored := [name for name in names if position[name] < width]:
            read = pd.DataFrame(self._stored(stored, rows), taken.index, stored, copy=False)
            taken = pd.concat([read, taken], axis=1)[names] if len(stored) < len(names) else read
        for name in (name for name in names if self.marks.get(name)):
            taken[name] = typed(taken[name].mask(holds(taken[name], self.marks[name])))
        return taken

    def columns(self, names: list[str], rows: np.ndarray) -> dict[str, Column]:
        """The same by name. For a short file, a DataFrame would cost more than the reading."""
        if self._are_plain_channels(names):
            return dict(zip(names, self._stored(names, rows).T, strict=True)) if names else {}
        return {str(name): column for name, column in self.take(names, rows).items()}

    def floats(self, names: list[str], rows: np.ndarray | None = None) -> np.ndarray:
        """The same as float64 `[rows, columns]`, with NaN for each cell that is no number."""
        if self._are_plain_channels(names):
            return self._stored(names, rows)
        frame = self.take(names, rows)
        is_numeric = all(dtype.kind in "biuf" for dtype in frame.dtypes)
        return (frame if is_numeric else frame.apply(as_numbers)).to_numpy(float, na_value=np.nan)

    def numbers(self, names: list[str], rows: np.ndarray) -> np.ndarray:
        """Finite `floats`, or a refusal that names the first cell that isn't."""
        if not np.isfinite(values := self.floats(names, rows)).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            cell = self.take([names[column]], rows[[row]]).iloc[0, 0]
            raise bad_cell(self.place(rows[row], names[column]), cell)
        return values

    def _are_plain_channels(self, names: list[str]) -> bool:
        return not self.marks and set(names) <= set(self.signal.names)

    def _stored(self, names: list[str], rows: np.ndarray | None) -> np.ndarray:
        position = {name: index for index, name in enumerate(self.signal.names)}
        channels, blocks = [position[name] for name in names], []
        rows = np.arange(len(self.frame)) if rows is None else rows
        for part in np.split(rows, np.flatnonzero(np.diff(rows // self.rows_at_once)) + 1):
            with reading(self.source):
                block = self.signal.read(channels, int(part.min()), int(part.max()) + 1)
            blocks.append(block if (np.diff(part) == 1).all() else block[part - part.min()])
        return np.asarray(blocks[0] if len(blocks) == 1 else np.concatenate(blocks), float)

    def place(self, row: int | np.integer, column: str) -> str:
        where = f"row {self.frame.index[row]}" if self.frame.index.name == "row" else f"index {row}"
        return f"{self.source}, {where}, column {column!r}"

    def require(self, name: str, argument: str) -> str:
        """The column that `name` means."""
        if found := find_column(name, self.names):
            return found
        raise self.no_column(name, argument)

    def no_column(self, name: str, argument: str) -> InputError:
        others = [] if self.events is None else ["event", *self.events.columns[2:]]
        cure = did_you_mean(name, dict.fromkeys([*self.names[:50], *others]))
        if self.frame.index.name == "row" and not cure.startswith("Did"):
            cure += " If those are not its names, set header_rows, or save it as UTF-8."
        return InputError(f"{self.source} has no column {name!r} ({argument}). {cure}")

    def require_distinct(self, names: list[str]) -> None:
        counts = Counter(self.names)
        for name in (name for name in names if counts[name] > 1):
            raise InputError(
                f"{self.source}: two columns are named {name[:40]!r}. Rename one, leave them out "
                "of feature_columns, or set header_rows to the rows that hold the names."
            )


def share_unusable_channels(tables: Collection[Table]) -> None:
    """A channel that one recording marks bad is a feature of none."""
    unusable = {name: role for t in tables for name, role in t.roles.items() if role == "other"}
    for table in tables:
        table.roles |= unusable
