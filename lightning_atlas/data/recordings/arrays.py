"""Recordings from Python: arrays, DataFrames and MNE's objects."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.formats.arrays import as_array, as_column, table_of
from lightning_atlas.data.recordings.formats.containers import tables_of_array
from lightning_atlas.data.recordings.formats.eeg import tables_of_mne
from lightning_atlas.data.recordings.formats.frames import table_of_frame
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import InputError


def tables_of_arrays(
    recordings: Any, labels: Mapping[str, Any], options: ReadOptions
) -> dict[str, Table]:
    """One recording or one set of trials, or a list of them, with labels in the same form."""
    is_list = isinstance(recordings, list | tuple) and all(
        _is_mne(recording) or getattr(recording, "ndim", 0) for recording in recordings
    )
    if not is_list:
        recordings, labels = [recordings], {name: [arrays] for name, arrays in labels.items()}
    if not recordings or any(len(arrays) != len(recordings) for arrays in labels.values()):
        raise InputError("Give at least one recording, and for each label one array a recording.")
    tables = {}
    for index, recording in enumerate(recordings):
        source = f"recording_{index}"
        parts = _tables_of(recording, source, options)
        for name, arrays in labels.items():
            _add_label(parts, name, as_array(list(arrays)[index], name, source), source)
        for suffix, table in parts.items():
            options.apply_to(table)
            tables[source + suffix] = table
    return tables


def _is_mne(recording: Any) -> bool:
    mne = sys.modules.get("mne")  # Whoever holds one of its objects has imported it.
    return mne is not None and isinstance(recording, mne.io.BaseRaw | mne.BaseEpochs)


def _tables_of(recording: Any, source: str, options: ReadOptions) -> dict[str, Table]:
    if _is_mne(recording):
        return tables_of_mne(recording, source, options)
    if (pandas := sys.modules.get("pandas")) and isinstance(recording, pandas.DataFrame):
        return {"": table_of_frame(recording.T if options.time_axis else recording, source)}
    array = as_array(recording, "", source, most_axes=3)
    if array.ndim == 3:
        return tables_of_array(array, {}, source, options.time_axis)
    table = table_of({"": array}, source, options.time_axis)
    table.kinds = {} if array.dtype.names else dict.fromkeys(table.columns, "feature")
    return {"": table}


def _add_label(parts: Mapping[str, Table], name: str, values: np.ndarray, source: str) -> None:
    """A recording or a trial has one label for each time step, or one for all of them."""
    length = len(next(iter(parts.values())))
    if "" in parts:
        if values.shape not in ((length,), ()):
            raise InputError(
                f"{source} has {length:,} time steps, and its label {name!r} has shape "
                f"{list(values.shape)}. Give one label for each time step."
            )
        values = values[None]
    elif values.shape not in ((len(parts),), (len(parts), 1), (len(parts), length), ()):
        raise InputError(
            f"{source} has {len(parts):,} trials of {length:,} time steps, and its label {name!r} "
            f"has shape {list(values.shape)}. Give one label for each trial."
        )
    cells = as_column(values.ravel(), name, source).reshape(len(values) if values.ndim else 1, -1)
    for table, row in zip(
        parts.values(), np.broadcast_to(cells, (len(parts), length)), strict=True
    ):
        if table.kinds.get(name) == "feature":
            raise InputError(f"{source} has a channel named {name!r}. Give the label another name.")
        table.columns[name] = row
        table.kinds[name] = "other"
        table.sparse_labels.discard(name)
