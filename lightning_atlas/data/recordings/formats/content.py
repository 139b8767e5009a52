"""A table as unbroken stretches of its features, with their labels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats.breaks import Timeline
from lightning_atlas.data.recordings.formats.columns import Channels, Columns, judge_other_columns
from lightning_atlas.data.recordings.formats.labels import labels_of, mark_missing_values
from lightning_atlas.data.recordings.formats.long_tables import cut
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError


@dataclass
class FileContent:
    """What one file or Python object holds. A file of several arrays gives one for each."""

    file: str
    is_file: bool
    channels: Channels
    rate: float | None
    units: pd.DataFrame
    """`name`, `session` and `length` of each unbroken stretch, and the `onset` of MNE's epochs."""
    owners: pd.DataFrame
    """For each unit, its values in the columns that cut the table, such as the subject."""
    labels: pd.DataFrame
    """For each row of the units: numbers or Categoricals of text, with NaN for no label."""
    positions: np.ndarray
    """For each row of the units, its index in the file or the trial."""
    trials: np.ndarray | None
    """For each row of the units, a number for its event or epoch, or -1. None without any."""
    pieces: Iterator[np.ndarray]
    """The rows of the units as finite float64 `[rows, channels]`. Use them before the next file."""
    time_columns: list[str]
    unused_columns: list[str]
    notes: list[str]
    warnings: list[str]


def content_of(
    file: str, table: Table, columns: Columns, options: ReadOptions, earlier: Channels | None
) -> tuple[FileContent, np.ndarray]:
    """The content, with the channels of an `earlier` file in their order, and its rows."""
    rows, recording, recordings, owners = cut(table, columns.cutting, file + table.suffix)
    channels = judge_other_columns(table, columns, rows, recording, earlier)
    mark_missing_values(table, columns, options)
    timeline = Timeline(table, columns, rows, recording, options.sampling_rate)
    labels = labels_of(table, columns, timeline, options.event_span)
    is_kept = ~timeline.is_left_out[rows]
    if not is_kept.any():
        raise InputError(f"{table.source} has no row that holds values and is not marked bad.")
    stretch = (recording + timeline.is_break[rows].cumsum(dtype=np.int32))[is_kept]
    rows, firsts = rows[is_kept], np.flatnonzero(np.diff(stretch, prepend=-1))
    of_units = recording[is_kept][firsts]
    units = recordings.take(of_units).reset_index(drop=True)
    units["length"] = np.diff(firsts, append=len(rows))
    trial_length, step = table.trial_length or len(is_kept), table.rows_at_once
    if table.trial_onsets is not None:
        units["onset"] = table.trial_onsets[rows[firsts] // trial_length]
    if (breaks := len(of_units) - len(set(of_units))) or not is_kept.all():
        left_out = f"{len(is_kept) - len(rows):,} empty or bad rows left out"
        table.notes.append(f"{file}: {breaks:,} break(s) that no window crosses, {left_out}")
    trials = rows // trial_length if table.trial_length else None
    trials = trials if table.trials is None else table.trials[rows]
    content = FileContent(
        file,
        table.is_file,
        channels,
        table.rate,
        units,
        owners.take(of_units).reset_index(drop=True),
        pd.DataFrame({name: own[rows] for name, own in labels.items()}, range(len(rows))),
        rows % trial_length,
        trials,
        (table.numbers(columns.features, rows[i : i + step]) for i in range(0, len(rows), step)),
        columns.times,
        columns.unused,
        table.notes,
        table.warnings,
    )
    return content, rows
