"""Recordings from Python: arrays, DataFrames and MNE's objects."""

from collections.abc import Mapping
from typing import Any

from lightning_atlas.data.recordings.formats.arrays import as_array, as_column, table_of
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import InputError


def tables_of_arrays(
    recordings: Any, labels: Mapping[str, Any], options: ReadOptions
) -> dict[str, Table]:
    """One recording, or a list of arrays, with labels in the same form."""
    is_list = isinstance(recordings, list | tuple) and all(
        getattr(recording, "ndim", 0) for recording in recordings
    )
    if not is_list:
        recordings, labels = [recordings], {name: [arrays] for name, arrays in labels.items()}
    if not recordings or any(len(arrays) != len(recordings) for arrays in labels.values()):
        raise InputError("Give at least one recording, and for each label one array a recording.")
    tables = {}
    for index, recording in enumerate(recordings):
        table = table_of({"": recording}, f"recording_{index}", options.time_axis)
        table.kinds = dict.fromkeys(table.columns, "feature")
        for name, arrays in labels.items():
            values = as_array(arrays[index], name, table.source)
            if values.shape != (len(table),):
                raise InputError(
                    f"{table.source} has {len(table):,} time steps, and its label {name!r} has "
                    f"shape {list(values.shape)}. Give one label for each time step."
                )
            table.columns[name] = as_column(values, name, table.source)
        if options.marks is not None:
            table.mark_missing(options.marks)
        tables[table.source] = table
    return tables
