"""Keeping labels and ids out of the features, where nobody has said which columns those are.

A label hardly changes within a pair, so it would pass for a learned slow feature.
"""

import numpy as np
import pandas as pd

from lightning_atlas.data.labels import MOST_NUMBERED_CLASSES
from lightning_atlas.data.names import folded, listed
from lightning_atlas.data.recordings.formats.columns import Columns
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.data.recordings.values import Values
from lightning_atlas.errors import InputError

_ROWS_TO_COMPARE = 2000
_FEWEST_ROWS_OF_AN_ID = 4


class Suspects:
    """What the files show about the features that the user did not name.

    Args:
        names: The features, in the order of `values`.
        values: The rows of all files, which grow as those are read.
    """

    def __init__(self, names: list[str], values: Values, options: ReadOptions) -> None:
        self.names, self.values = names, values
        self.codes: list[str] = []
        """Those that look like classes or ids in the first file."""
        self._named = set(map(folded, as_list(options.feature_columns)))
        self._untyped: set[str] = set()
        self._constants: list[dict[str, float]] = []
        self._pieces_seen = 0

    def examine(self, table: Table, columns: Columns) -> None:
        """Look at the file whose rows were just added."""
        constants, codes, head = {}, [], self.values.pieces[self._pieces_seen]()
        for index, (name, own_name) in enumerate(zip(self.names, columns.features, strict=True)):
            role = table.roles.get(own_name)
            if role != "typed" and folded(name) not in self._named:
                self._untyped.add(name)
            if not columns.are_guessed or role not in (None, "assumed"):
                continue
            first = head[index, :_ROWS_TO_COMPARE]
            if role is None and not np.ptp(first):
                own = self.values.channel(index, self._pieces_seen)
                constants[name] = np.nan if np.ptp(own) else own[0]
            # MNE gives every channel in volts, so a marker's codes are no longer whole.
            is_stepped = _is_whole if role is None else _rarely_changes
            if not self._pieces_seen and is_stepped(first):
                own = self.values.channel(index)
                codes += [name] if is_stepped(own) and _are_codes(own) else []
        self.codes += self._if_odd(codes)
        self._constants.append(constants)
        self._pieces_seen = len(self.values.pieces)

    def require_innocent(self, labels: pd.DataFrame) -> None:
        if self._untyped and not labels.empty:
            rows = _some_rows(labels)
            features = pd.DataFrame(self.values.rows(rows), rows, self.names)
            _require_no_twin(
                labels.iloc[rows], features.loc[:, features.columns.isin(self._untyped)]
            )
        by_file = pd.DataFrame(self._constants).dropna(axis=1).nunique()
        if names := self.codes or self._if_odd(list(by_file.index[by_file > 1])):
            raise InputError(
                "These columns hold a few codes, or one value in each file or stretch, as a "
                f"label does: {listed(names)}. Name labels in label_columns, a subject's id in "
                "group_by, or the signals in feature_columns ('*' takes all)."
            )

    def _if_odd(self, names: list[str]) -> list[str]:
        """Most features cannot be labels. Spike counts, for one, are all few whole numbers."""
        return names if 2 * len(names) <= len(self.names) else []


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _rarely_changes(values: np.ndarray) -> bool:
    return bool(_FEWEST_ROWS_OF_AN_ID * np.count_nonzero(np.diff(values)) < len(values))


def _are_codes(values: np.ndarray) -> bool:
    """Values that are few, as classes are, or that each fill one stretch, as ids do."""
    count = len(pd.unique(values))
    are_ids = int(np.count_nonzero(np.diff(values))) < count <= len(values) / _FEWEST_ROWS_OF_AN_ID
    return count > 1 and (count <= MOST_NUMBERED_CLASSES or are_ids)


def _some_rows(labels: pd.DataFrame) -> np.ndarray:
    """Labelled rows from all over the recordings, and the first of each class."""
    labelled = np.flatnonzero(labels.notna().to_numpy().any(axis=1))
    count = min(_ROWS_TO_COMPARE, len(labelled))
    firsts = [own.drop_duplicates().index[:count] for _, own in labels.items()]
    return np.unique(
        np.concatenate([np.random.default_rng(0).choice(labelled, count, False), *firsts])
    )


def _require_no_twin(labels: pd.DataFrame, features: pd.DataFrame) -> None:
    """Refuse a feature that is a label in other terms, going by the same sample of rows of both."""
    for label, target in labels.items():
        target = target.dropna()
        classes = target.nunique()
        for name, column in features.loc[target.index].items():
            values, is_twin = column.nunique(), False
            if classes > MOST_NUMBERED_CLASSES and target.dtype.kind == "f" and values > 1:
                is_twin = abs(target.rank().corr(column.rank())) > 0.9999  # In another unit.
            if classes > 1 and 1 < values <= max(classes, MOST_NUMBERED_CLASSES):
                pairs = len(set(zip(target, column, strict=True)))
                is_twin |= pairs in (classes, values) and 4 * pairs <= len(target)
            if is_twin:
                raise InputError(
                    f"The column {name!r} gives away the label {label!r}, as one follows from the "
                    "other. Name the columns to learn from in feature_columns."
                )
