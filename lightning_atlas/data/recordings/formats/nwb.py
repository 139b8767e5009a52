"""Reading a time series of an NWB file, with its trials as events."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats.array_files import as_stated
from lightning_atlas.data.recordings.formats.cells import typed
from lightning_atlas.data.recordings.formats.containers import (
    MOST_CHANNELS_OF_A_LABEL,
    choose,
    described,
)
from lightning_atlas.data.recordings.formats.events import add_events
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Signal, Table
from lightning_atlas.errors import optional_import
from lightning_atlas.limits import require_memory


def read_nwb(path: Path, options: ReadOptions) -> Iterator[Table]:
    pynwb = optional_import("pynwb", "nwb", f"Reading {path}")
    with warnings.catch_warnings(action="ignore"):  # About the versions of the schema.
        file = (io := pynwb.NWBHDF5IO(path, "r")).read()
    with io:
        series = {
            io.manager.get_builder(node).path.removeprefix("root/"): node
            for node in file.objects.values()
            if isinstance(node, pynwb.TimeSeries)
            and not isinstance(node, pynwb.image.ImageSeries | pynwb.ecephys.SpikeEventSeries)
            and node.data.dtype.kind in "biuf"
            and len(node.data.shape) in (1, 2)
            and all(node.data.shape)
        }
        shapes = {name: series[name].data.shape for name in sorted(series)}
        chosen = choose(shapes, list(shapes), options.dataset, str(path), "time series")
        for name in chosen:
            suffix = f"#{name}" if len(chosen) > 1 else ""
            require_memory(24 * shapes[name][0], f"Reading the times of {path}", "Shorten it.")
            frame = pd.DataFrame(index=range(shapes[name][0]))
            table = Table(f"{path}{suffix}", frame, _signal(series[name]), suffix=suffix)
            _describe(table, file, series[name], [series[n] for n in shapes if n not in chosen])
            yield table


def _signal(series: Any) -> Signal:
    """In the series' unit, as pynwb's `get_data_in_units` gives it."""
    by_channel = getattr(series, "channel_conversion", None)
    scale = series.conversion * (1 if by_channel is None else np.asarray(by_channel, float))
    width = series.data.shape[1] if len(series.data.shape) > 1 else 1
    choices = [[series.name] if width == 1 else [f"{series.name}_{i}" for i in range(width)]]
    if (region := getattr(series, "electrodes", None)) is not None:
        electrodes = region.table.to_dataframe(index=True).iloc[region.data[:]]
        named = [
            typed(own) for _, own in electrodes.filter(["channel_name", "label", "name"]).items()
        ]
        choices = [*named, [f"electrode_{number}" for number in electrodes.index], *choices]
    names = next(own for own in choices if pd.Series(own).nunique() == len(own) == width)
    data = series.data if series.data.dtype.kind == "b" else as_stated(series.data)

    def read(channels: list[int], start: int, stop: int) -> np.ndarray:
        values = data[start:stop].reshape(stop - start, -1).astype(float)
        return (values * scale + series.offset)[:, channels]

    return Signal(list(map(str, names)), read, data.dtype.kind == "f")


def _describe(table: Table, file: Any, series: Any, others: list[Any]) -> None:
    """Add the series' times, the narrow series that share them, the subject and the trials."""
    table.roles = dict.fromkeys(table.names, "feature")
    table.units = dict.fromkeys(table.names, series.unit)
    described(table, {"subject_id": file.subject and file.subject.subject_id})
    times, length = np.asarray(series.get_timestamps()), len(table.frame)
    if series.timestamps is None:
        table.rate = float(series.rate) or None
    else:
        table.frame["time"] = pd.to_timedelta(times - times[0], "s")
    for other in (other for other in others if len(other.data) == length):
        names, read, _ = _signal(other)
        is_label = len(names) <= MOST_CHANNELS_OF_A_LABEL and not set(names) & set(table.names)
        if is_label and np.allclose(other.get_timestamps(), times, rtol=0, atol=1e-6):
            table.frame[names] = read(list(range(len(names))), 0, length)
            table.roles |= dict.fromkeys(names, "other")
            table.units |= dict.fromkeys(names, other.unit)
    if (invalid := file.invalid_times) is not None:
        ends = invalid["start_time"][:] - times[0], invalid["stop_time"][:] - times[0]
        table.breaks += zip(*ends, strict=True)
    tables = [file.trials, file.epochs, *file.intervals.values()]
    for intervals in [own for own in tables if own is not None and own is not invalid][:1]:
        rows = intervals.to_dataframe(exclude={"timeseries"}, index=True).reset_index(drop=True)
        starts, stops = rows.start_time, rows.stop_time
        found = pd.DataFrame({"onset": starts - times[0], "duration": stops - starts})
        for name, cells in rows.items():
            if name not in found and not str(name).endswith(("_time", "_times")):
                joined = cells.map(lambda own: own if np.isscalar(own) else "+".join(map(str, own)))
                found[name] = typed(joined)
        add_events(table, found.fillna({"duration": 0}), f"the table of {intervals.name}")
