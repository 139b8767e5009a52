"""Reading a time series of an NWB file, with its trials as events."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.formats.containers import choose
from lightning_atlas.data.recordings.formats.events import (
    Events,
    add_events,
    class_name,
    events_of_columns,
)
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.signals import copy_signal, reading
from lightning_atlas.data.recordings.spill import Columns
from lightning_atlas.data.recordings.table import Table, listed
from lightning_atlas.errors import optional_import

_MOST_CHANNELS_OF_A_LABEL = 16


def read_nwb(path: Path, options: ReadOptions) -> dict[str, Table]:
    pynwb = optional_import("pynwb", "nwb", f"Reading {path}")
    with (
        reading(path, "NWB"),
        warnings.catch_warnings(action="ignore"),  # About the versions of the schema.
        pynwb.NWBHDF5IO(path, "r") as io,
    ):
        file = io.read()
        not_signals = pynwb.image.ImageSeries, pynwb.ecephys.SpikeEventSeries
        series = {
            io.manager.get_builder(node).path.removeprefix("root/"): node
            for node in file.objects.values()
            if isinstance(node, pynwb.TimeSeries)
            and not isinstance(node, not_signals)
            and node.data.dtype.kind in "biuf"
            and len(node.data.shape) in (1, 2)
            and all(node.data.shape)
        }
        shapes = {name: series[name].data.shape for name in sorted(series)}
        chosen = choose(shapes, list(shapes), options.dataset, str(path), "time series")
        others = [series[name] for name in shapes if name not in chosen]
        suffixes = {name: f"#{name}" if len(chosen) > 1 else "" for name in chosen}
        return {
            suffix: _table(file, series[name], others, f"{path}{suffix}", options)
            for name, suffix in suffixes.items()
        }


def _table(file: Any, series: Any, others: list[Any], source: str, options: ReadOptions) -> Table:
    table = Table(source, _columns(series, _channel_names(series)))
    table.kinds = dict.fromkeys(table.columns, "feature")
    times = None
    if series.timestamps is None:
        table.sampling_rate, start = float(series.rate) or None, series.starting_time
    else:
        table.columns["time"] = stamps = np.asarray(series.timestamps, float)
        table.kinds["time"], start = "time", stamps[0]
        steps, times = np.diff(stamps), stamps - start
        # The mean of the usual steps is finer than their median, and passes over pauses.
        usual = steps[np.abs(steps - np.median(steps)) < np.median(steps) / 2] if len(steps) else []
        table.sampling_rate = float(f"{1 / np.mean(usual):.9g}") if len(usual) else None

    skipped = []
    for other in others:
        names = _numbered(other)
        is_new = not any(name in table.columns for name in names)
        if is_new and len(names) <= _MOST_CHANNELS_OF_A_LABEL and _in_step(other, series):
            table.columns.update(_columns(other, names))
            table.kinds |= dict.fromkeys(names, "other")
        else:
            skipped.append(other.name)
    if skipped:
        table.notes.append(f"other time series, not read: {listed(skipped)}")

    if table.sampling_rate and (events := _events(file, start)):
        invalid = file.invalid_times
        spans = [] if invalid is None else list(np.transpose(_ends(invalid)) - start)
        add_events(table, events, options.event_span, spans, times)
    return table


def _columns(series: Any, names: list[str]) -> Columns:
    """In the series' unit, as pynwb's `get_data_in_units` gives them."""
    by_channel = getattr(series, "channel_conversion", None)
    scale = series.conversion * (1 if by_channel is None else np.asarray(by_channel, float))
    is_plain = np.all(scale == 1) and series.offset == 0

    def read(start: int, stop: int) -> np.ndarray:
        values = series.data[start:stop].reshape(stop - start, -1)
        return (values if is_plain else values.astype(float) * scale + series.offset).T

    return copy_signal(read, names, len(series.data))


def _numbered(series: Any) -> list[str]:
    width = series.data.shape[1] if len(series.data.shape) > 1 else 1
    return [series.name] if width == 1 else [f"{series.name}_{index}" for index in range(width)]


def _channel_names(series: Any) -> list[str]:
    numbered = _numbered(series)
    if (region := getattr(series, "electrodes", None)) is not None:
        rows, electrodes = region.data[:], region.table
        named = [c for c in ("channel_name", "label", "name") if c in electrodes.colnames]
        choices = [[class_name(electrodes[column][row]) for row in rows] for column in named]
        for names in (*choices, [f"electrode_{electrodes.id[row]}" for row in rows]):
            if len(set(names) - {""}) == len(names) == len(numbered):
                return names
    return numbered


def _in_step(one: Any, other: Any) -> bool:
    if len(one.data) != len(other.data):
        return False
    if one.timestamps is None and other.timestamps is None:
        return (one.rate, one.starting_time) == (other.rate, other.starting_time)
    return np.allclose(one.get_timestamps(), other.get_timestamps(), rtol=0, atol=1e-6)


def _ends(intervals: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(intervals["start_time"][:]), np.asarray(intervals["stop_time"][:])


def _events(file: Any, start: float) -> Events | None:
    """From the trials, or else the epochs, or else the file's first table of intervals."""
    tables = [file.trials, file.epochs, *file.intervals.values()]
    intervals = next((t for t in tables if t is not None and t.name != "invalid_times"), None)
    if intervals is None:
        return None
    starts, stops = _ends(intervals)
    columns = {
        name: cells
        for name in intervals.colnames
        if not name.endswith(("_time", "_times", "timeseries"))
        and isinstance(cells := intervals[name][:], list | np.ndarray)  # Not links to other tables.
    }
    return events_of_columns(f"the {intervals.name}", starts - start, stops - starts, columns)
