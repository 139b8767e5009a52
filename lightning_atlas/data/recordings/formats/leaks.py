"""Keeping labels and ids out of the features, where nobody has said which columns those are.

A label hardly changes within a pair, so it would pass for a learned slow feature.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np
import pandas as pd

from lightning_atlas.data.labels import MOST_NUMBERED_CLASSES
from lightning_atlas.data.names import folded, is_key, listed
from lightning_atlas.data.recordings.formats.columns import Columns
from lightning_atlas.data.recordings.formats.content import FileContent
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Role, Table
from lightning_atlas.data.recordings.values import Piece, Values, channel_of
from lightning_atlas.data.source import at_most
from lightning_atlas.errors import InputError

_ROWS_TO_COMPARE = 2000
_FEWEST_ROWS_OF_A_FILE = 20
_FEWEST_ROWS_OF_AN_ID = 4
_Test = Callable[[np.ndarray], bool]


class Suspects:
    """The features of one file that the user did not name, and that the file does not vouch for."""

    def __init__(
        self, content: FileContent, table: Table, columns: Columns, options: ReadOptions
    ) -> None:
        self.content, self.source, self._names = content, table.source, content.channels.names
        named = set(map(folded, as_list(options.feature_columns)))
        roles = dict(zip(self._names, map(table.roles.get, columns.features), strict=True))
        self.untyped = {
            n for n, role in roles.items() if role != "typed" and folded(n) not in named
        }
        self._guessed = roles if columns.are_guessed else {}

    @cached_property
    def codes(self) -> list[str]:
        return self.codes_in(self.content.pieces)

    def codes_in(self, pieces: list[Piece]) -> list[str]:
        """Those that look like classes or ids in these rows."""
        # MNE gives every channel in volts, so a marker's codes are no longer whole.
        tests: dict[Role | None, _Test] = {None: _is_whole, "assumed": _rarely_changes}
        found = {n: _lasts(own) for n, own in self._passing(pieces, tests) if _are_codes(n, own)}
        lasting = [name for name in found if found[name] and len(found) < len(self._names)]
        return _if_odd(list(found), self._names) or lasting

    def constants(self) -> dict[str, float]:
        flat = self._passing(self.content.pieces, {None: lambda own: (own == own[0]).all()})
        return {name: own[0] for name, own in flat}

    def _passing(
        self, pieces: list[Piece], tests: Mapping[Role | None, _Test]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each that passes its role's test, with its values. The first rows rule most out."""
        head = pieces[0]()[:, :_ROWS_TO_COMPARE]
        for index, (name, role) in enumerate(self._guessed.items()):
            test = tests.get(role)
            if test and test(head[index]) and test(own := channel_of(pieces, index)):
                yield name, own


def require_innocent(files: list[Suspects], values: Values, labels: pd.DataFrame) -> None:
    """`values` and `labels` are the rows of all `files`."""
    names = files[0].content.channels.names
    if (untyped := set().union(*(file.untyped for file in files))) and not labels.empty:
        rows = _some_rows(labels, [len(file.content.positions) for file in files])
        features = pd.DataFrame(values.rows(rows), rows, names)
        suspected = features.loc[:, features.columns.isin(untyped)]
        _require_no_twin(labels.iloc[rows], suspected, files[0].source)
    by_file = pd.DataFrame([file.constants() for file in files]).dropna(axis=1).nunique()
    codes = files[0].codes or (files[0].codes_in(values.pieces) if files[1:] else [])
    if found := codes or _if_odd(list(by_file.index[by_file > 1]), names):
        raise InputError(
            f"These columns of {files[0].source} hold a few codes, or one value in each file or "
            f"stretch, as a label does: {listed(found)}. Name labels in label_columns, a subject's "
            "id in group_by, or the signals in feature_columns ('*' if all of these are signals)."
        )


def _if_odd(found: list[str], features: list[str]) -> list[str]:
    """Most features cannot be labels. Spike counts, for one, are all few whole numbers."""
    return found if 2 * len(found) <= len(features) else []


def _is_whole(values: np.ndarray) -> bool:
    return bool((values == values.round()).all())


def _rarely_changes(values: np.ndarray) -> bool:
    return bool(_FEWEST_ROWS_OF_AN_ID * np.count_nonzero(np.diff(values)) < len(values))


def _lasts(values: np.ndarray) -> bool:
    """Whether it stays away from 0 for many rows at a time, as a spike count does not."""
    return bool(
        _FEWEST_ROWS_OF_AN_ID * np.count_nonzero(np.diff(values)) < np.count_nonzero(values)
    )


def _are_codes(name: str, values: np.ndarray) -> bool:
    """Values that are few, as classes are, or that each fill one stretch, as most ids do."""
    count = len(pd.unique(values))
    are_ids = is_key(name) or np.count_nonzero(np.diff(values)) < count
    return count > 1 and bool(
        count <= MOST_NUMBERED_CLASSES or (are_ids and _rarely_changes(values))
    )


def _some_rows(labels: pd.DataFrame, lengths: list[int]) -> np.ndarray:
    """Labelled rows from every file, and the first of each class."""
    labelled = np.flatnonzero(labels.notna().to_numpy().any(axis=1))
    by_file = np.split(labelled, labelled.searchsorted(np.cumsum(lengths)))
    share = max(_ROWS_TO_COMPARE // len(lengths), _FEWEST_ROWS_OF_A_FILE)
    firsts = [own.drop_duplicates().index[:_ROWS_TO_COMPARE] for _, own in labels.items()]
    return np.unique(np.concatenate([*(at_most(own, share) for own in by_file), *firsts]))


def _require_no_twin(labels: pd.DataFrame, features: pd.DataFrame, source: str) -> None:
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
                    f"In {source}, the column {name!r} gives away the label {label!r}, as one "
                    "follows from the other. Name the columns to learn from in feature_columns."
                )
