"""What the user says about how to read the recordings."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lightning_atlas.data.recordings.formats.layout import Decimal
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `SequenceDataModule` with these names. Each format uses those that apply."""

    decimal: Decimal | None = None
    time_axis: int | None = None
    header_rows: Sequence[int] | int | None = None
    comment: str | None = None
    missing_values: Sequence[str | float] | None = None
    event_span: tuple[float, float] | None = None
    """The rows that get an event's label, in seconds from its onset. None takes its duration."""
    dataset: str | None = None
    """The array or series to read, in a file that has several."""
    sampling_rate: float | None = None
    """Rows a second, for files that don't say."""

    def __post_init__(self) -> None:
        rows, comment = self.row_numbers, self.comment
        if rows and (any(type(r) is not int or r < 1 for r in rows) or rows != sorted(set(rows))):
            raise InputError(
                "header_rows must be row numbers that count from 1 and rise, but it is "
                f"{self.header_rows}. Use [] for a file without names."
            )
        if comment is not None and not (isinstance(comment, str) and re.match(r"[^\s\d]", comment)):
            raise InputError(f"comment must be a mark such as '#' or '//', but it is {comment!r}.")
        if not all(isinstance(mark, str | Real) for mark in _as_list(self.missing_values) or ()):
            raise InputError(
                f"missing_values must be a list of words and numbers, but it is "
                f"{self.missing_values}. In YAML, put 'null' in quotes."
            )
        span = _as_list(self.event_span)
        if span is not None and not (
            len(span) == 2 and all(isinstance(end, Real) for end in span) and span[0] < span[1]
        ):
            raise InputError(
                "event_span must be a start and a later end, in seconds from an event's onset, "
                f"such as [2, 4], but it is {self.event_span}."
            )

    def apply_to(self, table: Table) -> None:
        """What holds for a table of any format."""
        table.sampling_rate = table.sampling_rate or self.sampling_rate
        if self.marks is not None:
            table.mark_missing(self.marks)

    @property
    def row_numbers(self) -> list[int] | None:
        """`header_rows` as a list."""
        return _as_list(self.header_rows)

    @property
    def marks(self) -> list[str] | None:
        """`missing_values` as a list of text."""
        marks = _as_list(self.missing_values)
        return None if marks is None else list(map(str, marks))


def _as_list(values: Any) -> list | None:
    if values is None:
        return None
    return list(values) if isinstance(values, Iterable) and type(values) is not str else [values]
