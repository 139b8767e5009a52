"""Reading dates and times of day, however they are spelled, as numbers that can be subtracted."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE_OR_TIME = re.compile(
    rf"^\W*(\d+[-/.]\w+[-/.]\d+|\d{{8}}T\d|\d{{4}}-\d\d$)|\d:\d\d|\b({_MONTH})[a-z]*\W+\d\d?",
    re.IGNORECASE,
)
_TIME_OF_DAY = re.compile(r"(\d+):(\d\d)(?::(\d\d))?(?:[.,:](\d+))?")
_NUMERIC_DATE = re.compile(r"(?<![\d:])(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)")
_DIGITS = re.compile(r"^((?:19|20)\d\d[01]\d[0-3]\d)(\d{4}|\d{6}|)$")  # 20240301 or 202403011030.
_COLONLESS_TIME = re.compile(r"(?<=\d)[ _T](\d\d)[-.](\d\d)[-.](\d\d)(?!\d)")
_DATE_ORDERS = (r"\3-\2-\1", r"\3-\1-\2", r"\1-\2-\3")
_DAY = 24 * 3600


def sample(cells: Sequence | np.ndarray) -> Sequence | np.ndarray:
    """Some hundred cells, spread over the column."""
    return cells[:: len(cells) // 100 + 1]


def looks_like_time(cell: object) -> bool:
    return isinstance(cell, str) and _DATE_OR_TIME.search(cell) is not None


def as_numbers(column: np.ndarray) -> np.ndarray:
    """float64, with NaN for each cell that is no finite number."""
    if column.dtype.kind in "mM":
        known = ~np.isnat(column)
        return np.where(known, (column - column[known.argmax()]).astype(np.float64), np.nan)
    if column.dtype == object:
        column = np.array([cell if isinstance(cell, float) else np.nan for cell in column])
    values = column.astype(np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def readings(column: np.ndarray) -> list[np.ndarray]:
    """A time column as numbers, once for each order of day, month and year that fits it.

    A cell that is no time becomes NaN. The list is empty if most cells are none.
    """
    if column.dtype.kind in "iuf" and all(_DIGITS.fullmatch(f"{v:.15g}") for v in sample(column)):
        with suppress(ValueError):
            return [_parse_iso(_DIGITS.sub(r"\1T\2", f"{v:.15g}").rstrip("T") for v in column)]
    if 2 * sum(map(looks_like_time, sample(column))) <= len(sample(column)):
        candidates = [as_numbers(column)]
    else:
        cells = list(map(str, column))
        if any(map(_COLONLESS_TIME.search, sample(cells))):
            cells = [_COLONLESS_TIME.sub(r" \1:\2:\3", cell) for cell in cells]
        with suppress(ValueError, OverflowError):
            return [_parse_iso(cells)]
        is_ambiguous = any(map(_NUMERIC_DATE.search, sample(cells)))
        orders = _DATE_ORDERS if is_ambiguous else _DATE_ORDERS[:1]
        if all(np.isnan(_parse(sample(cells), orders)).mean(axis=1) > 0.5):
            return []
        candidates = list(_parse(cells, orders))
    unread = [np.isnan(values).mean() for values in candidates]
    return [v for v, share in zip(candidates, unread, strict=True) if share == min(unread) <= 0.5]


def _since_1970(moment: datetime) -> float:
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _parse_iso(cells: Iterable[str]) -> np.ndarray:
    return np.array([_since_1970(datetime.fromisoformat(cell)) for cell in cells])


def _parse(cells: Sequence[str] | np.ndarray, orders: Sequence[str]) -> np.ndarray:
    """Seconds, `[orders, cells]`. dateutil is slow, so it reads each distinct hour only once."""
    hours: dict[str, int] = {}
    which, within = np.empty(len(cells), dtype=int), np.zeros(len(cells))
    for index, cell in enumerate(cells):
        if match := _TIME_OF_DAY.search(cell):
            hour, minute, second, fraction = match.groups("0")
            if match[4] and not match[3]:  # A stopwatch's minutes and seconds, as in 12:30.5.
                hour, minute, second = "0", hour, minute
            within[index] = 60 * float(minute) + float(f"{second}.{fraction}")
            cell = f"{cell[: match.start()]}{hour}:00{cell[match.end() :]}"
        which[index] = hours.setdefault(cell, len(hours))
    starts = np.array([[_start_of_hour(hour, order) for hour in hours] for order in orders])
    seconds = starts[:, which] + within
    if (known := np.isfinite(seconds[0])).any() and seconds[0, known].max() < _DAY:
        # Without a date, the clock starts again at midnight.
        midnights = np.diff(seconds[0, known], prepend=0) < -0.9 * _DAY
        seconds[:, known] += _DAY * midnights.cumsum()
    return seconds


def _start_of_hour(text: str, order: str) -> float:
    if duration := re.fullmatch(r"(?:(\d{1,9}) days?,? )?(\d{1,9}):00", text):
        return _DAY * float(duration[1] or 0) + 3600 * float(duration[2])
    if date := _NUMERIC_DATE.search(text):
        # Left to itself, dateutil would choose between day and month anew in each row.
        year, month, day = map(int, date.expand(order).split("-"))
        if month > 12 or day > 31:
            return np.nan
        text = text.replace(date[0], f"{year + 2000 * (year < 100)}-{month:02}-{day:02}")
    with suppress(ValueError, ArithmeticError):
        # Of a time zone only the offset counts, so that the machine's own zone plays no part.
        moment = parser.parse(
            text.strip("[]'"), default=datetime(1970, 1, 1), tzinfos=lambda _, offset: offset or 0
        )
        return _since_1970(moment)
    return np.nan
