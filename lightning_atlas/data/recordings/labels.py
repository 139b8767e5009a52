"""Turning label columns into targets for a probe."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from lightning_atlas.data.recordings.table import Table, folded
from lightning_atlas.errors import InputError
from lightning_atlas.probing.labels import NO_LABEL

Task = Literal["classification", "regression"]
MOST_NUMBERED_CLASSES = 32


class Labels(NamedTuple):
    task: Task
    values: np.ndarray
    """For each row of all recordings: an index into `classes`, a target, or `NO_LABEL`."""
    classes: list[str]

    @property
    def is_present(self) -> np.ndarray:
        return self.values != NO_LABEL


def looks_like_classes(values: np.ndarray) -> bool:
    return bool((values == values.round()).all()) and (
        len(np.unique(values)) <= MOST_NUMBERED_CLASSES
    )


def read_labels(tables: Sequence[Table], name: str, task: Task | None) -> Labels:
    """Text and a few whole numbers are classes, unless `task` says otherwise.

    Rows between events and empty cells have no label. Nor has a recording that lacks the events.
    """
    if any(table.find(name) in table.sparse_labels for table in tables):
        return _event_labels(tables, name, task)
    columns = [(table, table.require(name, "label_columns")) for table in tables]
    present = [_is_filled(table.columns[column]) for table, column in columns]
    if all(map(np.all, present)):
        return _full_labels(columns, task)
    if not any(map(np.any, present)):
        raise InputError(f"{tables[0].source}: the column {name!r} is empty, so it is no label.")
    filled = [(t.rows(rows), column) for (t, column), rows in zip(columns, present, strict=True)]
    labels = _full_labels(filled, task)
    values = np.full(sum(map(len, tables)), NO_LABEL, labels.values.dtype)
    values[np.concatenate(present)] = labels.values
    return labels._replace(values=values)


def _is_filled(column: np.ndarray) -> np.ndarray:
    return (column == column) & (column != "" if column.dtype == object else True)


def _full_labels(columns: list[tuple[Table, str]], task: Task | None) -> Labels:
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
            error = table.bad_cells(column, [i for i, cell in enumerate(texts) if cell in missing])
            raise InputError(f"{error} If it stands for no label, put it in missing_values.")
        cells += texts
    classes = sorted(set(cells), key=lambda cell: (isinstance(cell, str), cell))
    index = {cell: position for position, cell in enumerate(classes)}
    names = [cell if isinstance(cell, str) else f"{cell:.15g}" for cell in classes]
    return Labels("classification", np.array([index[cell] for cell in cells]), names)


def _event_labels(tables: Sequence[Table], name: str, task: Task | None) -> Labels:
    """Each recording numbers its own classes, so they are matched by name."""
    columns = [table.find(name) for table in tables]
    own_classes = []
    for table, column in zip(tables, columns, strict=True):
        if column and column not in table.sparse_labels:
            raise InputError(
                f"{table.source} has a column {column!r}, and other recordings have events under "
                "that name. Rename the column."
            )
        own_classes.append(table.classes[column] if column else [])
    classes = sorted(set[str]().union(*own_classes), key=_natural_order)
    targets: dict[str, float] = {label: index for index, label in enumerate(classes)}
    if task == "regression":
        try:
            targets = {label: float(label) for label in classes}
        except ValueError as error:
            raise InputError(f"The events of {name!r} are not all numbers: {error}.") from error
    values = []
    for table, column, own in zip(tables, columns, own_classes, strict=True):
        dtype = np.float64 if task == "regression" else np.int32
        by_code = np.array([*(targets[label] for label in own), NO_LABEL], dtype)
        values.append(by_code[table.columns[column] if column else np.full(len(table), -1)])
    if task == "regression":
        return Labels("regression", np.concatenate(values), [])
    return Labels("classification", np.concatenate(values), classes)


def _natural_order(text: str) -> list[tuple[str, int]]:
    return [(word, int(digits or -1)) for word, digits in re.findall(r"(\D*)([0-9]*)", text)] + [
        (text, 0)
    ]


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


def empty_cells(tables: Sequence[Table], name: str) -> str | None:
    """A warning if a label column has gaps, which could as well be damage."""
    for table in tables:
        if (column := table.find(name)) and not (filled := _is_filled(table.columns[column])).all():
            return (
                f"{table.place(int(filled.argmin()), column)}: the label is missing. Such rows are "
                "trained on, and left out of the probe. Set missing_values to [] to confirm that."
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


def near_duplicates(name: str, classes: Sequence[str], kind: str = "classes") -> str | None:
    """A warning if two classes or groups look like spellings of one."""
    seen: dict[str, str] = {}
    for label in classes:
        first = seen.setdefault(folded(label).rstrip("."), label)
        if first != label:
            return (
                f"The labels {first!r} and {label!r} of {name!r} count as two {kind}. "
                "Spell them alike if they are one."
            )
    return None
