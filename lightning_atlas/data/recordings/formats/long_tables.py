"""Cutting a table with a subject, trial or episode column into its recordings."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.names import folded
from lightning_atlas.data.recordings.formats.cells import as_numbers, as_text
from lightning_atlas.data.recordings.formats.table import Table

_NUMBER = r"( ?(id|no|nr|num|number|index|idx|name))?"
SUBJECT_WORDS = "subject|subj|sub|participant|patient|animal"
SUBJECT_COLUMN = re.compile(rf"({SUBJECT_WORDS}){_NUMBER}")
_LASTING_COLUMN = re.compile(rf"({SUBJECT_WORDS}|session|recording){_NUMBER}")
_USUAL_COLUMN = re.compile(rf"{_LASTING_COLUMN.pattern}|(trial|epoch|episode){_NUMBER}")
_SHORTEST_RUN = 4


def usual_columns(table: Table) -> list[str]:
    """The columns whose names and values say that they tell recordings apart."""
    return [
        name
        for position, name in enumerate(table.frame.columns)
        if _USUAL_COLUMN.fullmatch(folded(name))
        and (column := table.frame.iloc[:, position]).dtype.kind not in "mM"
        and not (as_numbers(column) % 1 > 0).any()
        and 2 * column.nunique() <= len(column)
    ]


class Cut(NamedTuple):
    rows: np.ndarray
    """The table's rows, with each recording's together."""
    recording: np.ndarray
    """The recording of each of those rows."""
    recordings: pd.DataFrame
    """The `name` and `session` of each recording."""
    owners: pd.DataFrame
    """Each recording's values in the columns that cut, as text."""


def cut(table: Table, columns: list[str], name: str) -> Cut:
    """A recording is a trial, or a run of rows with the same values in `columns`.

    Where those alternate from row to row, as in a table that is sorted by time, they are gathered.
    """
    rows, keys = np.arange(len(table.frame), dtype=np.int32), table.take(columns)
    is_first = np.zeros(len(rows), bool)
    is_first[:: table.trial_length or len(rows)] = True
    if columns:
        owner = keys.groupby(columns, sort=False, dropna=False, observed=True).ngroup().to_numpy()
        runs = np.diff(np.flatnonzero(np.diff(owner, prepend=-1, append=-1)))
        if (
            np.median(runs) < _SHORTEST_RUN
            and not table.trial_length
            and keys.notna().all(axis=None)
        ):
            rows = owner.argsort(kind="stable")
        is_first |= np.diff(owner[rows], prepend=-1) != 0
    firsts = rows[is_first]
    texts = {column: as_text(keys[column].iloc[firsts]) for column in columns}
    owners = pd.DataFrame(texts, range(len(firsts)), dtype=object).fillna("")
    values, names, repeats = owners.to_numpy(), [], Counter[str]()
    for first, own in zip(firsts, values, strict=True):
        suffix = ",".join(f"{column}={value}" for column, value in zip(columns, own, strict=True))
        repeats[suffix] += 1
        suffix += f" ({repeats[suffix]})" * (repeats[suffix] > 1)
        if table.trial_length:
            names.append(f"{name}#{first // table.trial_length}")
        else:
            names.append(f"{name}#{suffix}" if len(firsts) > 1 else name)
    lasting = values[:, [bool(_LASTING_COLUMN.fullmatch(folded(column))) for column in columns]]
    sessions = [
        "/".join([name if table.trial_length else own, *whose])
        for own, whose in zip(names, lasting, strict=True)
    ]
    recordings = pd.DataFrame({"name": names, "session": sessions})
    return Cut(rows, is_first.cumsum(dtype=np.int32) - 1, recordings, owners)
