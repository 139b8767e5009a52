"""A table as unbroken stretches of its features, with their labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import isclose

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats import cells, clocks, columns, events, long_tables
from lightning_atlas.data.recordings.formats.columns import Channels
from lightning_atlas.data.recordings.formats.names import find_column, listed
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError
from lightning_atlas.limits import require_memory

_BYTES_A_ROW = 64
_DRIFT_OF_A_CLOCK = 0.05


@dataclass
class FileContent:
    """What one file or Python object holds. A file of several arrays gives one for each."""

    file: str
    is_file: bool
    channels: Channels
    rate: float | None
    units: pd.DataFrame
    """`name`, `session` and `length` of each unbroken stretch. A recording's share its name."""
    owners: pd.DataFrame
    """For each unit, its values in the columns that cut the table, such as the subject."""
    labels: pd.DataFrame
    """For each row of the units: numbers or Categoricals of text, with NaN for no label."""
    positions: np.ndarray
    """For each row of the units, its index in the file or the trial."""
    pieces: Iterator[np.ndarray]
    """The rows of the units as finite float64 `[rows, channels]`. Use them before the next file."""
    time_columns: list[str]
    unused_columns: list[str]
    notes: list[str]
    warnings: list[str]


class Cutter:
    """Gives each of a table's columns its role, and cuts its rows wherever they break.

    Args:
        trained: With it, the features are those of training.
        is_for_prediction: Then only the features have to be there, and no labels are read.
    """

    def __init__(
        self,
        file: str,
        table: Table,
        options: ReadOptions,
        trained: Channels | None,
        is_for_prediction: bool,
    ) -> None:
        require_memory(_BYTES_A_ROW * len(table.frame), f"Reading {table.source}", "Shorten it.")
        self.file, self.table, self.options = file, table, options
        self.is_for_prediction = is_for_prediction
        asked = {name: find_column(name, table.names) for name in as_list(options.label_columns)}
        self.label_columns = {name: column for name, column in asked.items() if column}
        time = self._named("time_column")
        taken = [*self.label_columns.values(), *time]
        keys = [find_column(options.group_by or "", table.names), *self._named("recording_columns")]
        features = (
            columns.named_features(table, as_list(options.feature_columns), taken)
            if not trained
            else columns.trained_features(table, trained)
        )
        if twice := [name for name in taken if name in features or taken.count(name) > 1]:
            raise InputError(
                f"The column {twice[0]!r} is named twice among the features, label_columns and "
                "time_column. Give it one role."
            )
        if options.recording_columns is None:
            keys += [
                name for name in long_tables.usual_columns(table) if name not in taken + features
            ]
        self._keys = list(dict.fromkeys(filter(None, keys)))
        self._require_distinct(taken + features + self._keys)
        self.rows, self.recording, self.owners = long_tables.cut(
            table, self._keys, file + table.suffix
        )
        roles = self._roles([n for n in table.names if n not in taken + features + self._keys])
        if not features and (unsure := [name for name, role in roles.items() if role is None]):
            raise InputError(
                f"{table.source}: {listed(unsure)} could be a clock or a row index as well as a "
                "signal. Name it in time_column, or name the signals in feature_columns."
            )
        self.features = features or [name for name, role in roles.items() if role == "feature"]
        if not self.features:
            raise InputError(
                f"{table.source} has no column of numbers besides time and labels. "
                "Name the columns to learn from in feature_columns."
            )
        self._require_distinct(self.features)
        self.time_columns = time + [name for name, role in roles.items() if role == "time"]
        used = {*self.features, *self.time_columns, *taken}
        self.unused = [name for name in table.names if name not in used]
        self._checked_clocks = time or ([] if options.time_column == "" else self.time_columns)

    def content(self, channels: Channels) -> FileContent:
        """With the features in the order of `channels`."""
        table, rows = self.table, self.rows
        self.features = [table.require(name, "a feature") for name in channels.names]
        is_dropped, is_break = self._empty_rows()
        seconds = self._follow_clocks(is_dropped, is_break)
        for start, stop in table.breaks:
            first, last = self._require(seconds).searchsorted([start, stop])
            is_dropped[first:last], is_break[first : first + 1] = True, True
        labels = {} if self.is_for_prediction else self._labels(seconds)
        if is_dropped.all():
            raise InputError(f"{table.source} has no row that holds values and is not marked bad.")
        is_kept = ~is_dropped[rows]
        stretch = (self.recording + is_break[rows].cumsum(dtype=np.int32))[is_kept]
        rows, firsts = rows[is_kept], np.flatnonzero(np.diff(stretch, prepend=-1))
        owners = self.owners.iloc[self.recording[is_kept][firsts]]
        units = owners.index.to_frame(index=False).assign(length=np.diff(firsts, append=len(rows)))
        if table.trial_onsets is not None:
            units["onset"] = table.trial_onsets[rows[firsts] // table.trial_length]
        if num_breaks := units.name.duplicated().sum() or is_dropped.any():
            table.notes.append(
                f"{self.file}: no window crosses its gaps, empty rows, joins or bad stretches "
                f"({int(num_breaks):,} breaks, {is_dropped.sum():,} rows left out)"
            )
        self.rows, step = rows, table.rows_at_once
        return FileContent(
            self.file,
            table.is_file,
            channels,
            table.rate,
            units,
            owners.reset_index(drop=True),
            pd.DataFrame({name: own[rows] for name, own in labels.items()}, range(len(rows))),
            rows % table.trial_length if table.trial_length else rows,
            (self.numbers(rows[start : start + step]) for start in range(0, len(rows), step)),
            self.time_columns,
            self.unused,
            table.notes,
            table.warnings,
        )

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """The features of these rows, or a refusal that names the first cell that is no number."""
        frame = self._take(self.features, rows)
        if any(dtype.kind not in "biuf" for dtype in frame.dtypes):
            values = np.stack([cells.as_numbers(column) for _, column in frame.items()], axis=1)
        else:
            values = frame.to_numpy(float, na_value=np.nan)
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            place = self.table.place(rows[row], self.features[column])
            raise cells.bad_cell(place, frame.iloc[row, column])
        return values

    def _named(self, argument: str) -> list[str]:
        names = filter(None, as_list(getattr(self.options, argument)))
        wanted = (
            n for n in names if not self.is_for_prediction or find_column(n, self.table.names)
        )
        return [self.table.require(name, argument) for name in wanted]

    def _require_distinct(self, names: list[str]) -> None:
        everything = pd.Index(self.table.names)
        for name in everything[everything.duplicated()].intersection(names):
            raise InputError(
                f"{self.table.source}: two columns are named {name[:40]!r}. Rename one, leave them "
                "out of feature_columns, or set header_rows to the rows that hold the names."
            )

    def _roles(self, names: list[str]) -> dict[str, str | None]:
        """Columns that stay in their file are judged by their first rows."""
        table, roles = self.table, dict[str, str | None](self.table.roles)
        judged = [name for name in dict.fromkeys(names) if name not in roles]
        stop = table.rows_at_once if set(judged) & set(table.signal.names) else None
        for name, column in table.take(judged, self.rows[:stop]).items():
            roles[name] = columns.role_of(name, column, self.recording[:stop])
        return {name: roles[name] for name in names}

    @cached_property
    def _marks(self) -> dict[str, list[str | float]]:
        """By column, what stands for no value. A listed value that a label has is for the labels."""
        marks = {name: self.options.marks_of(name) or [] for name in self.table.names}
        if isinstance(self.options.missing_values, Mapping):
            for name in self.options.missing_values if not self.is_for_prediction else ():
                self.table.require(name, "missing_values")
        elif self.options.missing_values and self.label_columns:
            labels = self.table.take(list(self.label_columns.values()))
            for mark in as_list(self.options.missing_values):
                if any(
                    cells.without(own, [mark]).count() < own.count() for _, own in labels.items()
                ):
                    self._spare_features(mark, marks)
        return {name: own for name, own in marks.items() if own}

    def _spare_features(self, mark: str | float, marks: dict[str, list[str | float]]) -> None:
        """A value far outside a feature's range is no signal, so there it stays a mark."""
        first_rows = self.rows[: self.table.rows_at_once]
        for name, column in self.table.take(self.features + self.time_columns, first_rows).items():
            if column.dtype.kind in "iuf":
                others = cells.without(column, [mark]).astype(float)
                if not np.ptp(column.dropna().astype(float)) > 3 * (others.max() - others.min()):
                    marks[name] = [other for other in marks[name] if other != mark]

    def _take(self, names: list[str], rows: np.ndarray | None = None) -> pd.DataFrame:
        frame = self.table.take(names, rows)
        for name in self._marks.keys() & names:
            frame = frame.assign(**{name: cells.without(frame[name], self._marks[name])})
        return frame

    def _empty_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows without any feature, and those of them that are time steps and not events."""
        table, is_empty = self.table, np.zeros(len(self.rows), bool)
        if table.signal.may_have_holes or not table.signal.names or self._marks:
            for rows in np.array_split(self.rows, len(self.rows) // table.rows_at_once + 1):
                is_empty[rows] = self._take(self.features, rows).isna().all(axis=1)
        notes = table.frame.loc[:, table.frame.columns.isin(self.unused)].notna()
        is_event = notes.loc[:, notes.mean() < 0.5].any(axis=1).to_numpy()
        return is_empty, is_empty & ~(is_event & bool(self._checked_clocks))

    def _follow_clocks(self, is_dropped: np.ndarray, is_break: np.ndarray) -> np.ndarray | None:
        """Mark the gaps and settle the rate. Gives the second at which each row ends, if known."""
        table, given = self.table, self.options.sampling_rate
        require_same_rate(given, "sampling_rate", table.rate, table.source, 1e-3)
        table.rate, seconds, has_gaps, is_fine = table.rate or given, None, False, False
        rows, recording = (own[~is_dropped[self.rows]] for own in (self.rows, self.recording))
        for name, column in self._take(self._checked_clocks if len(rows) else []).items():
            times, is_in_seconds = clocks.read_clock(name, column)
            times = (
                pd.Series(times)
                .interpolate(limit_area="inside")
                .mask(np.isnan(times) & column.notna().to_numpy())
            )
            for row in rows[~np.isfinite(times.to_numpy()[rows])][:1]:
                raise InputError(
                    f"{table.place(row, name)}: {str(column.iloc[row])[:40]!r} is no time. Write it as "
                    f"2024-03-01 10:00:00 or as a number, or delete the row. {clocks.IGNORE_CLOCKS}"
                )
            stated = 1 / table.rate if table.rate and is_in_seconds else 0
            gaps, step = clocks.find_gaps(
                name,
                times.to_numpy()[rows],
                recording,
                stated,
                lambda i, n=name: table.place(rows[i], n),
            )
            is_break[rows[gaps]], has_gaps, is_fine = (
                True,
                has_gaps or gaps.any(),
                is_fine or bool(step),
            )
            if step and is_in_seconds and len(rows) >= columns.FEWEST_ROWS_OF_A_CLOCK:
                rate = (
                    round(1 / step)
                    if isclose(1 / step, round(1 / step), rel_tol=1e-3)
                    else 1 / step
                )
                own = f"the times of {table.source}"
                require_same_rate(
                    table.rate,
                    "sampling_rate" if given else table.source,
                    rate,
                    own,
                    _DRIFT_OF_A_CLOCK,
                )
                table.rate, times = table.rate or float(rate), times.ffill().bfill()
                seconds = (
                    (times - times[0]).to_numpy() if times.is_monotonic_increasing else seconds
                )
            elif not step:
                self._require_one_row_a_time(name, times.to_numpy()[rows], rows)
        if (
            not table.rate
            or (has_gaps and seconds is None)
            or (table.events is None and not table.breaks)
        ):
            return None
        return (
            np.arange(len(is_break)) / table.rate if seconds is None else seconds
        ) + 0.499 / table.rate

    def _require_one_row_a_time(self, clock: str, times: np.ndarray, rows: np.ndarray) -> None:
        """Times repeat if the clock is coarse, or if a column goes through its values at each."""
        repeats = np.diff(times) == 0
        rows_a_time = len(rows) / (1 + np.count_nonzero(~repeats))
        for name, column in self.table.frame.iloc[rows].items():
            codes = pd.factorize(column)[0]
            is_few = (
                name not in self.time_columns and codes.max() < 1.5 * rows_a_time < len(rows) / 5
            )
            if is_few and repeats.any() and np.diff(codes)[repeats].all():
                raise InputError(
                    f"{self.table.place(rows[repeats.argmax() + 1], clock)}: times repeat, as the rows "
                    f"are interleaved by {name!r}. If its values are channels, give each its own "
                    "column. If they are recordings, name it in recording_columns."
                )

    def _require(self, seconds: np.ndarray | None) -> np.ndarray:
        if seconds is None:
            raise InputError(
                f"{self.table.source} has events, and nothing says when its rows are. Set "
                "sampling_rate, or give its time column a unit, as in `time_s`."
            )
        return seconds

    def _labels(self, seconds: np.ndarray | None) -> dict[str, np.ndarray | pd.Categorical]:
        """For all rows. A label that this table lacks is left out."""
        table, labels = self.table, {}
        span = None if table.trial_length else self.options.event_span
        for name in as_list(self.options.label_columns) or [events.EVENT]:
            if column := self.label_columns.get(name):
                labels[name] = self._label(column)
            elif table.events is not None:
                is_class = find_column(name, [events.EVENT])
                column = (
                    events.class_column(table)
                    if is_class
                    else find_column(name, table.events.columns[2:])
                )
                if column:
                    painted = events.paint(table, column, self._require(seconds), span)
                    labels[name] = painted if is_class else _numbers_or_text(painted)
        return labels

    def _label(self, name: str) -> np.ndarray | pd.Categorical:
        column = self._take([name])[name]
        if column.dtype.kind in "biuf":
            values = cells.as_numbers(column)
            for row in np.flatnonzero(np.isinf(values))[:1]:
                raise cells.bad_cell(self.table.place(row, name), values[row])
            return values
        distinct = list(column.dropna().unique())
        words = [cell for cell in distinct if isinstance(cell, str)]
        has_fractions = [w for w in words if cells.is_number(w) and not w.lstrip("-").isdigit()]
        if words and len(distinct) - len(words) + len(has_fractions) > cells.MOST_NUMBERED_CLASSES:
            raise cells.bad_cell(self.table.place((column == words[0]).argmax(), name), words[0])
        for word in filter(cells.is_missing, words if self.options.marks_of(name) is None else ()):
            message = (
                f"{self.table.place((column == word).argmax(), name)}: {word!r} could be a class or no "
                f"label. Set missing_values to [] for a class, or to [{word!r}] for no label."
            )
            if word.lower() != "null":  # Activity data sets call their class of no activity so.
                raise InputError(message)
            self.table.warnings.append(f"{message} It counts as a class.")
        return cells.as_text(column)


def _numbers_or_text(painted: pd.Categorical) -> np.ndarray | pd.Categorical:
    numbers = pd.to_numeric(painted.categories, errors="coerce").to_numpy(float)
    return painted if np.isnan(numbers).any() else np.append(numbers, np.nan)[painted.codes]


def require_same_rate(
    rate: float | None, origin: str, other: float | None, other_origin: str, tolerance: float
) -> None:
    if rate and other and not isclose(rate, other, rel_tol=tolerance):
        raise InputError(
            f"The sampling rates differ: {rate:g} Hz ({origin}) and {other:g} Hz ({other_origin}). "
            "Resample the recordings to one rate, or correct sampling_rate."
        )
