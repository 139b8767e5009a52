"""Arrays, DataFrames and MNE's objects from Python, and DataFrames from Parquet files."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_atlas.data.files import reading
from lightning_atlas.data.names import clean_text, listed, unnamed
from lightning_atlas.data.recordings.formats import containers
from lightning_atlas.data.recordings.formats.cells import typed
from lightning_atlas.data.recordings.formats.clocks import is_clock_array, is_sure_clock
from lightning_atlas.data.recordings.formats.columns import Channels, count_unnamed
from lightning_atlas.data.recordings.formats.eeg import table_of_mne
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError, optional_import
from lightning_atlas.limits import require_memory


def table_of_object(given: Any, name: str, options: ReadOptions, trained: Channels | None) -> Table:
    """One recording or one set of trials."""
    mne = sys.modules.get("mne")  # Whoever holds one of its objects has imported it.
    is_array = hasattr(given, "dtype") and not isinstance(given, pd.DataFrame)
    if hasattr(given, "to_pandas") and (not is_array or getattr(given, "ndim", 0) in (1, 2)):
        with reading(name):  # Polars, Arrow, xarray.
            given = given.to_pandas()
    elif isinstance(getattr(given, "index", None), np.ndarray) and given.ndim <= 2:  # Own clock.
        given = pd.DataFrame(np.asarray(given), given.index, getattr(given, "columns", None))
    if mne and isinstance(given, mne.io.BaseRaw | mne.BaseEpochs):
        with reading(name), mne.use_log_level("error"):
            table = table_of_mne(mne, given, name, options, None)
    elif isinstance(given, pd.DataFrame):
        if is_array and options.time_axis is None and not trained:
            containers.require_time_longest(given.shape, len(given), given.shape[1], name)
        given = given.T if options.time_axis else given
        if is_array and given.columns.equals(pd.RangeIndex(given.shape[1])):  # It has no names.
            _add_index(table := _table_of_array(given.to_numpy(), name, 0, trained), given.index)
        else:
            table = _table_of_frame(given, name)
    else:
        table = _table_of_array(_as_array(given, name), name, options.time_axis, trained)
    if isinstance(given, pd.Series):
        _add_index(table, given.index)
    table.is_file = False
    return table


def add_label(table: Table, name: str, label: Any) -> None:
    """A label has a value for each row, for each trial, or for all of them."""
    values, rows = _as_array(label, f"The label {name!r}"), len(table.frame)
    length, each = table.trial_length or 1, "trial" if table.trial_length else "time step"
    if values.shape not in ((), (rows // length,), (rows // length, 1), (rows // length, length)):
        raise InputError(
            f"{table.source} has {rows // length:,} {each}s, and its label {name!r} has shape "
            f"{list(values.shape)}. Give one label for each {each}."
        )
    if name in table.signal.names:
        raise InputError(f"{table.source} has a channel {name!r}. Give the label another name.")
    table.frame[name] = typed(values.ravel()).repeat(rows // values.size)
    table.roles[name] = "other"


def _as_array(given: Any, what: str) -> np.ndarray:
    if isinstance(given, torch.Tensor):
        given = given.detach().to("cpu", torch.float32 if given.dtype == torch.bfloat16 else None)
    if isinstance(given, np.ma.MaskedArray):
        given = np.ma.filled(given.astype(float if given.dtype.kind in "biuf" else object), np.nan)
    try:
        return np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not an array ({error}).") from error


def _table_of_array(
    array: np.ndarray, source: str, time_axis: int | None, trained: Channels | None
) -> Table:
    """For a trained model, an array has the columns of training, or just its features in order."""
    names: list[str] = []
    if array.dtype == object and array.ndim == 2:  # As a DataFrame of mixed types gives.
        return _table_of_frame(pd.DataFrame(array.T if time_axis else array), source)
    if trained and not array.dtype.names and array.ndim in (1, 2, 3):
        array = array[:, None] if array.ndim == 1 else array
        by_width = {len(trained.names): trained.names}
        if count_unnamed(trained.names) == len(trained.names):
            by_width[trained.num_unnamed] = list(map(unnamed, range(trained.num_unnamed)))
        usual = int(array.ndim == 3)
        stated = usual if time_axis is None else time_axis
        time_axis = stated if array.shape[-1 - stated] in by_width else usual
        if not (names := by_width.get(array.shape[-1 - time_axis], [])):
            raise InputError(
                f"{source} has {array.shape[-1 - stated]:,} channels, and the model was trained on "
                f"{len(trained.names):,}: {listed(trained.names)}. Give them in that order, as "
                "[time, channels] or as [trials, channels, time]."
            )
    table = containers.table_of_array(array, {}, source, time_axis, names)
    table.roles |= dict.fromkeys(table.signal.names, "feature")
    return table


def read_parquet(path: Path, options: ReadOptions) -> Iterator[Table]:
    optional_import("pyarrow", "parquet", f"Reading {path}")
    size = optional_import("pyarrow.parquet", "parquet", f"Reading {path}").read_metadata(path)
    require_memory(
        24 * size.num_rows * size.num_columns, f"Reading {path}", "Split it into several files."
    )
    yield _table_of_frame(pd.read_parquet(path, page_checksum_verification=True), str(path))


def _table_of_frame(given: pd.DataFrame, source: str) -> Table:
    if given.empty:
        raise InputError(f"{source} holds no recording. Give a row for each time step.")
    columns = [(_name(name), own.reset_index(drop=True)) for name, own in given.items()]
    nested = [name for name, own in columns if isinstance(own[0], list | dict | np.ndarray)]
    columns = [(name, own) for name, own in columns if name not in nested]
    by_position = {position: typed(own) for position, (_, own) in enumerate(columns)}
    frame = pd.DataFrame(by_position, range(len(given)), copy=False)
    table = Table(source, frame.set_axis([name for name, _ in columns], axis=1))
    if nested:
        table.warnings.append(
            f"{source}: columns of lists or records are left out: {listed(nested)}."
        )
    _add_index(table, given.index)
    return containers.described(table, given.attrs)


def _add_index(table: Table, index: pd.Index) -> None:
    """It is a column if it has a name, holds dates, or shows that rows were removed or joined."""
    names = [] if index.identical(pd.RangeIndex(len(index))) else index.names
    for level, name in reversed([*enumerate(names)]):  # The innermost counts the rows.
        own = pd.Series(typed(pd.Series(index.get_level_values(level))))
        is_counter = own.dtype.kind in "if" and not own.hasnans and _counts_rows(own, name)
        is_time = is_counter or is_clock_array(str(name)) or is_sure_clock(str(name), own)
        name = "index" if name is None and is_time else name
        if name is not None and _name(name) not in table.names:
            table.frame[_name(name)] = own
            table.roles[_name(name)] = "time" if is_time else "other"


def _counts_rows(level: pd.Series, name: Any) -> bool:
    """A named level must count in ones. Even so, a calendar's starts again without any break."""
    steps, is_cyclic = level.diff(), re.search("(?i)second|minute|hour|day|week|month", str(name))
    counts = name is None or ((steps == 1).mean() > 0.5 and not is_cyclic)
    return 8 * (steps < 0).sum() < len(level) and counts


def _name(name: Any) -> str:
    if isinstance(name, tuple):
        return " ".join(filter(None, map(str, name)))
    return unnamed(int(name)) if isinstance(name, int | np.integer) else clean_text(str(name))
