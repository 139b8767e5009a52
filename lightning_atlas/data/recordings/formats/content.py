"""A table as unbroken stretches of its features, with their labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.names import is_key
from lightning_atlas.data.recordings.formats.breaks import Timeline
from lightning_atlas.data.recordings.formats.columns import Channels, Columns, judge_other_columns
from lightning_atlas.data.recordings.formats.labels import labels_of, mark_missing_values
from lightning_atlas.data.recordings.formats.long_tables import Recording, cut
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.data.recordings.values import Piece, Values
from lightning_atlas.errors import InputError


@dataclass
class FileContent:
    """What one file or Python object holds. A file of several arrays gives one for each."""

    channels: Channels
    rate: float | None
    units: list[dict[str, Any]]
    """Each unbroken stretch, as a row of `Source.units` with its `owners`."""
    labels: pd.DataFrame
    """For each row of the units: numbers or Categoricals of text, with NaN for no label."""
    positions: np.ndarray
    """For each row of the units, its index in the file or the trial."""
    trials: np.ndarray | None
    """For each row of the units, a number for its event or epoch, or -1. None without any."""
    pieces: list[Piece]
    """The rows of the units, which are all finite."""
    time_columns: list[str]
    unused_columns: list[str]
    notes: list[str]
    warnings: list[str]


def content_of(
    file: str,
    table: Table,
    columns: Columns,
    options: ReadOptions,
    earlier: Channels | None,
    values: Values,
) -> FileContent:
    """The content, with its channels in an `earlier` file's order. Its rows go to `values`."""
    rows, recording, recordings = cut(table, columns.cutting, file + table.suffix)
    channels = judge_other_columns(table, columns, rows, recording, earlier)
    _add_remarks(table, columns.unused, rows, recording, recordings)
    mark_missing_values(table, columns, options)
    timeline = Timeline(table, columns, rows, recording, options.sampling_rate)
    labels = labels_of(table, columns, timeline, options.event_span)
    is_kept = ~timeline.is_left_out[rows]
    if not is_kept.any():
        raise InputError(f"{table.source} has no row that holds values and is not marked bad.")
    stretch = (recording + timeline.is_break[rows].cumsum(dtype=np.int32))[is_kept]
    rows, firsts = rows[is_kept], np.flatnonzero(np.diff(stretch, prepend=-1))
    of_units = recording[is_kept][firsts]
    path = file + table.suffix.replace("#", "/")
    origin = {"origin": path, "file": file if table.is_file else None}
    lengths = np.diff(firsts, append=len(rows))
    units = [
        own._asdict() | origin | {"length": length}
        for own, length in zip((recordings[number] for number in of_units), lengths, strict=True)
    ]
    trial_length, step = table.trial_length or len(is_kept), table.rows_at_once
    if table.trial_onsets is not None:
        for unit, first in zip(units, rows[firsts], strict=True):
            unit["onset"] = table.trial_onsets[first // trial_length]
    if (breaks := len(of_units) - len(set(of_units))) or not is_kept.all():
        left_out = f"{len(is_kept) - len(rows):,} empty or bad rows left out"
        table.notes.append(f"{file}: {breaks:,} break(s) that no window crosses, {left_out}")
    trials = rows // trial_length if table.trial_length else None
    trials = trials if table.trials is None else table.trials[rows]
    parts = np.split(rows, range(step, len(rows), step))
    return FileContent(
        channels,
        table.rate,
        units,
        pd.DataFrame({name: own[rows] for name, own in labels.items()}, range(len(rows))),
        rows % trial_length,
        trials,
        [values.append(table.numbers(columns.features, part)) for part in parts],
        columns.times,
        columns.unused,
        table.notes,
        table.warnings,
    )


def _add_remarks(
    table: Table, unused: list[str], rows: np.ndarray, recording: np.ndarray, found: list[Recording]
) -> None:
    """An unused column with one value in each recording is an owner: it may name the subject."""
    for name, column in table.frame.items():
        if name in unused and not is_key(name) and 0 < column.nunique() <= len(found):
            by_recording = column.iloc[rows].groupby(recording)
            if by_recording.nunique().max() == 1:
                for own, value in zip(found, by_recording.first().ffill().bfill(), strict=True):
                    own.owners.setdefault(str(name), str(value))
