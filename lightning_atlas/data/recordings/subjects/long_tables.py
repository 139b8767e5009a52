"""Cutting a table with a subject, trial or episode column into its recordings."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lightning_atlas.data.recordings.table import Table, folded

_NUMBER = r"( ?(id|no|nr|num|number|index|idx|name))?"
SUBJECT_WORDS = "subject|subj|sub|participant|patient|animal"
SUBJECT_COLUMN = re.compile(rf"({SUBJECT_WORDS}){_NUMBER}")
_LASTING_COLUMN = re.compile(rf"({SUBJECT_WORDS}|session|recording){_NUMBER}")
_BRIEF_COLUMN = re.compile(rf"(trial|epoch|episode){_NUMBER}")
_SHORTEST_RUN = 4


class Part(NamedTuple):
    suffix: str
    """What follows the file's name in the recording's."""
    values: dict[str, str]
    """By column that cuts. An empty cell is ""."""
    rows: slice | np.ndarray


def lasts_a_session(column: str) -> bool:
    return _LASTING_COLUMN.fullmatch(folded(column)) is not None


def usual_columns(tables: Collection[Table]) -> list[str]:
    """The columns whose names and values say that they tell recordings apart."""
    names = dict.fromkeys(name for table in tables for name in table.columns)
    return [
        name
        for name in names
        if (lasts_a_session(name) or _BRIEF_COLUMN.fullmatch(folded(name)))
        and all(_holds_names(table, name) for table in tables if name in table.columns)
    ]


def _holds_names(table: Table, name: str) -> bool:
    """False for a channel, for events, and for a count of the rows."""
    if table.kinds.get(name) == "feature" or name in table.sparse_labels:
        return False
    column = table.columns[name]
    if column.dtype.kind in "mM" or (column.dtype.kind == "f" and (column % 1 > 0).any()):
        return False
    return 2 * len(_numbered(table, name)[1]) <= len(table)


def cut(table: Table, columns: Iterable[str]) -> list[Part]:
    """A part for each unbroken run of rows with the same values, in the order of their first rows.

    Where the values alternate from row to row, as in a table that is sorted by time, all rows with
    the same values are one part.
    """
    numbered = {name: _numbered(table, name) for name in columns}
    if not numbered:
        return [Part("", {}, slice(None))]
    codes = np.stack([codes for codes, _ in numbered.values()], axis=1)
    edges = np.flatnonzero(np.r_[True, np.diff(codes, axis=0).any(axis=1), True])
    firsts, lengths = edges[:-1], np.diff(edges)
    selections: Sequence[slice | np.ndarray] = list(map(slice, firsts.tolist(), edges[1:].tolist()))
    if np.median(lengths) < _SHORTEST_RUN:
        owners = np.unique(codes[firsts], axis=0, return_inverse=True)[1].ravel()
        for (
            own,
            texts,
        ) in numbered.values():  # Nothing says that runs without a value belong together.
            is_blank = (np.array(texts) == "")[own[firsts]]
            owners[is_blank] = len(owners) + np.flatnonzero(is_blank)
        owners = owners.repeat(lengths)
        order = owners.argsort(kind="stable")
        joined = sorted(np.split(order, np.flatnonzero(np.diff(owners[order])) + 1), key=np.min)
        selections, firsts = joined, np.array([rows[0] for rows in joined])

    parts, repeats = [], Counter[str]()
    for first, rows in zip(firsts, selections, strict=True):
        values = {name: texts[own[first]] for name, (own, texts) in numbered.items()}
        suffix = "#" + ",".join(f"{name}={value}" for name, value in values.items())
        repeats[suffix] += 1
        suffix += f" ({repeats[suffix]})" * (repeats[suffix] > 1)
        parts.append(Part(suffix if len(selections) > 1 else "", values, rows))
    return parts


def _numbered(table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the column's distinct values, and those as text."""
    column = table.columns[name]
    if name in table.sparse_labels:
        return column + 1, ["", *table.classes[name]]
    if column.dtype == object:
        column = np.array([_text(cell) for cell in column])
    distinct, codes = np.unique(column, return_inverse=True)
    return codes, [_text(cell) for cell in distinct.tolist()]


def _text(cell: object) -> str:
    if isinstance(cell, float):
        return "" if cell != cell else f"{cell:.17g}" if cell.is_integer() else str(cell)
    return str(cell)
