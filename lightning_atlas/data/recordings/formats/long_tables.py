"""Cutting a table with a subject, trial or episode column into its recordings."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.names import ALSO_SIGNALS, SUBJECTS, folded, is_key
from lightning_atlas.data.recordings.formats.cells import as_numbers, as_text, has_text
from lightning_atlas.data.recordings.formats.table import Table

_LASTING = f"{SUBJECTS}|user|session|recording"
_IDS = "id|file|record|run|(series|sequence)(?= ?id)"
_SHORTEST_RUN = 4


def usual_columns(table: Table) -> list[str]:
    """The columns whose names and values say that they tell recordings apart."""
    return [
        name
        for position, name in enumerate(table.frame.columns)
        if is_key(name, f"{_LASTING}|trial|epoch|episode|{_IDS}")
        and (column := table.frame.iloc[:, position]).dtype.kind not in "mM"
        and not (as_numbers(column) % 1 > 0).any()
        and 2 * column.nunique() <= len(column)
        and (folded(name) not in ALSO_SIGNALS or has_text(column) or _rarely_returns(column))
        and (not is_key(name, _IDS) or _rarely_returns(column))
    ]


def _rarely_returns(column: pd.Series) -> bool:
    """A signal keeps coming back to its values, and a subject's rows lie together."""
    return np.count_nonzero(np.diff(pd.factorize(column)[0])) < 2 * column.nunique()


class Recording(NamedTuple):
    name: str
    session: str
    owners: dict[str, str]
    """Its values in the columns that cut the table, such as the subject."""


class Cut(NamedTuple):
    rows: np.ndarray
    """The table's rows, with each recording's together."""
    numbers: np.ndarray
    """The recording of each of those rows."""
    recordings: list[Recording]


def cut_table(table: Table, columns: list[str], name: str) -> Cut:
    """A recording is a trial, or a run of rows with the same values in `columns`.

    Where those alternate from row to row, as in a table that is sorted by time, they are gathered.
    """
    rows, texts = np.arange(len(table.frame), dtype=np.int32), {}
    is_first = np.zeros(len(rows), bool)
    is_first[:: table.trial_length or len(rows)] = True
    if columns:
        keys = table.take(columns)
        owner = keys.groupby(columns, sort=False, dropna=False, observed=True).ngroup().to_numpy()
        runs = np.diff(np.flatnonzero(np.diff(owner, prepend=-1, append=-1)))
        alternates = np.median(runs) < _SHORTEST_RUN and not table.trial_length
        if alternates and keys.notna().all(axis=None):
            rows = owner.argsort(kind="stable")
        is_first |= np.diff(owner[rows], prepend=-1) != 0
        texts = {column: as_text(keys[column].iloc[rows[is_first]]).tolist() for column in columns}
    firsts, recordings, repeats = rows[is_first], [], Counter[str]()
    lasting = [column for column in columns if is_key(column, _LASTING)]
    for number, first in enumerate(firsts):
        owners = {c: "" if pd.isna(own[number]) else own[number] for c, own in texts.items()}
        suffix = ",".join(f"{column}={value}" for column, value in owners.items())
        repeats[suffix] += 1
        suffix += f" ({repeats[suffix]})" * (repeats[suffix] > 1)
        if table.trial_length:
            own, session = f"{name}#{first // table.trial_length}", name
        else:
            own = session = f"{name}#{suffix}" if len(firsts) > 1 else name
        recordings.append(
            Recording(own, "/".join([session, *map(owners.__getitem__, lasting)]), owners)
        )
    return Cut(rows, is_first.cumsum(dtype=np.int32) - 1, recordings)
