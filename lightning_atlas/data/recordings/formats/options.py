"""What the user says about how to read the recordings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from lightning_atlas.errors import InputError


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `SequenceDataModule` with these names. Each format uses those that apply."""

    label_columns: Sequence[str] | str | None = None
    feature_columns: Sequence[str] | str | None = None
    time_column: str | None = None
    recording_columns: Sequence[str] | str | None = None
    group_by: Sequence[str] | str | None = None
    sampling_rate: float | None = None
    event_span: tuple[float, float] | None = None
    dataset: str | None = None
    time_axis: int | None = None
    decimal: str | None = None
    header_rows: Sequence[int] | int | None = None
    comment: str | None = None
    missing_values: Sequence[str | float] | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        rows, span = as_list(self.header_rows), as_list(self.event_span)
        are_rows = all(type(row) is int and row > 0 for row in rows) and rows == sorted(set(rows))
        is_span = len(span) == 2 and all(isinstance(t, Real) for t in span) and span[0] < span[1]
        is_span |= not span
        are_marks = all(isinstance(mark, str | Real) for mark in self.every_mark)
        columns = "label_columns", "feature_columns", "time_column", "recording_columns"
        are_names = {n: all(isinstance(c, str) for c in as_list(getattr(self, n))) for n in columns}
        for name, is_valid, rule in (
            *((n, are_names[n], "text, such as 'pulse', '0' or 'column_0'") for n in columns),
            ("header_rows", are_rows, "rising row numbers that count from 1, or [] for no names"),
            ("event_span", is_span, "a start and a later end in seconds, such as [2, 4]"),
            ("missing_values", are_marks, "words and numbers (in YAML, put 'null' in quotes)"),
            ("comment", re.match(r"[^\s\d]", str(self.comment)), "a mark such as '#' or '//'"),
            ("decimal", self.decimal in (".", ","), "'.' or ','"),
            ("time_axis", self.time_axis in (0, 1), "0 or 1"),
            ("sampling_rate", 0 < (self.sampling_rate or 0) < float("inf"), "above 0"),
        ):
            if (value := getattr(self, name)) is not None and not is_valid:
                raise InputError(f"{name} must be {rule}, but it is {value!r}.")

    @property
    def every_mark(self) -> list[Any]:
        """The `missing_values` of all columns."""
        given = self.missing_values
        lists = given.values() if isinstance(given, Mapping) else [given]
        return [mark for own in lists for mark in as_list(own)]


def as_list(values: Any) -> list[Any]:
    """An argument that may be None, one value or several."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [] if values is None else [values]
