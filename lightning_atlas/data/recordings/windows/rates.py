"""The one sampling rate of all recordings."""

import re
from collections.abc import Sequence
from math import isclose
from typing import NamedTuple

import numpy as np

from lightning_atlas.data.recordings.clocks import has_clock_name
from lightning_atlas.data.recordings.collection import Recordings
from lightning_atlas.data.recordings.table import Table, folded
from lightning_atlas.data.recordings.times import as_numbers, looks_like_time, readings
from lightning_atlas.errors import InputError

_UNITS = {r"s|secs?|seconds": 1, r"ms|msecs?|millis(econds)?": 1e-3}
_FEWEST_ROWS, _MOST_ROWS = 16, 10_000
_TOLERANCE, _TOLERANCE_OF_CLOCKS = 1e-3, 1e-2  # Times are rounded when they are saved.


class Rate(NamedTuple):
    hertz: float | None
    source: str = ""
    """What says so."""
    doubt: str | None = None

    def __str__(self) -> str:
        return f"{self.hertz:g} Hz ({self.source})"


def common_rate(
    recordings: Recordings, given: float | None, trained: float | None, is_needed: bool
) -> Rate:
    """The rate on which the checkpoint, the user and the files agree, or else the time columns'.

    A time column's unit is a guess, so one that disagrees is refused only if the rate `is_needed`
    to turn seconds into rows and the user has not given it.
    """
    told = [Rate(trained, "the checkpoint"), Rate(given, "sampling_rate")]
    told = [rate for rate in told if rate.hertz]
    stated, timed, known = [], [], set()
    for index, table in enumerate(recordings.tables):
        name = recordings.names[index]
        if table.sampling_rate:
            stated.append(Rate(float(table.sampling_rate), name))
        if hertz := rate_of_clock(table, recordings.clocks[index]):
            timed.append(Rate(hertz, f"the times of {name}"))
        if hertz or table.sampling_rate:
            known.add(recordings.files[index])
    if conflict := _conflict(told + stated, _TOLERANCE):
        raise InputError(conflict)
    if conflict := _conflict(told + stated + timed, _TOLERANCE_OF_CLOCKS):
        if is_needed and given is None:
            raise InputError(conflict)
        return (told + stated + [Rate(None)])[0]._replace(doubt=conflict)
    return (told + stated + timed)[0] if told or known == set(recordings.files) else Rate(None)


def _conflict(rates: Sequence[Rate], tolerance: float) -> str | None:
    for rate in rates[1:]:
        if not isclose(rate.hertz or 0, rates[0].hertz or 0, rel_tol=tolerance):
            return (
                f"The sampling rates differ: {rates[0]} and {rate}. A window would not cover the "
                "same time everywhere. Resample the recordings to one rate, or correct that rate."
            )
    return None


def rate_of_clock(table: Table, clocks: Sequence[str]) -> float | None:
    """Rows a second by the first time column that has a known unit and even steps."""
    for name in clocks if len(table) >= _FEWEST_ROWS else ():
        steps = np.diff(_seconds(name, table.columns[name][:_MOST_ROWS]))
        usual = np.median(steps) if steps.size else 0
        even = steps[(steps > 0.45 * usual) & (steps < 1.75 * usual)]
        if usual > 0 and len(even) >= 0.99 * len(steps):
            rate = float(1 / even.mean())
            return float(round(rate)) if isclose(rate, round(rate), rel_tol=_TOLERANCE) else rate
    return None


def _seconds(name: str, column: np.ndarray) -> np.ndarray:
    """Empty where the unit is unknown."""
    if column.dtype.kind in "mM":
        return (column - column[0]).astype("m8[ns]") / np.timedelta64(1, "s")
    if looks_like_time(column[0]):
        return next(iter(readings(column)), np.empty(0))
    values, words = as_numbers(column), re.findall(r"[^\W\d]+", folded(name)) or [""]
    for unit, seconds in _UNITS.items():
        if re.fullmatch(unit, words[-1]):
            return values * seconds
    # A plain `time` that counts in whole steps could as well be in milliseconds, or in rows.
    is_plain = len(words) == 1 and (has_clock_name(name) or words == ["t"])
    return values if is_plain and np.median(np.diff(values)) < 1 else np.empty(0)
