"""Reading a column of times, however they are spelled, as numbers that can be subtracted."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd

from lightning_atlas.data.names import folded
from lightning_atlas.data.recordings.formats.cells import (
    Column,
    as_numbers,
    has_text,
    is_date_or_time,
    typed,
)

FEWEST_ROWS = 16
_HOUR = 3600
_SECONDS_IN = {
    "s|secs?|seconds": 1,
    "ms|msecs?|millis(econds)?": 1e-3,
    "[uμ]s|micros(econds)?": 1e-6,
    "ns|nanoseconds": 1e-9,
    "min|minutes": 60,
    "h|hours": _HOUR,
}
_UNIT = "|".join(_SECONDS_IN)
_CLOCK = r"(date ?|unix ?)?time ?(stamp)?|date|elapsed|clock|millis|micros|zeit(stempel)?|tiempo"
_CLOCK_NAME = re.compile(rf"({_CLOCK})(\W+({_UNIT})\W*)?|t\W+({_UNIT})\W*")
TIME_WORD = re.compile(r"time|\b(t|ts|ms|secs?|seconds|elapsed)\b")
CLOCK_WORD = re.compile(rf"{TIME_WORD.pattern}|\b({_CLOCK}|samples?|frames?|index|step)\b")
_COMPACT_DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?")
_OF_DAY = re.compile(r"\d\d?(:\d\d.*|\.\d\d\.\d\d)").fullmatch
_WITH_COLONS = {
    r"[ _T](\d\d)[-.](\d\d)[-.](\d\d)\b": r" \1:\2:\3",
    r"^(\d+:\d\d[.,]\d+)$": r"0:\1",  # A stopwatch's 2:30.5.
}
_AROUND_MINUTES = r"^\W*([^:]*\d):(\d\d?)(?::(\d\d?(?:[.,:]\d+)?))?(?: [A-Z]{1,3}T\b)?(.*?)\W*$"


def has_clock_name(name: str) -> bool:
    """Whether the whole name says so, as `Time (s)` does and `reaction_time` does not."""
    return _CLOCK_NAME.fullmatch(folded(name)) is not None


def is_clock_array(path: str) -> bool:
    """An array's name may also be short or plural, as `t` and `timestamps` are."""
    name = folded(path.rpartition("/")[2])
    return name in ("t", "ts") or has_clock_name(name) or has_clock_name(name.removesuffix("s"))


def is_sure_clock(name: str, column: Column) -> bool:
    return has_clock_name(name) or column.dtype.kind in "mM" or _spells_times(column)


def _spells_times(column: Column) -> bool:
    cells = column.dropna().iloc[:: len(column) // 100 + 1] if has_text(column) else ()
    return 2 * sum(bool(is_date_or_time(str(cell))) for cell in cells) > len(cells)


def joined_clock(dates: pd.Series, times: pd.Series) -> pd.Series | None:
    """The clock that is spelled in two columns, the day and the time of day, if it is."""
    if dates.nunique() < 2 or not _spells_times(times):
        return None
    days, of_day = dates.astype("string"), times.astype("string")
    day = days.dropna().iloc[0]
    is_day = ":" not in day and (is_date_or_time(day) or _COMPACT_DATE.fullmatch(day))
    if not (is_day and _OF_DAY(str(times.dropna().iloc[0]))):
        return None
    hours = of_day.str.extract(r"^(\d+)", expand=False).astype(float)
    if (hours > 23).any() or ((hours.diff() == -23) & (dates == dates.shift())).any():
        return None  # The time is a stopwatch's, or the date is that of a night's start.
    return pd.Series(typed(days + " " + of_day))


def read_clock(name: str, column: pd.Series) -> tuple[np.ndarray, bool]:
    """The times, NaN where there is none, and whether the cells or the name make them seconds."""
    if column.dtype.kind in "mM":
        return (column - column.min()).dt.total_seconds().to_numpy(), True
    if (is_compact := _COMPACT_DATE.fullmatch(str(column.iloc[0]))) or _spells_times(column):
        cells = column.astype(object).map(str, na_action="ignore")
        with suppress(ValueError):
            spaced = cells.str.replace(r"^(\d{8})\B", r"\1T", regex=True) if is_compact else cells
            return read_clock(name, pd.to_datetime(spaced, format="ISO8601", utc=True))
        if not is_compact:
            return _read_spelled(cells)
    last_word = ["", *re.findall(r"[^\W\d]+", folded(name))][-1]
    units = [size for words, size in _SECONDS_IN.items() if re.fullmatch(words, last_word)]
    is_timed = bool(units and CLOCK_WORD.search(folded(name))) and "/" not in name
    return as_numbers(column) * (units[0] if is_timed else 1), is_timed


def _read_spelled(cells: pd.Series) -> tuple[np.ndarray, bool]:
    """Free spellings are slow to parse, so each distinct hour is parsed only once."""
    for spelling, with_colons in _WITH_COLONS.items():
        if re.search(spelling, cells.dropna().iloc[0]):
            cells = cells.str.replace(spelling, with_colons, regex=True)
    hour, minute, second, rest = (own for _, own in cells.str.extract(_AROUND_MINUTES).items())
    seconds = second.fillna("0").str.replace("[,:]", ".", regex=True).astype(float)
    within = (60 * minute.astype(float) + seconds).fillna(0).to_numpy()
    which, hours = pd.factorize((hour + ":00:00" + rest).fillna(cells), use_na_sentinel=False)
    are_spans = hours.str.fullmatch(r"(\d+ days?,? )?\d+:00:00", na=False)
    with warnings.catch_warnings(action="ignore"):
        readings = [
            pd.to_datetime(hours, format="mixed", dayfirst=dayfirst, utc=True, errors="coerce")
            for dayfirst in (False, True)
        ]
    readings = [pd.to_timedelta(hours.where(are_spans))] if are_spans.any() else readings
    found = [(own - own.min()).total_seconds().to_numpy()[which] + within for own in readings]
    times = min(found, key=_leaps)
    if hour.str.fullmatch(r"\d+", na=False).any():  # Without a date, it starts again at midnight.
        times = times + 24 * _HOUR * (np.diff(times, prepend=0) < -_HOUR).cumsum()
    return times, not are_spans.any() or second.notna().any()  # 12:30 may be minutes and seconds.


def _leaps(times: np.ndarray) -> int:
    """Read with day and month the wrong way round, time leaps."""
    steps = pd.Series(times).diff().abs()
    return int((steps > 1.75 * steps[steps > 0].median()).sum())
