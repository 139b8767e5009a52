"""Turning label columns into targets for a probe."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from lightning_atlas.data.recordings.table import Table, folded

Task = Literal["classification", "regression"]
MOST_NUMBERED_CLASSES = 32


class Labels(NamedTuple):
    task: Task
    values: np.ndarray
    """One for each row of all recordings: an index into `classes`, or the regression target."""
    classes: list[str]


def looks_like_classes(values: np.ndarray) -> bool:
    return bool((values == values.round()).all()) and (
        len(np.unique(values)) <= MOST_NUMBERED_CLASSES
    )


def read_labels(tables: Sequence[Table], name: str, task: Task | None) -> Labels:
    """Text and a few whole numbers are classes, unless `task` says otherwise."""
    columns = [(table, table.require(name, "label_columns")) for table in tables]
    if task == "regression" or (task is None and _mostly_numbers(columns)):
        values = np.concatenate([table.numbers(column) for table, column in columns])
        if task == "regression" or not looks_like_classes(values):
            return Labels("regression", values, [])
    cells: list[float | str] = []
    for table, column in columns:
        texts = table.columns[column].tolist()
        distinct = set(texts)
        missing = set(filter(table.lacks_value, distinct))
        if any(isinstance(cell, str) for cell in distinct - missing):
            missing -= set(filter(_is_null, missing))  # Among words, it names the null class.
        if missing:
            raise table.bad_cells(column, [i for i, cell in enumerate(texts) if cell in missing])
        cells += texts
    classes = sorted(set(cells), key=lambda cell: (isinstance(cell, str), cell))
    index = {cell: position for position, cell in enumerate(classes)}
    names = [cell if isinstance(cell, str) else f"{cell:.15g}" for cell in classes]
    return Labels("classification", np.array([index[cell] for cell in cells]), names)


def _is_null(cell: object) -> bool:
    return isinstance(cell, str) and cell.lower() == "null"


def null_class(name: str, classes: Sequence[str]) -> str | None:
    """A warning if a class is spelled as databases spell a missing value."""
    for label in filter(_is_null, classes):
        return (
            f"{label!r} counts as a class of {name!r}. Set missing_values to [] to confirm that, "
            f"or to [{label!r}] if it stands for no label."
        )
    return None


def _mostly_numbers(columns: list[tuple[Table, str]]) -> bool:
    """True for numbers, damaged ones too. False for a few classes such as W, 1, 2, 3 and REM."""
    arrays = [table.columns[name] for table, name in columns]
    if all(array.dtype != object for array in arrays):
        return True
    distinct = {cell for array in arrays for cell in array.tolist()}
    numeric = [c for c in distinct if not isinstance(c, str) or re.match(r"[-+]?\d+[.,]\d", c)]
    return len(numeric) > MOST_NUMBERED_CLASSES


def near_duplicates(name: str, classes: Sequence[str]) -> str | None:
    """A warning if two classes look like spellings of one."""
    seen: dict[str, str] = {}
    for label in classes:
        first = seen.setdefault(folded(label).rstrip("."), label)
        if first != label:
            return (
                f"The labels {first!r} and {label!r} of {name!r} count as two classes. "
                "Spell them alike if they are one."
            )
    return None
