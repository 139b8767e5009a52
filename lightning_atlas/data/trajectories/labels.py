"""Turning what was noted at each frame into a table of labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.names import is_key
from lightning_atlas.data.recordings.formats.cells import typed, with_enum_names
from lightning_atlas.data.recordings.formats.clocks import (
    FEWEST_ROWS,
    is_clock_array,
    is_sure_clock,
)
from lightning_atlas.errors import InputError, did_you_mean

Notes = Mapping[str, Any]
"""For each name, such as "reward" or "info/speed", a value for every frame of an episode."""
Episodes = Sequence[tuple[str, int, Notes]]
"""Each one's name, length and notes."""

_SPELLINGS = {"states": "state", "actions": "action", "rewards": "reward", "infos": "info"}


def flattened(nested: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings and tuples, under names such as "info/speed"."""
    if isinstance(nested, Mapping | tuple):
        for key, value in enumerate(nested) if isinstance(nested, tuple) else nested.items():
            yield from flattened(value, f"{name}/{key}" if name else usual_name(str(key)))
    elif nested is not None:
        yield name, nested


def usual_name(name: str) -> str:
    first, slash, rest = name.partition("/")
    return _SPELLINGS.get(first, first) + slash + rest


def within(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


def find_label(wish: str, names: Sequence[str]) -> list[str]:
    for group in (usual_name(wish), *(f"{part}/{wish}" for part in ("table", "info", "state"))):
        if found := [name for name in names if within(name, group)]:
            return found
    hint = did_you_mean(wish, names) if names else "They have none, so leave labels out."
    raise InputError(f"The episodes have no label {wish!r}. {hint}")


def identifies_frames(name: str, notes: Notes) -> bool:
    """Whether a table's column holds each frame's time, number or file name, and so no label."""
    column = pd.Series(typed(np.ravel(notes.get(name, ()) if within(name, "table") else ())))
    if len(column) < FEWEST_ROWS:
        return False
    counts = column.dtype.kind in "iu" and (np.diff(column) == 1).all()
    names_files = column.is_unique and re.search(r"\.[A-Za-z]\w+$", str(column[0]))
    return bool(is_clock_array(name) or is_sure_clock(name, column) or counts or names_files)


def constants(notes: Notes) -> dict[str, str]:
    """What has one value throughout an episode, such as its subject, for `group_by`."""
    found = {}
    for name, values in notes.items():
        if is_key(name.rpartition("/")[2]):  # It may be noted only once, or as [steps, 1].
            values = pd.Series(np.ravel(np.asarray(values, object))).dropna().tolist()
        first = values[0] if len(values) else None
        if np.isscalar(first) and all(np.isscalar(v) and v == first for v in values):
            text = first.decode(errors="replace") if isinstance(first, bytes) else str(first)
            found[name.rpartition("/")[2]] = text
    return found


def label_table(episodes: Episodes, chosen: Sequence[str]) -> pd.DataFrame:
    """A column for each value of the chosen notes, without "state/" and the like if it can be."""
    columns: dict[str, pd.Series] = {}
    for source in dict.fromkeys(chosen):
        table = _table(source, episodes)
        for number, column in table.items():
            whole = source if table.shape[1] == 1 else f"{source}_{number}"
            name = re.sub(r"\W+", "_", re.sub("^(state|info|table)/", "", whole))
            while name in columns:
                name, whole = re.sub(r"\W+", "_", whole), f"{whole}_"
            columns[name] = column
    return pd.DataFrame(columns, range(sum(length for _, length, _ in episodes)))


def _table(source: str, episodes: Episodes) -> pd.DataFrame:
    """A row for each frame that has a value."""
    parts, places, start = [], [], 0
    for episode, length, notes in episodes:
        values = with_enum_names(notes.get(source, ()))
        # No action follows an episode's last observation.
        may_be_short = within(source, "action") or within(source, "reward")
        if source in notes and len(values) not in (length, length - may_be_short):
            raise InputError(
                f"{source} has {len(values):,} values in {episode}, which has {length:,} frames. "
                "Give one for each frame, or choose other labels."
            )
        rows = np.arange(len(values))
        if not isinstance(values, np.ndarray) or values.dtype == object:
            rows = np.flatnonzero([pd.isna(value) is not True for value in values])
            values = [values[row] for row in rows]
        if len(rows):
            parts.append(values)
            places.append(start + rows)
        start += length
    if not parts:
        return pd.DataFrame({0: []})
    try:
        known = np.concatenate([np.reshape(part, (len(part), -1)) for part in parts])
        if known.dtype.kind in "SU":  # Joining has spelled out any numbers and gaps among it.
            cells = np.concatenate([np.asarray(part, object).ravel() for part in parts])
            known = np.asarray(typed(cells), object).reshape(known.shape)
        else:
            known = np.where(np.isinf(known := known.astype(float)), np.nan, known)
    except (TypeError, ValueError):
        raise InputError(
            f"The label {source} must be text, or numbers of one shape, at every frame. "
            "Mend it, or choose other labels."
        ) from None
    return pd.DataFrame(known, np.concatenate(places))
