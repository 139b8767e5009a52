"""Events and annotations as labels, with no label on the rows between them."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.names import folded, listed
from lightning_atlas.data.recordings.formats.cells import as_numbers, typed
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.errors import InputError

EVENT = "event"
BAD_IN_MNE, BAD_IN_A_TABLE = "(?i)bad", r"BAD|[Bb]ad[\W_]"  # In a table, "bad" can be a class.
JOIN = r"(?i)((bad|edge)[ _])?boundary$|(?-i:EDGE)$|new segment"
_NAMES_OF_THE_CLASS = (EVENT, "trial_type", "value", "event_type", "label", "condition", "tags")
_SECONDS_OF_A_LONE_EVENT = 1.0


def events_of(onsets: Any, durations: Any, classes: Any) -> pd.DataFrame:
    return pd.DataFrame({"onset": onsets, "duration": durations, EVENT: list(map(str, classes))})


def add_events(table: Table, events: pd.DataFrame, origin: str, bad: str = BAD_IN_A_TABLE) -> None:
    """Bad stretches and joins become the table's breaks. Any other events replace its events."""
    names = events.filter(_NAMES_OF_THE_CLASS).to_numpy().tolist()
    is_join, is_bad = (
        np.array([any(re.match(pattern, str(name)) for name in row) for row in names], bool)
        for pattern in (JOIN, bad)
    )
    is_break, onsets = is_join | is_bad, events.onset.to_numpy()
    ends = onsets + np.where(is_join, 0, events.duration)  # EEGLAB's joins give what was cut out.
    table.breaks += zip(onsets[is_break], ends[is_break], strict=True)
    if not is_break.all():
        table.events = events[~is_break].dropna(axis=1, how="all")
        table.events.attrs["origin"] = origin


def read_bids_table(path: Path, key: str) -> pd.DataFrame:
    """One of BIDS's small tables as text, with its names in lower case. It must have `key`."""
    with path.open("rb") as file:
        if sum(bool(line.strip(b"\0 \r\n")) for line in file.read(10_000).splitlines()) == 1:
            return pd.DataFrame(columns=[key])  # Names and no rows.
    frame = read_table(path, as_text=True).rename(columns=lambda n: folded(n).replace(" ", "_"))
    if key not in frame:
        raise InputError(f"{path} has no column {key!r}. BIDS asks for one.")
    return frame.mask(frame.isin(["n/a", "N/A"])).dropna(how="all")


def add_bids_events(table: Table, path: Path) -> None:
    rows = read_bids_table(path, "onset").drop(columns="sample", errors="ignore")
    rows = rows.reindex(columns=list(dict.fromkeys(["onset", "duration", *rows])))
    for name in ("onset", "duration"):
        cells = rows[name].astype(object).replace(",", ".", regex=True)
        rows[name] = as_numbers(pd.Series(typed(cells, ".")))
        for row in rows.index[cells.notna() & ~np.isfinite(rows[name])][:1]:
            raise InputError(
                f"{path}, row {row}: the {name} is {cells[row]!r}. Give seconds, or n/a."
            )
    # BIDS allows an event whose time is unknown.
    add_events(table, rows.dropna(subset="onset").fillna({"duration": 0}), "the _events.tsv file")


def class_column(table: Table) -> str | None:
    """The column of the events that says what each one is. None if they are all alike."""
    assert table.events is not None
    described = table.events.iloc[:, 2:]
    if list(described) == [EVENT]:
        return EVENT
    counts = described.nunique()
    varied = [name for name in described if 1 < counts[name] < len(described)]
    words = [name for name in described if typed(described[name], ".").dtype == "category"]
    named = [name for name in _NAMES_OF_THE_CLASS if name in described]
    column = next(iter(named or (words if len(words) == 1 else [])), None)
    if described.columns.empty:
        return None
    if column is None or (counts[column] == 1 and varied) or counts[column] == len(described) > 12:
        raise InputError(
            f"{table.source}: {table.events.attrs['origin']} does not show which column holds "
            f"the class. Name it in label_columns. Choose from: {listed(list(described))}."
        )
    return column


def paint(
    table: Table, name: str, values: Any, seconds: np.ndarray, span: tuple[float, float] | None
) -> Any:
    """Each row's label, from the events' `values`. `seconds` is the middle of each row."""
    assert table.events is not None
    events, origin, end = table.events, table.events.attrs["origin"], seconds[-1]
    onsets, durations = events.onset.to_numpy(float), events.duration.to_numpy(float)
    if outside := np.count_nonzero((onsets + durations < 0) | (onsets > end)):
        message = (
            f"{table.source}: {outside:,} of the {len(events):,} events in {origin} lie outside "
            f"its {end:.0f} s. Check that they belong to it, and that they are in seconds."
        )
        if 2 * outside > len(events):
            raise InputError(message)
        table.warnings.append(message)
    if table.trial_length:  # The reader of epochs has applied the span.
        starts, stops, rule = onsets, onsets + durations, "each for its epoch or for event_span"
    else:  # Some formats give a marker one sample.
        lasts = durations > 1.5 / (table.rate or 1)
        starts, stops, rule = _stretches(onsets, durations * lasts, span)
        if span is not None or not lasts.any():  # A stated duration may run across a join.
            joins = np.sort([-np.inf, *(at for at, end in table.breaks if at == end), np.inf])
            following = np.digitize(seconds.searchsorted(onsets), seconds.searchsorted(joins[:-1]))
            starts, stops = np.clip([starts, stops], joins[following - 1], joins[following])
    starts, stops = seconds.searchsorted(starts), seconds.searchsorted(stops)
    classes, distinct = pd.factorize(values)
    owners, overlaps = np.full(len(seconds), -1, np.int32), 0
    order = np.lexsort((-stops, starts))  # Painted in this order, an inner event shows.
    for event in order[classes[order] >= 0]:
        rows = owners[starts[event] : stops[event]]
        overlaps += (classes[rows[rows >= 0]] != classes[event]).any()
        rows[:] = event
    table.trials = owners if table.trials is None else table.trials
    if overlaps:
        table.warnings.append(
            f"{table.source}: {overlaps:,} event(s) overlap one of another class, and the later "
            "one labels those rows. Shorten event_span, or remove the events that are no class."
        )
    table.notes.append(f"{name}: from {origin}, {rule}")
    return pd.api.extensions.take(distinct, np.append(classes, -1)[owners], allow_fill=True)


def _stretches(
    onsets: np.ndarray, durations: np.ndarray, span: tuple[float, float] | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """When each event's label starts and stops, and that rule in words."""
    if span is not None:
        return onsets + span[0], onsets + span[1], f"{span[0]:g} to {span[1]:g} s after each onset"
    if durations.any():
        others = "" if durations.all() else "; those without one label nothing (see event_span)"
        return onsets, onsets + durations, f"each for its duration{others}"
    distinct = np.unique(onsets)
    usual = np.median(np.diff(distinct)) if len(distinct) > 1 else _SECONDS_OF_A_LONE_EVENT
    following = np.append(distinct, np.inf)[distinct.searchsorted(onsets, side="right")]
    rule = "each until the next, and for at most their median gap (event_span changes that)"
    return onsets, np.minimum(following, onsets + usual), rule
