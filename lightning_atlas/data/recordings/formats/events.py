"""Events and annotations as label columns, with no label on the rows between them."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_atlas.data.recordings.table import Table, clean_text, is_missing
from lightning_atlas.errors import InputError
from lightning_atlas.storage import open_text

EVENT = "event"
_NAMES_OF_THE_CLASS = ("trial_type", "value", "event", "label", "condition", "tags")
_MOST_CLASSES_OF_OTHER_COLUMNS = 32
_SECONDS_OF_A_LONE_EVENT = 1.0

Span = tuple[float, float]


class Events(NamedTuple):
    origin: str
    """What notes call them. Recordings that are alike share the wording."""
    onsets: np.ndarray
    """Seconds from the first row."""
    durations: np.ndarray
    labels: Mapping[str, Sequence[Any] | np.ndarray]
    """By label column, each event's class."""


def add_events(
    table: Table,
    events: Events,
    span: Span | None,
    unlabelled: Sequence[Span] = (),
    times: np.ndarray | None = None,
) -> None:
    """Add a sparse label for each of the events' columns. `unlabelled` stretches get no label.

    Rows are placed by `times`, in seconds from the first, or else by the table's sampling rate.
    """
    if not len(events.onsets):
        return
    rate = table.sampling_rate or 0.0

    def rows_at(seconds: Any) -> np.ndarray:
        if times is not None:
            return np.searchsorted(times, np.asarray(seconds) - 1e-9)
        return np.rint(np.clip(np.asarray(seconds) * rate, 0, len(table))).astype(int)

    starts, stops, rule = _stretches(events, span, 1 / rate if rate else 0.0)
    starts, stops = rows_at(starts), rows_at(stops)
    order = np.lexsort((-stops, starts))  # Painted in this order, an inner event shows.
    for column, cells in events.labels.items():
        name = f"{column}_label" if column in table.columns else column
        names = [class_name(cell) for cell in cells]
        classes = sorted(set(names) - {""})
        index = {label: code for code, label in enumerate(classes)}
        codes = np.full(len(table), -1, np.min_scalar_type(-len(classes) - 1))
        overlaps = 0
        for event in (event for event in order if names[event]):
            rows, code = codes[starts[event] : stops[event]], index[names[event]]
            overlaps += ((rows >= 0) & (rows != code)).any()
            rows[:] = code
        for start, stop in map(rows_at, unlabelled):
            codes[start:stop] = -1
        table.columns[name], table.classes[name] = codes, classes
        table.sparse_labels.add(name)
        if overlaps and column == EVENT:
            table.doubts.append(
                f"{table.source}: {overlaps:,} event(s) overlap one of another class, and the "
                "later one labels those rows. Shorten event_span, or remove the events that are "
                "no class."
            )
    table.notes.append(f"{EVENT}: from {events.origin}, {rule}")
    end = len(table) / rate if times is None else times[-1]
    if outside := np.count_nonzero((events.onsets + events.durations < 0) | (events.onsets > end)):
        table.doubts.append(
            f"{table.source}: {outside:,} of the {len(events.onsets):,} events from "
            f"{events.origin} lie outside the recording's {end:g} s. Check that they belong to it."
        )


def _stretches(
    events: Events, span: Span | None, seconds_a_row: float
) -> tuple[np.ndarray, np.ndarray, str]:
    """When each event's label starts and stops, and that rule in words."""
    onsets = events.onsets
    if span is not None:
        return onsets + span[0], onsets + span[1], f"{span[0]:g} to {span[1]:g} s after each onset"
    lasts = events.durations > 1.5 * seconds_a_row  # Some formats give a marker one sample.
    if lasts.any():
        rule = "each for its duration"
        if not lasts.all():
            rule += "; those without one label nothing unless you set event_span"
        return onsets, onsets + events.durations * lasts, rule
    distinct = np.unique(onsets)
    usual = np.median(np.diff(distinct)) if len(distinct) > 1 else _SECONDS_OF_A_LONE_EVENT
    following = np.append(distinct, np.inf)[np.searchsorted(distinct, onsets, side="right")]
    rule = "each until the next, and for at most their median gap (event_span changes that)"
    return onsets, np.minimum(following, onsets + usual), rule


def class_name(cell: Any) -> str:
    """The same text for 3, 3.0 and "3", and "" for a missing value."""
    if isinstance(cell, list | tuple | np.ndarray):
        return "+".join(map(class_name, cell))
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    if isinstance(cell, str):
        return clean_text(cell)
    return "" if is_missing(cell) else f"{cell:.15g}" if np.isreal(cell) else str(cell)


def events_of_columns(
    origin: str, onsets: Any, durations: Any, columns: Mapping[str, Iterable[Any]]
) -> Events:
    """Events from a table of trials. Each column with a few distinct values becomes a label."""
    names = {column: list(map(class_name, cells)) for column, cells in columns.items()}
    names = {column: cells for column, cells in names.items() if any(cells)}
    labels = {c: n for c, n in names.items() if len(set(n)) <= _MOST_CLASSES_OF_OTHER_COLUMNS}
    main = next((c for c in (*_NAMES_OF_THE_CLASS, *labels) if c in names), None)
    labels.pop(EVENT, None)
    return Events(
        origin if main is None else f"{main!r} in {origin}",
        np.asarray(onsets, float),
        np.nan_to_num(np.asarray(durations, float)),
        {EVENT: names[main] if main else [EVENT] * len(onsets), **labels},
    )


def read_bids_events(path: Path) -> Events:
    """An `_events.tsv` file: onsets and durations in seconds, and any other columns."""
    columns = read_bids_table(path)
    if "onset" not in columns:
        raise InputError(f"{path} has no column 'onset'. BIDS asks for one, and for tabs.")
    onsets = _seconds(columns.pop("onset"), path, "onset")
    durations = _seconds(columns.pop("duration", [""] * len(onsets)), path, "duration")
    columns.pop("sample", None)
    known = np.flatnonzero(np.isfinite(onsets))  # BIDS allows an event whose time is unknown.
    columns = {name: [cells[row] for row in known] for name, cells in columns.items()}
    origin = "the _events.tsv file" + " (but for rows without an onset)" * (
        len(known) < len(onsets)
    )
    return events_of_columns(origin, onsets[known], durations[known], columns)


def read_bids_table(path: Path) -> dict[str, list[str]]:
    """The columns of one of BIDS's small tables, with "" for a missing value."""
    try:
        with open_text(path, errors="backslashreplace") as file:
            rows = [[clean_text(c) for c in row] for row in csv.reader(file, delimiter="\t")]
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    names, *rows = [row for row in rows if any(row)] or [[]]
    rows = [["" if cell.lower() == "n/a" else cell for cell in row] for row in rows]
    return {
        name.lower().replace(" ", "_"): [row[index] if index < len(row) else "" for row in rows]
        for index, name in enumerate(names)
    }


def _seconds(cells: list[str], path: Path, column: str) -> np.ndarray:
    try:
        return np.array([float(cell.replace(",", ".") or "nan") for cell in cells])
    except ValueError as error:
        raise InputError(f"{path}, column {column!r}: {error}. Give seconds, or n/a.") from error
