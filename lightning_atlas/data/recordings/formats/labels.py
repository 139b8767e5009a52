"""A table's labels, from its columns or its events."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.labels import MOST_NUMBERED_CLASSES
from lightning_atlas.data.names import find_column, folded
from lightning_atlas.data.recordings.formats import cells
from lightning_atlas.data.recordings.formats.breaks import Timeline
from lightning_atlas.data.recordings.formats.columns import Columns
from lightning_atlas.data.recordings.formats.events import EVENT, class_column, paint
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError

_SIXTEEN_DIGITS = 10**15  # As floats, neighbouring codes of this length would be one class.


def mark_missing_values(table: Table, columns: Columns, options: ReadOptions) -> None:
    """A listed number that a label holds, such as 0, is a value in a signal that comes near it."""
    given = options.missing_values
    if isinstance(given, Mapping):
        named = (name for name in given if columns.need_labels or find_column(name, table.names))
        table.marks = {table.require(n, "missing_values"): as_list(given[n]) for n in named}
    elif given is not None:
        labels = table.take(list(filter(None, columns.labels.values())))
        signals = table.take(columns.features, np.arange(min(len(labels), table.rows_at_once)))
        signals = signals.select_dtypes("number").astype(float)
        table.marks = {name: as_list(given) for name in table.names if name not in columns.times}
        for mark in as_list(given):
            is_label = any(cells.holds(own, [mark]).any() for _, own in labels.items())
            number = pd.to_numeric(cells.cell_of_mark(mark), errors="coerce")
            for name, own in signals.items():
                others = own[~cells.holds(own, [mark])]
                low, high = others.min(), others.max()
                if is_kept := is_label and not np.ptp([low, high, number]) > 3 * (high - low):
                    table.marks[name].remove(mark)
                if len(others) < len(own):
                    table.kept_marks[str(name), mark] = is_kept


def labels_of(
    table: Table, columns: Columns, timeline: Timeline, span: tuple[float, float] | None
) -> dict[str, Any]:
    """For all rows, as numbers or a Categorical of text. A label that it lacks is left out."""
    labels = {}
    for name, column in (columns.labels or {EVENT: None}).items() if columns.need_labels else ():
        if column:
            labels[name] = _of_column(table, column)
        elif table.events is not None:
            is_class = folded(name) == EVENT
            described = class_column(table) if is_class else find_column(name, table.events.columns)
            if described:
                values = pd.Series(cells.typed(stated := table.events[described], "."))
                is_text = is_class or values.dtype == "category"
                # As classes, "1.1" and "1.10" are two, though "2" and "2.0" are one.
                is_padded = (cells.as_numbers(values) % 1 > 0) & stated.map(str).str.endswith("0")
                spelled = np.where(is_padded, stated, values.astype(object))
                values = cells.as_text(spelled) if is_text else values.to_numpy(float)
                labels[name] = paint(table, described, values, timeline.seconds(), span)
    return labels


def _of_column(table: Table, name: str) -> Any:
    column = table.take([name])[name]
    is_long_code = column.dtype.kind in "iu" and (column.abs() >= _SIXTEEN_DIGITS).any()
    if column.dtype.kind in "biuf" and not is_long_code:
        values = cells.as_numbers(column)
        for row in np.flatnonzero(np.isinf(values)):
            raise cells.bad_cell(table.place(row, name), values[row])
        # An EDF file stores the code 3 as 2.99998, which would make it a regression target.
        whole, room = values.round() + 0, 0.005 * min(np.nanmax(abs(values), initial=0), 1)
        are_codes = 0 < np.nanmax(abs(values - whole), initial=0) < room
        return whole if are_codes and len(pd.unique(whole)) == len(pd.unique(values)) else values
    distinct = list(column.dropna().unique())
    words = [cell for cell in distinct if isinstance(cell, str)]
    fractions = [word for word in words if cells.is_number(word) and not word.isdigit()]
    if words and len(distinct) - len(words) + len(fractions) > MOST_NUMBERED_CLASSES:
        raise cells.bad_cell(table.place((column == words[0]).argmax(), name), words[0])
    for word in filter(cells.is_missing, words if name not in table.marks else ()):
        raise InputError(
            f"{table.place((column == word).argmax(), name)}: {word!r} could be a class or no "
            f"label. Set missing_values to [] for a class, or to [{word!r}] for no label."
        )
    return cells.as_text(column)
