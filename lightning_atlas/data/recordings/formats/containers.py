"""Finding the recording among the named arrays of an HDF5, MAT or NumPy file.

Names are paths such as `session/eeg`. An array needs only `shape`, `dtype` and slicing, so that a
large one can stay in its file.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import starmap
from math import prod
from posixpath import basename, dirname, split
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.names import folded, is_key, is_subject, listed, matching, unnamed
from lightning_atlas.data.recordings.formats.cells import enum_names, typed
from lightning_atlas.data.recordings.formats.clocks import (
    CLOCK_WORD,
    has_clock_name,
    is_clock_array,
)
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Signal, Table
from lightning_atlas.errors import InputError

_RATE = re.compile(r"(fs|sr|s ?freq|s? ?rate|f ?sample|sampl(e|ing) ?(rate|freq|frequency))( hz)?")
_CHANNEL_NAMES = re.compile(
    r"(ch|chan|channel|electrode|column|lead)s?( ?(name|label)s?)?|names|labels?|block0 items"
)
_EMPTY = ("", b"")
_SHARE_OF_METADATA = 0.01  # Next to a signal, an array this small is something else.
MOST_CHANNELS_OF_A_LABEL = 16
_Arrays = dict[str, Any]
_Index = defaultdict[Any, _Arrays]


def tables_of_container(
    arrays: Mapping[str, Any], source: str, options: ReadOptions
) -> Iterator[Table]:
    """The recordings in the array that `options.dataset` names, or in the only one that fits."""
    numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biufcV"}
    shapes = {name: array.shape for name, array in numeric.items() if prod(array.shape) > 1}
    likely = _signals({name: own for name, own in shapes.items() if not enum_names(arrays[name])})
    dataset = options.dataset
    is_one_group = len({dirname(name) for name in likely}) == 1
    single = (name for name in arrays if is_one_group and prod(arrays[name].shape) == 1)
    subjects = {name: arrays[name] for name in single if is_subject(basename(name))}
    if dataset is None and is_one_group:
        if len(distinct := {shapes[name] for name in likely}) == len(min(distinct)) == 1:
            groups, _ = _indexed(arrays, without=likely[:1])
            near = {basename(likely[0]): arrays[likely[0]]} | _beside(likely[0], groups, False)
            vectors = {name: own for name, own in near.items() if own.shape in distinct}
            yield described(Table(source, frame_of(vectors, source)), near | subjects)
            return
        dataset = "*" if all(basename(name).isdecimal() for name in likely) else None  # Cells.
    chosen = choose(shapes, likely, dataset, source, "array")
    groups, cousins = _indexed(arrays, without=set(chosen))
    for name in chosen:
        near = _beside(name, groups, anywhere=likely == [name]) | subjects
        near |= _of_same_index(name, groups, cousins, shapes)
        suffix = f"#{name}" if len(chosen) > 1 else ""
        table = table_of_array(arrays[name], near, source + suffix, options.time_axis)
        table.suffix = suffix
        yield table


def choose(
    shapes: Mapping[str, Any], likely: list[str], dataset: str | None, source: str, what: str
) -> list[str]:
    """The names that `dataset` means: a path, its end, a group, or several by a `*`."""
    found, wanted = likely, (dataset or "").strip("/").replace("[", "[[]")
    if dataset is not None:
        path = wanted.replace(".", "/")  # MATLAB writes `EEG.data`.
        searches = [(likely, wanted), (shapes, wanted), (shapes, path), (shapes, f"*/{wanted}")]
        found = next(filter(None, starmap(matching, [*searches, (likely, f"{path}/*")])), [])
    if len(found) == 1 or (found and "*" in wanted):
        return found
    offer = listed([f"{name} {list(shapes[name])}" for name in found or likely or shapes])
    fault = f"more than one {what}" if found else f"no {what} {dataset or 'of numbers'}"
    raise InputError(
        f"{source} has {fault} to read. Name one in `dataset`, or several with *. "
        f"It has: {offer or 'none'}."
    )


def table_of_array(
    array: Any,
    near: Mapping[str, Any],
    source: str,
    time_axis: int | None,
    names: Sequence[str] = (),
) -> Table:
    """A recording or trials, with the rate, the channels' names and the labels found `near` it."""
    if array.dtype.names:
        return described(Table(source, frame_of({"": array}, source)), near)
    if len(array.shape) == 1:
        array, time_axis = np.asarray(array)[:, None], 0
    if len(array.shape) not in (2, 3) or not prod(array.shape) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{source} holds no recording: it is {array.dtype} of shape {list(array.shape)}. "
            "Give real numbers, as [time, channels] or [trials, channels, time]."
        )
    *trials, first, second = array.shape
    names = names or _channel_names(near, {first, second})
    if time_axis is None and names and first != second:
        time_axis = int(len(names) == first)
    is_time_last = bool(trials if time_axis is None else time_axis)
    length, width = (second, first) if is_time_last else (first, second)
    if time_axis is None:
        require_time_longest(array.shape, length, width, source)
    is_named = len(names) == width

    def read_rows(channels: list[int], start: int, stop: int) -> np.ndarray:
        if is_time_last:
            return array[:, start:stop][channels].T
        return array[start:stop].take(channels, axis=1)

    def read_trials(which: slice) -> np.ndarray:
        return array[which] if is_time_last else array[which].swapaxes(1, 2)

    names = names if is_named else list(map(unnamed, range(width)))
    read = end_to_end(read_trials, length) if trials else read_rows
    signal = Signal(names, read, may_have_holes=array.dtype.kind == "f")
    aligned = {name: along_rows(name, own, length, *trials) for name, own in near.items()}
    aligned = {name: own for name, own in aligned.items() if own is not None}
    if trials and not any(map(is_key, aligned)):  # In a table, "patients" could be a count.
        for name in [name for name in aligned if is_key(name.removesuffix("s"))][:1]:
            aligned["subject"] = aligned[name]
    frame = frame_of(aligned, source) if aligned else pd.DataFrame({}, range(length * prod(trials)))
    table = Table(source, frame, signal, trial_length=length if trials else None)
    for name, own in frame.items():
        may_count = CLOCK_WORD.search(folded(name)) or name == "axis1"  # The index of pandas.
        rises = not trials and may_count and own.is_monotonic_increasing
        table.roles[name] = "time" if is_clock_array(name) or rises else "other"
    if trials:
        table.roles |= {name: "feature" for name in signal.names if not has_clock_name(name)}
    for unit in (near[key] for key in ("units", "unit") if key in near and not near[key].shape):
        table.units = dict.fromkeys(signal.names, str(typed(np.ravel(unit))[0]))
    return described(table, near)


def require_time_longest(shape: tuple[int, ...], length: int, width: int, source: str) -> None:
    if width > length:
        raise InputError(
            f"{source} has shape {list(shape)}, with more channels than time steps. Set time_axis "
            "to 1 if time is its last axis, or to 0 if the channels are. Trials must come first."
        )


def end_to_end(
    read_trials: Callable[[slice], np.ndarray], length: int
) -> Callable[[list[int], int, int], np.ndarray]:
    """A reader of rows, from one of `[trials, channels, time]`."""

    def read(channels: list[int], start: int, stop: int) -> np.ndarray:
        trials = read_trials(slice(start // length, (stop - 1) // length + 1))[:, channels]
        return trials.swapaxes(1, 2).reshape(-1, len(channels))[start % length :][: stop - start]

    return read


def along_rows(name: str, array: Any, length: int, num_trials: int | None = None) -> Any:
    """An array with a value for each row or each trial as one for each row. Else None."""
    size, shape = prod(array.shape), tuple(n for n in array.shape if n > 1)
    if array.dtype.kind == "c" or size > MOST_CHANNELS_OF_A_LABEL * length * (num_trials or 1):
        return None
    if num_trials is None:
        if length not in array.shape or len(array.shape) > 2:
            return None
        return np.asarray(array) if array.shape[0] == length else np.asarray(array).T
    if shape == (length,) and is_clock_array(name):
        return np.tile(np.ravel(array), num_trials)
    if size == num_trials and len(shape) <= 1 and not array.dtype.names:
        return typed(np.ravel(array)).repeat(length)
    return np.ravel(array) if array.shape == (num_trials, length) else None


def frame_of(arrays: Mapping[str, Any], source: str) -> pd.DataFrame:
    """Columns from `[time]`, `[time, channels]` and structured arrays."""
    columns = []
    for name, array in arrays.items():
        array = array if isinstance(array, pd.Categorical) else np.asarray(array)
        if fields := getattr(array.dtype, "names", None):
            columns += [(field, array[field]) for field in fields]
        elif array.ndim == 1 or array.shape[1] == 1:
            columns.append((name, array.reshape(-1)))
        else:
            columns += [(f"{name}_{index}", own) for index, own in enumerate(array.T)]
    for name in (name for name, own in columns if own.ndim != 1 or own.dtype.kind == "c"):
        raise InputError(
            f"{source}: {name!r} must hold one real number or label for each time step."
        )
    frame = pd.DataFrame({index: typed(own) for index, (_, own) in enumerate(columns)}, copy=False)
    return frame.set_axis([name for name, _ in columns], axis=1)


def described(table: Table, metadata: Mapping[Any, Any]) -> Table:
    """With the rate, such as `fs` or `sfreq`, and the subject that single values state.

    Rates that disagree state none, so that whatever needs one asks for `sampling_rate`.
    """
    rates = []
    for path, value in metadata.items():
        name = basename(str(path))
        is_rate = _RATE.fullmatch(folded(name))
        if not (is_rate or is_subject(name)) or prod(np.shape(value)) != 1:
            continue
        (value,) = np.ravel(value)
        if is_rate and np.asarray(value).dtype.kind in "iuf" and 0 < value < np.inf:
            rates.append(float(value))
        elif not is_rate and np.isscalar(value) and value not in _EMPTY and name not in table.names:
            table.frame[name] = typed(np.array([value])).repeat(len(table.frame))
            table.roles[name] = "other"
    table.rate = rates[0] if rates and np.allclose(rates, rates[0], rtol=0.01) else None
    return table


def _signals(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The arrays that are large enough to be the recording, and are not the labels of one."""
    least = _SHARE_OF_METADATA * max(map(prod, shapes.values()), default=0)
    large = {name: [n for n in own if n > 1] for name, own in shapes.items() if prod(own) >= least}
    num_trials = {shape[0] for shape in large.values() if len(shape) == 3}
    widest = max((prod(shape) for shape in large.values() if len(shape) > 1), default=0)
    return [
        name
        for name, shape in large.items()
        if (shape[0] > widest if len(shape) == 1 else len(shape) > 2 or shape[0] not in num_trials)
    ]


def _indexed(arrays: Mapping[str, Any], without: Container[str]) -> tuple[_Index, _Index]:
    """The arrays by their group, and by their path without that group's own name."""
    groups, cousins = _Index(dict), _Index(dict)
    for name in (name for name in arrays if name not in without):
        group, key = split(name)
        groups[group][name] = cousins[dirname(group), key][basename(group)] = arrays[name]
    return groups, cousins


def _beside(name: str, groups: _Index, anywhere: bool) -> _Arrays:
    """An array's attributes and the arrays in the groups around it, nearest first."""
    near, around = {}, [name]
    while around[-1]:
        around.append(dirname(around[-1]))
    for other, own in (item for group in around for item in groups[group].items()):
        near[other if basename(other) in near else basename(other)] = own
    distant = groups if anywhere else ()
    return near | {n: own for g in distant if g not in around for n, own in groups[g].items()}


def _of_same_index(name: str, groups: _Index, cousins: _Index, names: Container[str]) -> _Arrays:
    """For `x/3`, as of a struct array: `y/3`, and the third of as many subjects or rates."""
    cells, number = split(name)
    if not (cells and number.isdecimal()):
        return {}
    found = dict(cousins[dirname(cells), number])
    for other, own in groups[dirname(cells)].items():
        if is_subject(key := basename(other)) or _RATE.fullmatch(folded(key)):
            size = prod(own.shape)
            if [f"{cells}/{n}" in names for n in (0, size, size + 1)] == [False, True, False]:
                found[key] = np.ravel(own, "F")[int(number) - 1 : int(number)]
    return found


def _channel_names(near: Mapping[str, Any], counts: set[int]) -> list[str]:
    for key, array in near.items():
        fits = prod(array.shape) in counts and array.dtype.kind in "OSUT"
        if fits and _CHANNEL_NAMES.fullmatch(folded(basename(key))):
            names = pd.Series(typed(np.ravel(array)))
            if names.nunique() == len(names):  # Labels of trials or of rows would repeat.
                return list(map(str, names))
    return []
