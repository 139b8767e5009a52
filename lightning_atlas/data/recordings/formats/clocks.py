"""Reading a column of times, and finding its gaps and its rate."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats.cells import as_numbers, as_text
from lightning_atlas.data.recordings.formats.names import folded
from lightning_atlas.errors import InputError

_SECONDS_IN = {
    "s|secs?|seconds": 1.0,
    "ms|msecs?|millis(econds)?": 1e-3,
    "[uμ]s|micros(econds)?": 1e-6,
    "ns|nanoseconds": 1e-9,
    "min|minutes": 60.0,
    "h|hours": 3600.0,
}
_UNIT = "|".join(_SECONDS_IN)
_CLOCK = r"(date ?|unix ?)?time ?(stamp)?|date|elapsed|clock|millis|micros|zeit(stempel)?|tiempo"
_CLOCK_NAME = re.compile(rf"({_CLOCK})(\W+({_UNIT})\W*)?|t\W+({_UNIT})\W*")
CLOCK_WORD = re.compile(rf"time|\b({_CLOCK}|t|ts|ms|secs?|seconds|samples?|frames?|index|step)\b")
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
is_date_or_time = re.compile(
    rf"^\W*(\d+[-/.]\w+[-/.]\d+|\d{{8}}T\d|\d{{4}}-\d\d$)|\d:\d\d|\b({_MONTH})[a-z]*\W+\d", re.I
).search
_AROUND_MINUTES = r"^\W*(.*?\d):(\d\d)(?::(\d\d(?:[.,:]\d+)?))?(?: [A-Z]{1,3}T\b)?(.*?)\W*$"
_HOUR, _ROWS_TO_CATCH_UP = 3600, 32
IGNORE_CLOCKS = "To take the rows as evenly spaced and in order, set time_column to ''."


class Clock(NamedTuple):
    times: np.ndarray
    """NaN where a cell is empty or no time."""
    is_in_seconds: bool


def has_clock_name(name: str) -> bool:
    """Whether the whole name says so, as `Time (s)` does and `reaction_time` does not."""
    return _CLOCK_NAME.fullmatch(folded(name)) is not None


def holds_dates(column: pd.Series) -> bool:
    if column.dtype != "category":
        return column.dtype.kind in "mM"
    cells = column.dropna().iloc[:: len(column) // 100 + 1]
    return 2 * sum(bool(is_date_or_time(str(cell))) for cell in cells) > len(cells)


def read_clock(name: str, column: pd.Series) -> Clock:
    """Numbers are in seconds only if the column's name gives their unit."""
    if column.dtype.kind in "mM":
        return Clock((column - column.min()).dt.total_seconds().to_numpy(), True)
    is_compact_date = re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?", str(column.iloc[0]))
    if is_compact_date or holds_dates(column):
        cells = pd.Series(as_text(column), dtype=object)
        with suppress(ValueError):
            spaced = cells.str.replace(r"^(\d{8})(?=\d)", r"\1T", regex=True)
            return read_clock(name, pd.to_datetime(spaced, format="ISO8601", utc=True))
        if not is_compact_date:
            return _read_spelled(cells)
    last_word = ["", *re.findall(r"[^\W\d]+", folded(name))][-1]
    unit = [size for words, size in _SECONDS_IN.items() if re.fullmatch(words, last_word)]
    is_timed = bool(unit and CLOCK_WORD.search(folded(name))) and "/" not in name
    return Clock(as_numbers(column) * (unit[0] if is_timed else 1), is_timed)


def _read_spelled(cells: pd.Series) -> Clock:
    """Free spellings are slow to parse, so each distinct hour is parsed only once."""
    cells = cells.str.replace(r"(?<=\d)[ _T](\d\d)[-.](\d\d)[-.](\d\d)", r" \1:\2:\3", regex=True)
    cells = cells.str.replace(r"^(?=\d+:\d\d[.,]\d+$)", "0:", regex=True)  # A stopwatch's 12:30.5.
    hour, minute, second, rest = (own for _, own in cells.str.extract(_AROUND_MINUTES).items())
    within = 60 * minute.astype(float) + second.fillna("0").replace("[,:]", ".", regex=True).astype(
        float
    )
    which, hours = pd.factorize((hour + ":00:00" + rest).fillna(cells), use_na_sentinel=False)
    with warnings.catch_warnings(action="ignore"):
        spans = pd.to_timedelta(
            hours.where(hours.str.fullmatch(r"(\d+ days?,? )?[\d:]+", na=False)), errors="coerce"
        )
        is_duration = spans.notna().any()
        readings = (
            [spans]
            if is_duration
            else [
                pd.to_datetime(hours, format="mixed", dayfirst=dayfirst, utc=True, errors="coerce")
                for dayfirst in (False, True)
            ]
        )
    found = [
        (own - own.min()).total_seconds().to_numpy()[which] + within.fillna(0).to_numpy()
        for own in readings
    ]
    # Of day and month, the wrong order makes time step back or leap.
    times = min(found, key=lambda own: np.nansum(np.abs(np.diff(own))))
    if hour.dropna().str.isdigit().all():  # Without a date, the clock starts again at midnight.
        times = times + 24 * _HOUR * (np.diff(times, prepend=0) < -_HOUR).cumsum()
    return Clock(times, not is_duration or second.notna().any())  # 12:30 may be hours or minutes.


def find_gaps(
    name: str, times: np.ndarray, recording: np.ndarray, step: float, place: Callable[[int], str]
) -> tuple[np.ndarray, float | None]:
    """Which rows follow a gap, and the time from row to row if the clock is fine enough to say.

    Args:
        recording: Each row's recording. Time may start again in each.
        step: The time from row to row by the stated rate, or 0.
        place: Says where a row is.
    """
    steps = np.where(np.diff(recording) == 0, np.diff(times), np.nan)
    restarts = (steps < 0) & (times[1:] == times.min()) & (not has_clock_name(name) and name != "t")
    if times.max() >= 127 and np.log2(times.max() + 1) % 1 == 0:  # A packet counter's 255, 0.
        steps[restarts & (times[:-1] == times.max())] = 1
    restarts &= steps < 0
    for row in np.flatnonzero((steps < 0) & ~restarts)[:1]:
        raise InputError(
            f"{place(row + 1)}: time steps back, so the rows are out of order. Sort them, or name "
            f"the column that tells recordings apart in recording_columns. {IGNORE_CLOCKS}"
        )
    ticks = np.flatnonzero(steps > 0)
    if not len(ticks):
        return np.r_[False, restarts], None
    moves = steps[ticks]
    is_long = moves > 1.75 * max(step, np.quantile(moves, 0.5, method="lower"))
    usual = max(step, moves[~is_long].mean())
    # A late stamp that the next rows make up for is no gap.
    delay = np.cumsum(moves - usual)
    lasting = pd.Series(delay[::-1]).rolling(_ROWS_TO_CATCH_UP, 1).min().to_numpy()[::-1]
    is_gap = is_long & (lasting - (delay - moves + usual) > 0.5 * usual)
    if is_gap.sum() > max(len(steps) / 8, 2):
        raise InputError(
            f"{place(ticks[is_gap][0] + 1)}: time has a gap here, and in {is_gap.mean():.0%} of its "
            f"steps. Resample the rows to even steps. {IGNORE_CLOCKS}"
        )
    restarts[ticks[is_gap]] = True
    is_fine = len(ticks) >= 0.99 * np.count_nonzero(steps >= 0)
    return np.r_[False, restarts], float(moves[~is_gap].mean()) if is_fine else None
