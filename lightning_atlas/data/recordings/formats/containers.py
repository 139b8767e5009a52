"""Finding the recording among the named arrays of an HDF5, MAT or NumPy file.

Names are paths such as `session/eeg`. An array needs only `shape`, `dtype` and slicing, so that a
large one can stay in its file.
"""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from math import prod
from posixpath import basename, dirname
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.clocks import has_clock_name
from lightning_atlas.data.recordings.formats.arrays import (
    as_column,
    columns_of,
    require_time_first,
    table_of,
)
from lightning_atlas.data.recordings.formats.events import class_name
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.signals import (
    copy_signal,
    cut_into_trials,
    end_to_end,
    names_a_rate,
    stated_rate,
)
from lightning_atlas.data.recordings.spill import Columns
from lightning_atlas.data.recordings.table import Table, folded, listed, unnamed
from lightning_atlas.errors import InputError

_CHANNEL_NAMES = re.compile(
    r"(ch|chan|channel|electrode|column|lead)s?( ?(name|label)s?)?|names|labels?|block0 items"
)
_SHARE_OF_METADATA = 0.01  # Next to a signal, an array this small is something else.


def tables_of_container(
    arrays: Mapping[str, Any], source: str, options: ReadOptions
) -> dict[str, Table]:
    """The recordings in the array that `options.dataset` names, or in the only one that fits."""
    signals = _signals(arrays)
    if options.dataset is None and {len(arrays[name].shape) for name in signals} == {1}:
        return {"": _table_of_vectors(arrays, signals, source)}
    is_cell_array = len({dirname(name) for name in signals}) == 1 and all(
        basename(name).isdecimal() for name in signals
    )
    if options.dataset is None and is_cell_array:
        chosen = signals
    else:
        numeric = [name for name, array in arrays.items() if _is_numeric(array)]
        shapes = {name: arrays[name].shape for name in numeric}
        chosen = choose(shapes, signals, options.dataset, source, "array")
    tables: dict[str, Table] = {}
    for name in chosen:
        rivals = [other for other in signals if other != name]
        near = _beside(name, arrays, anywhere=not rivals)
        near = {n: array for n, array in near.items() if not (n in chosen and n != name)}
        suffix = f"#{name}" if len(chosen) > 1 else ""
        parts = tables_of_array(arrays[name], near, source + suffix, options.time_axis)
        tables |= {suffix + key: table for key, table in parts.items()}
    return tables


def choose(
    shapes: Mapping[str, tuple[int, ...]],
    likely: list[str],
    dataset: str | None,
    source: str,
    what: str,
) -> list[str]:
    """The names that `dataset` means: a path, its end, a group, or several by a `*`."""

    def offer(names: Iterable[str]) -> str:
        return listed([f"{name} {list(shapes[name])}" for name in names])

    if not shapes or (dataset is None and not likely):
        raise InputError(f"{source} holds no {what} of numbers that could be a recording.")
    found = likely
    if dataset is not None:
        wanted = dataset.strip("/").replace("[", "[[]")
        paths = [wanted, wanted.replace(".", "/")]  # MATLAB writes `EEG.data`.
        searches = [(shapes, p) for p in paths] + [(shapes, f"*/{wanted}")]
        if "*" in wanted:  # A wildcard prefers signals to the small arrays beside them.
            searches.insert(0, ({name: shapes[name] for name in likely}, wanted))
        searches += [({name: shapes[name] for name in likely}, f"{p}/*") for p in paths]
        matches = ([name for name in names if fnmatchcase(name, p)] for names, p in searches)
        found = next(filter(None, matches), [])
        if not found:
            raise InputError(
                f"{source} has no {what} {dataset!r} (dataset). "
                f"Choose from: {offer(likely or shapes)}."
            )
    if len(found) > 1 and "*" not in (dataset or ""):
        raise InputError(
            f"{source} has more than one {what} that could be the recording: {offer(found)}. "
            "Name one in `dataset`. A name with * takes each match as a recording."
        )
    return found


def tables_of_array(
    array: Any, near: Mapping[str, Any], source: str, time_axis: int | None
) -> dict[str, Table]:
    """A recording, or one for each trial, with the rate, names and labels found `near` it."""
    if array.dtype.names:
        return {"": table_of({"": np.asarray(array)}, source)}
    if len(array.shape) == 1:
        array, time_axis = np.asarray(array)[:, None], 0
    if len(array.shape) > 3 or not prod(array.shape):
        raise InputError(
            f"{source} holds no recording: its shape is {list(array.shape)}. "
            "Give [time, channels] or [trials, channels, time]."
        )
    *trials, first, second = array.shape
    names_key = _channel_names(near, {first, second})
    names = [class_name(name) for name in np.asarray(near[names_key]).flat] if names_key else []
    if time_axis is None and names and first != second:
        time_axis = int(len(names) == first)
    if time_axis is None and trials:
        _require_time_last(array.shape, source)
        time_axis = 1
    require_time_first(array.shape, source, time_axis)
    length, width = (second, first) if time_axis == 1 else (first, second)
    if len(names) != width:
        names_key, names = None, [unnamed(index) for index in range(width)]

    def read(start: int, stop: int) -> np.ndarray:
        if trials:
            return end_to_end(array[start:stop] if time_axis else array[start:stop].swapaxes(1, 2))
        return array[:, start:stop] if time_axis else array[start:stop].T

    steps = (trials[0], length) if trials else (length, 1)
    table = Table(source, copy_signal(read, names, *steps), sampling_rate=_rate(near))
    if trials or names_key:
        table.kinds = {name: "feature" for name in names if not has_clock_name(name)}
    skipped = []
    for key, other in near.items():
        if key != names_key and not (names_a_rate(basename(key)) and table.sampling_rate):
            columns = _per_trial(key, other, *steps) if trials else _per_row(key, other, length)
            for name, values in columns.items():
                if name in table.columns:
                    raise InputError(f"{source} has two columns named {name!r}. Rename one.")
                table.columns[name] = as_column(values, name, source)
                table.kinds[name] = "time" if has_clock_name(basename(name)) else "other"
            skipped += [] if columns else [key]
    if skipped:
        table.notes.append(f"skipped, as they don't match the signal's length: {listed(skipped)}")
    if not trials:
        return {"": table}
    table.notes.append(f"each trial is a recording of {width:,} channels and {length:,} rows")
    return cut_into_trials(table, trials[0])


def _is_numeric(array: Any) -> bool:
    return prod(array.shape) > 1 and (array.dtype.kind in "biuf" or bool(array.dtype.names))


def _signals(arrays: Mapping[str, Any]) -> list[str]:
    """The arrays that could be the recording."""
    sizes = {name: prod(array.shape) for name, array in arrays.items() if _is_numeric(array)}
    least = _SHARE_OF_METADATA * max(sizes.values(), default=0)
    large = [name for name, size in sizes.items() if size >= least]
    shapes = {name: [n for n in arrays[name].shape if n > 1] for name in large}
    num_trials = {shape[0] for shape in shapes.values() if len(shape) == 3}
    widest = max((sizes[name] for name in large if len(shapes[name]) > 1), default=0)

    def may_be_labels(name: str) -> bool:
        if len(shapes[name]) == 1:
            return sizes[name] <= widest
        return len(shapes[name]) == 2 and shapes[name][0] in num_trials

    return [name for name in large if not may_be_labels(name)]


def _beside(name: str, arrays: Mapping[str, Any], anywhere: bool) -> dict[str, Any]:
    """An array's attributes and the arrays in the groups around it, nearest first."""
    near: dict[str, Any] = {}
    groups = [name]
    while groups[-1]:
        groups.append(dirname(groups[-1]))
    for group in groups:
        for other, array in arrays.items():
            if dirname(other) == group and other != name:
                near[other if basename(other) in near else basename(other)] = array
    if anywhere:
        near |= {other: array for other, array in arrays.items() if dirname(other) not in groups}
    return near


def _rate(near: Mapping[str, Any]) -> float | None:
    return next(filter(None, (stated_rate({basename(n): a}) for n, a in near.items())), None)


def _channel_names(near: Mapping[str, Any], counts: set[int]) -> str | None:
    for key, array in near.items():
        fits = prod(array.shape) in counts and array.dtype.kind in "OSUT"
        if fits and _CHANNEL_NAMES.fullmatch(folded(basename(key))):
            names = set(map(class_name, np.asarray(array).flat)) - {""}
            if len(names) == prod(array.shape):  # Labels of trials or of rows would repeat.
                return key
    return None


def _per_row(name: str, array: Any, length: int) -> dict[str, np.ndarray]:
    if length not in array.shape or len(array.shape) > 2 or array.dtype.kind == "c":
        return {}
    if prod(array.shape) > 16 * length:  # Another signal, which would only fill the memory.
        return {}
    values = np.asarray(array)
    return columns_of(name, values if len(values) == length else values.T)


def _per_trial(name: str, array: Any, num_trials: int, length: int) -> dict[str, np.ndarray]:
    shape = tuple(size for size in array.shape if size > 1)
    if array.dtype.kind == "c" or array.dtype.names:
        return {}
    if shape == (length,) and (has_clock_name(basename(name)) or basename(name) == "times"):
        return {name: np.tile(np.asarray(array).ravel(), num_trials)}
    if prod(shape) == num_trials and len(shape) <= 1:
        return {name: as_column(np.asarray(array).ravel(), name, name).repeat(length)}
    return {name: np.asarray(array).ravel()} if array.shape == (num_trials, length) else {}


def _require_time_last(shape: tuple[int, ...], source: str) -> None:
    if shape[1] > shape[2]:
        raise InputError(
            f"{source} has shape {list(shape)}, with more channels than time steps. Set time_axis "
            "to 1 if it is [trials, channels, time], or to 0 if it is [trials, time, channels]. "
            "If the trials are not on the first axis, move them there."
        )


def _table_of_vectors(arrays: Mapping[str, Any], signals: list[str], source: str) -> Table:
    """Without a matrix, vectors of one length are the columns, as in an `.npz` file."""
    shape = arrays[signals[0]].shape
    if len({dirname(name) for name in signals}) > 1 or any(
        arrays[n].shape != shape for n in signals
    ):
        choose({name: arrays[name].shape for name in signals}, signals, None, source, "array")
    near = {basename(signals[0]): arrays[signals[0]]} | _beside(signals[0], arrays, anywhere=False)
    table = Table(source, Columns({}), sampling_rate=_rate(near))
    for name in (name for name, array in near.items() if array.shape == shape):
        is_whole_table = near[name].dtype.names is not None
        table.columns.update(table_of({"" if is_whole_table else name: near[name]}, source).columns)
    return table
