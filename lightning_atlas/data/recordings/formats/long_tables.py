"""Cutting a table with a subject, trial or episode column into its recordings."""

import re

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats.cells import as_numbers, as_text
from lightning_atlas.data.recordings.formats.names import folded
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
        for name, column in table.frame.items()
        if _USUAL_COLUMN.fullmatch(folded(name))
        and column.dtype.kind not in "mM"
        and not (as_numbers(column) % 1 > 0).any()
        and 2 * column.nunique() <= len(column)
    ]


def cut(table: Table, columns: list[str], name: str) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """The rows with each recording's together, each one's recording, and who the recordings are.

    A recording is a trial, or a run of rows with the same values in `columns`. Where those
    alternate from row to row, as in a table that is sorted by time, all such rows are gathered.
    The last result has the columns' values, and each recording's name and session as its index.
    """
    rows, keys = np.arange(len(table.frame)), table.take(columns)
    is_first = rows % (table.trial_length or len(rows)) == 0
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
    names = sessions = pd.Series(name, owners.index)
    if table.trial_length:
        names = names + [f"#{trial}" for trial in firsts // table.trial_length]
    elif len(firsts) > 1:
        parts = [f"{column}=" + owners[column] for column in columns]
        names = sessions = names + ["#" + ",".join(own) for own in zip(*parts, strict=True)]
    repeats = names.groupby(names).cumcount()
    names = names + [f" ({count + 1})" * bool(count) for count in repeats]
    sessions = sessions if table.trial_length else names
    for column in (column for column in columns if _LASTING_COLUMN.fullmatch(folded(column))):
        sessions = sessions + "/" + owners[column]
    owners.index = pd.MultiIndex.from_arrays([names, sessions], names=["name", "session"])
    return rows, is_first.cumsum(dtype=np.int32) - 1, owners
