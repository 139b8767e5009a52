"""A table as unbroken stretches of its features, with their labels."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.names import is_key
from lightning_atlas.data.recordings.formats.breaks import Timeline
from lightning_atlas.data.recordings.formats.columns import Channels, Columns
from lightning_atlas.data.recordings.formats.labels import labels_of, mark_missing_values
from lightning_atlas.data.recordings.formats.long_tables import Cut, cut_table
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.data.recordings.values import Values
from lightning_atlas.errors import InputError


class FileContent:
    """What one file or Python object holds. A file of several arrays gives one for each.

    Its channels are in the order of an `earlier` file's, and its rows are appended to `values`.
    """

    def __init__(
        self,
        file: str,
        table: Table,
        columns: Columns,
        options: ReadOptions,
        earlier: Channels | None,
        values: Values,
    ) -> None:
        cut = cut_table(table, columns.cutting, file + table.suffix)
        self.channels = columns.judge_others(table, cut, earlier)
        _add_remarks(table, columns.unused, cut)
        mark_missing_values(table, columns, options)
        timeline = Timeline(table, columns, cut, options.sampling_rate)
        labels = labels_of(table, columns, timeline, options.event_span)
        if not len(rows := cut.rows[~timeline.is_left_out[cut.rows]]):
            raise InputError(f"{table.source} has no row that holds values and is not marked bad.")
        self.units = _units(file, table, cut, timeline)
        """Each unbroken stretch, as a row of `Source.units` with its `owners`."""
        self.labels = pd.DataFrame({n: own[rows] for n, own in labels.items()}, range(len(rows)))
        """For each row of the units: numbers or Categoricals of text, with NaN for no label."""
        self.positions = rows % (table.trial_length or len(cut.rows))
        """For each row of the units, its index in the file or the trial."""
        epochs = rows // table.trial_length if table.trial_length else None
        self.trials = epochs if table.trials is None else table.trials[rows]
        """For each row of the units, a number for its event or epoch, or -1. None without any."""
        parts = np.split(rows, range(table.rows_at_once, len(rows), table.rows_at_once))
        self.pieces = [values.append(table.numbers(columns.features, part)) for part in parts]
        """The rows of the units, which are all finite."""
        self.rate, self.notes, self.warnings = table.rate, table.notes, table.warnings
        self.time_columns, self.unused_columns = columns.times, columns.unused


def _units(file: str, table: Table, cut: Cut, timeline: Timeline) -> list[dict[str, Any]]:
    is_kept = ~timeline.is_left_out[cut.rows]
    stretch = (cut.numbers + timeline.is_break[cut.rows].cumsum(dtype=np.int32))[is_kept]
    firsts = np.flatnonzero(np.diff(stretch, prepend=-1))
    numbers, lengths = cut.numbers[is_kept][firsts], np.diff(firsts, append=len(stretch))
    if (breaks := len(numbers) - len(set(numbers))) or not is_kept.all():
        left_out = f"{len(is_kept) - len(stretch):,} empty or bad rows left out"
        table.notes.append(f"{file}: {breaks:,} break(s) that no window crosses, {left_out}")
    path = file + table.suffix.replace("#", "/")
    origin = {"origin": path, "file": file if table.is_file else None}
    units = [
        cut.recordings[number]._asdict() | origin | {"length": length}
        for number, length in zip(numbers, lengths, strict=True)
    ]
    if table.trial_length and table.trial_onsets is not None:
        for unit, first in zip(units, cut.rows[is_kept][firsts], strict=True):
            unit["onset"] = table.trial_onsets[first // table.trial_length]
    return units


def _add_remarks(table: Table, unused: list[str], cut: Cut) -> None:
    """An unused column with one value in each recording is an owner: it may name the subject."""
    rows, numbers, found = cut
    for name, column in table.frame.items():
        if name in unused and not is_key(name) and 0 < column.nunique() <= len(found):
            by_recording = column.iloc[rows].groupby(numbers)
            if by_recording.nunique().max() == 1:
                for own, value in zip(found, by_recording.first().ffill().bfill(), strict=True):
                    own.owners.setdefault(str(name), str(value))
