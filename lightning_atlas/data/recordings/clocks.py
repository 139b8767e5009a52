"""Telling clocks and row counters from signals, and checking the rows' order against them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_atlas.data.recordings.table import Table, folded
from lightning_atlas.data.recordings.times import as_numbers, readings

_UNIT = r"[mnuμ]?s|m?secs?|(milli|micro|nano)?seconds|min|minutes|h|hours"
_CLOCK = r"(date ?|unix ?)?time ?(stamp)?|date|elapsed|clock|millis|micros|zeit(stempel)?|tiempo"
_CLOCK_NAME = re.compile(rf"({_CLOCK})(\W+({_UNIT})\W*)?|t\W+({_UNIT})\W*")
_CLOCK_WORD = re.compile(rf"time|\b({_CLOCK})\b")
_COUNTER = r"samples?|frames?|index|step|unnamed"
_COUNTER_WORD = re.compile(
    rf"#|\b({_COUNTER}|row|record|[ikn]|idx?|no|nr|num|number|counter|seq|packet|coords)\b"
)
_CLOCK_OR_SIGNAL_WORD = re.compile(rf"\b(t|ts|s|ms|sec|secs|seconds|{_COUNTER})\b")
_FEWEST_ROWS_OF_A_COUNTER = 16


def has_clock_name(name: str) -> bool:
    """Whether the whole name says so, as `Time (s)` does and `reaction_time` does not."""
    return _CLOCK_NAME.fullmatch(folded(name)) is not None


@np.errstate(all="ignore")
def tells_time(name: str, column: np.ndarray) -> bool:
    """Whether a column of numbers is a clock or a counter, going by its name and its steps."""
    values = as_numbers(column)
    values = values[~np.isnan(values)]
    is_long = len(values) >= _FEWEST_ROWS_OF_A_COUNTER
    steps = np.diff(values)
    moves = steps[steps != 0]
    if not moves.size or (len(values) < len(column) and not is_long):
        return False
    if abs(np.sign(moves).mean()) < 0.8:
        return is_long and has_clock_name(name)
    if _CLOCK_WORD.search(folded(name)) or _CLOCK_OR_SIGNAL_WORD.search(folded(name)):
        return True
    usual = np.median(moves)
    is_even = (np.abs(steps - usual) <= 0.25 * usual).mean() >= 0.99
    # Rounding makes a clock's steps uneven, but keeps it within a step of a straight line.
    line = np.linspace(values[0], values[-1], len(values))
    is_straight = len(moves) == len(steps) and np.abs(values - line).max() <= usual
    return is_long and bool(is_even or is_straight)


@np.errstate(all="ignore")
def may_be_clock(name: str, column: np.ndarray) -> bool:
    """Whether a feature runs one way as an uneven clock does, or is a counter out of order."""
    values = as_numbers(column)
    steps = np.diff(values)
    moves = np.sign(steps[steps != 0])
    if len(moves) < _FEWEST_ROWS_OF_A_COUNTER:
        return False
    # A level that sinks now and then, as a battery's does, is no clock in reverse.
    if name == "t" or moves.mean() >= 0.9 or np.sign(steps).mean() <= -0.9:
        return True
    ranked = np.diff(np.sort(values))
    is_numbering = (ranked % 1 == 0).all() and _COUNTER_WORD.search(folded(name))
    return bool(ranked.min() > 0 and (is_numbering or ranked.max() <= 1.5 * ranked.min()))


@np.errstate(all="ignore")
def may_be_signal(table: Table, name: str) -> bool:
    """Whether a column of numbers that counts as time could as well be a rising measurement."""
    column, words = table.columns[name], folded(name)
    values = as_numbers(column)
    if column.dtype.kind in "mM" or np.isnan(values).mean() > 0.5 or _CLOCK_WORD.search(words):
        return False
    is_first = name == next(iter(table.columns))
    if has_clock_name(name) or re.fullmatch(
        rf"t|ts|{_UNIT}|{_COUNTER}", words if is_first else name
    ):
        return False
    counts_rows = np.nanmedian(np.diff(values)) == 1
    if re.fullmatch(r"column \d+", words):  # Above 1e9 it is the seconds since 1970, or finer.
        return not (is_first or counts_rows or values[0] > 1e9)
    return not (counts_rows and _COUNTER_WORD.search(words))


def order_doubts(table: Table, clocks: Sequence[str]) -> Iterator[str]:
    """What the time columns say against one row for each time step, evenly spaced and in order."""
    times = {name: readings(table.columns[name]) for name in clocks}
    repeats = {name: _repeats(found[0]) for name, found in times.items() if found}
    has_fine_clock = any(3 * repeated.sum() < len(table) for repeated in repeats.values())
    for name, repeated in repeats.items():
        if 3 * repeated.sum() >= len(table) and not repeated.all():
            key = _column_that_alternates(table, repeated, clocks)
            if key or not has_fine_clock:
                yield (
                    f"{table.place(int(repeated.argmax()) + 1, name)}: timestamps repeat, so the "
                    + (f"rows are interleaved by {key!r}" if key else "rows may be interleaved")
                    + ", and windows would mix channels or subjects. "
                    + ("Give" if key else "Unless the clock is just coarse, give")
                    + " each channel its own column, and each subject its own file."
                )
        if jump := _jump(table, name, times[name]):
            yield jump
    for name in (name for name in clocks if not times[name] and not has_fine_clock):
        yield (
            f"{table.place(0, name)}: {str(table.columns[name][0])[:40]!r} cannot be read as a "
            "time, so gaps and the order of the rows are not checked. Write times as "
            "2024-03-01 10:00:00, or name a column of seconds in time_column."
        )


def _repeats(times: np.ndarray) -> np.ndarray:
    return times[1:] == times[:-1]


def _column_that_alternates(
    table: Table, repeated: np.ndarray, clocks: Sequence[str]
) -> str | None:
    """A column that goes through the same few values at each time, as channel names do."""
    rows_a_time = len(table) / (1 + np.count_nonzero(~repeated))
    for name, column in table.columns.items():
        distinct = set(map(str, column[: int(10 * rows_a_time)]))
        is_few = name not in clocks and len(distinct) <= 1.5 * rows_a_time < len(table) / 5
        if is_few and not _repeats(column)[repeated].any():
            return name
    return None


@np.errstate(all="ignore")
def _jumps(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows before and after each gap or step back. Unreadable times are bridged."""
    known = np.flatnonzero(~np.isnan(times))
    steps, top = np.diff(times[known]), times[known].max()
    if top >= 127 and np.log2(top + 1) % 1 == 0:  # A packet counter starts again after 255.
        steps[steps == -top] = 1
    usual = np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
    jumps = np.flatnonzero((steps < 0) | (steps > (np.diff(known) + 0.75) * usual))
    return known[jumps], known[jumps + 1]


def _jump(table: Table, name: str, times: Sequence[np.ndarray]) -> str | None:
    found = sorted(map(_jumps, times), key=lambda jumps: len(jumps[0]))
    if not found or not found[0][0].size:
        return None
    (before, after), column = found[0], table.columns[name]
    count = f"{len(after):,} such jumps"
    if 2 * len(after) > len(table) and np.mean(times[0][after] < times[0][before]) > 0.9:
        count += ": the rows run backwards"
    if any(not np.array_equal(after, other) for _, other in found):
        count += ", or more: the dates don't show which number is the day"
    return (
        f"{table.place(after[0], name)}: time jumps from {column[before[0]]} to "
        f"{column[after[0]]} ({count}), and windows treat rows as evenly spaced and in order. "
        "Sort the rows, and save each unbroken stretch as its own file."
    )
