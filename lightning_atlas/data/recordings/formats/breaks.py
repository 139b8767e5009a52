"""Where a table's rows break: at empty rows, gaps in time, joins and bad stretches."""

from math import isclose

import numpy as np
import pandas as pd

from lightning_atlas.data.names import find_column, folded
from lightning_atlas.data.recordings.formats.clocks import (
    FEWEST_ROWS,
    TIME_WORD,
    is_sure_clock,
    joined_clock,
    read_clock,
)
from lightning_atlas.data.recordings.formats.columns import Columns
from lightning_atlas.data.recordings.formats.long_tables import Cut
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError

_ROWS_TO_CATCH_UP = 32
DRIFT_OF_A_CLOCK = 0.05


class Timeline:
    """Which rows are left out and which follow a break. Time may start again in each recording.

    It settles the table's rate as well. `rate` is the user's `sampling_rate`.
    """

    def __init__(self, table: Table, columns: Columns, cut: Cut, rate: float | None) -> None:
        require_same_rate((rate, "sampling_rate"), (table.rate, table.source), 1e-3)
        self.table, table.rate = table, table.rate or rate
        self._rate_origin = "sampling_rate" if rate else table.source
        self._seconds: np.ndarray | None = None
        self._has_gaps = False
        clocks = columns.times if columns.clocks is None else columns.clocks
        self.is_left_out = self._empty_rows(columns.features)
        self.is_break = self.is_left_out.copy()
        if self.is_break.any():  # A row with a time and a rare remark is an event, and no hole.
            remarks = table.frame.loc[:, table.frame.columns.isin(columns.unused)].notna()
            has_remark = remarks.loc[:, remarks.mean() < 0.5].any(axis=1)
            self.is_break &= ~(has_remark & table.take(clocks).notna().any(axis=1)).to_numpy()
        if columns.clocks is None and not clocks and table.frame.index.name == "row":
            self.is_break[1:] |= _starts_of_blocks(table.frame.index.to_numpy())
        has_values = ~self.is_left_out[cut.rows]
        self._rows, self._is_same = cut.rows[has_values], np.diff(cut.numbers[has_values]) == 0
        times = _clocks(table, clocks if has_values.any() else [], columns.times)
        is_sure, is_fine = {name: is_sure_clock(name, times[name]) for name in times}, False
        says_time = {name: bool(TIME_WORD.search(folded(name))) for name in times}
        # A mere count of the rows comes last, since it would hide the gaps of a clock.
        for name in sorted(times, key=lambda name: (not is_sure[name], not says_time[name])):
            if is_sure[name] or not is_fine:
                is_fine |= self._follow(name, times[name]) and (is_sure[name] or says_time[name])
        for start, stop in table.breaks:
            first, last = self.seconds().searchsorted([start, stop])
            self.is_left_out[first:last] = self.is_break[first : first + 1] = True

    def seconds(self) -> np.ndarray:
        """The middle of each row, in seconds from the start of the first."""
        if not self.table.rate or (self._has_gaps and self._seconds is None):
            raise InputError(
                f"{self.table.source} has events, and nothing says when its rows are. Set "
                "sampling_rate, or give its time column a unit, as in `time_s`."
            )
        if self._seconds is None:
            self._seconds = (np.arange(len(self.is_break)) + 0.499) / self.table.rate
        return self._seconds

    def _empty_rows(self, features: list[str]) -> np.ndarray:
        table = self.table
        if table.signal.names and not (table.signal.may_have_holes or table.marks):
            return np.zeros(len(table.frame), bool)
        is_empty = np.isnan(table.floats(features[:1])[:, 0])
        rows = np.flatnonzero(is_empty)
        for first in range(0, len(rows), table.rows_at_once):
            part = rows[first : first + table.rows_at_once]
            is_empty[part] = table.take(features, part).isna().all(axis=1)
        return is_empty

    def _follow(self, name: str, column: pd.Series) -> bool:
        """Break at a clock's gaps, and take its rate. False if it is coarser than the rows."""
        table, unit = self.table, self.table.units.get(name, "")
        times, is_in_seconds = read_clock(f"{name} {unit}" if unit else name, column)
        is_unread = ~np.isfinite(times) & column.notna().to_numpy()
        filled = pd.Series(times)
        filled = filled.interpolate(limit_area="inside") if filled.hasnans else filled
        times = filled.to_numpy()[self._rows]
        self._refuse(
            name,
            np.isnan(times) | is_unread[self._rows],
            "this is no time. Correct or delete the row",
        )
        steps = self._steps(name, times, is_sure_clock(name, column) or name == "t")
        is_tick = steps > 0
        is_gap = np.zeros(len(steps), bool)
        stated = 1 / table.rate if table.rate and is_in_seconds else 0
        is_gap[is_tick] = are_gaps(steps[is_tick], stated) if is_tick.any() else False
        if is_gap.sum() > max(len(steps) / 8, 2):
            self._refuse(name, is_gap, "time has a gap here and every few rows. Resample the rows")
        self.is_break[self._rows[is_gap | (steps < 0)]] = True
        self._has_gaps |= bool(is_gap.any())
        if np.count_nonzero(steps == 0) > 0.01 * len(steps) or not is_tick.any():
            self._require_not_interleaved(name, steps == 0)
            return False
        even = steps[is_tick & ~is_gap]
        pace = pd.Series(even).rolling(2 * _ROWS_TO_CATCH_UP).mean()
        if not stated and pace.max() > 1.5 * pace.min():
            is_fastest = self._rows == self._rows[is_tick & ~is_gap][pace.idxmin()]
            self._refuse(
                name, is_fastest, "the rows come faster here than elsewhere. Resample them"
            )
        if not is_in_seconds and len(steps) >= FEWEST_ROWS and is_sure_clock(name, column):
            table.steps[name] = float(even.mean())
        if is_in_seconds and len(steps) >= FEWEST_ROWS:
            rate = float(1 / even.mean())
            rate = float(round(rate)) if isclose(rate, round(rate), rel_tol=1e-3) else rate
            own = rate, f"the times of {table.source}"
            require_same_rate((table.rate, self._rate_origin), own, DRIFT_OF_A_CLOCK)
            table.rate = table.rate or rate
            if (filled := filled.ffill().bfill()).is_monotonic_increasing:
                self._seconds = (filled - filled[0]).to_numpy() + 0.499 / table.rate
        return True

    def _steps(self, name: str, times: np.ndarray, is_clock: bool) -> np.ndarray:
        """The step to each row. Only a counter may start again, and so step back."""
        steps = np.r_[np.nan, np.where(self._is_same, np.diff(times), np.nan)]
        # A packet counter goes from 255 to 0. A DataFrame's index falls where two were joined.
        restarts = (steps < 0) & ((times == times.min()) | (name == "index")) & (not is_clock)
        top = times.max()
        ends_midway = times[-1] != top  # A counter of the rows of epochs ends with a whole one.
        if top >= 127 and np.log2(top + 1) % 1 == 0 and ends_midway and name != "index":
            steps[restarts & (steps == -top)] = 1
        self._refuse(
            name,
            (steps < 0) & ~restarts,
            "time steps back, so the rows are out of order. Sort them, or name the column that "
            "tells recordings apart in recording_columns",
        )
        return steps

    def _require_not_interleaved(self, clock: str, repeats: np.ndarray) -> None:
        """Times repeat if the clock is coarse, or if a column goes through its values at each."""
        rows_a_time = len(repeats) / np.count_nonzero(~repeats)
        for name, column in self.table.frame.iloc[self._rows].items():
            codes = pd.factorize(column)[0]
            is_few = codes.max() < 1.5 * rows_a_time < len(repeats) / 5
            if is_few and np.diff(codes, prepend=0)[repeats].all():
                cure = "Give each channel its own column, or name recordings in recording_columns"
                self._refuse(clock, repeats, f"the rows are interleaved by {name!r}. {cure}")

    def _refuse(self, clock: str, is_wrong: np.ndarray, fault: str) -> None:
        if is_wrong.any():
            raise InputError(
                f"{self.table.place(self._rows[is_wrong.argmax()], clock)}: {fault}. "
                "To take the rows as evenly spaced and in order, set time_column to ''."
            )


def _clocks(table: Table, names: list[str], time_columns: list[str]) -> dict[str, pd.Series]:
    """Their columns. A `time` of day takes its day from a `date`."""
    clocks = {name: table.take([name])[name] for name in names}
    date, time = find_column("date", time_columns), find_column("time", names)
    if not (date and time):
        return clocks
    if (joined := joined_clock(table.take([date])[date], clocks[time])) is not None:
        clocks[time] = joined
        clocks.pop(date, None)
    return clocks


def _starts_of_blocks(lines: np.ndarray) -> np.ndarray:
    """Blank lines or comments that recur set blocks of rows apart. A single one is a stray."""
    steps = np.diff(lines)
    is_apart = steps > steps.min(initial=lines[-1])  # Some files are double-spaced throughout.
    return is_apart & (is_apart.sum() > 1)


def are_gaps(steps: np.ndarray, stated: float) -> np.ndarray:
    """Long steps, but for late stamps that the next rows make up for."""
    is_long = steps > 1.75 * max(stated, np.quantile(steps, 0.5, method="lower"))
    if not is_long.any():
        return is_long
    usual = max(stated, steps[~is_long].mean())
    delay = np.cumsum(steps - usual)
    lasting = pd.Series(delay[::-1]).rolling(_ROWS_TO_CATCH_UP, 1).min().to_numpy()[::-1]
    return is_long & (lasting - np.r_[0, delay[:-1]] > usual / 2)


def require_same_rate(
    one: tuple[float | None, str], other: tuple[float | None, str], tolerance: float
) -> None:
    """Each is a rate, if it is known, and what says so."""
    if one[0] and other[0] and not isclose(one[0], other[0], rel_tol=tolerance):
        raise InputError(
            f"The sampling rates differ: {one[0]:g} Hz ({one[1]}) and {other[0]:g} Hz "
            f"({other[1]}). Resample the recordings to one rate, or correct sampling_rate."
        )
