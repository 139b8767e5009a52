"""Several recordings with the same channels, laid end to end and scaled."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from lightning_atlas.data.recordings.clocks import may_be_clock, may_be_signal, order_doubts
from lightning_atlas.data.recordings.columns import assign_roles
from lightning_atlas.data.recordings.labels import looks_like_classes
from lightning_atlas.data.recordings.table import Table, folded
from lightning_atlas.errors import InputError

_NORMAL_IQR = 1.349


class Scaling(NamedTuple):
    """What training fixed about the inputs, as plain values that a checkpoint can hold."""

    features: list[str]
    centres: list[float]
    scales: list[float]
    num_unnamed_columns: int
    """Columns without names are matched by position, so there must be equally many."""


class Recordings:
    """Tables by name, with their columns matched by name and given their roles.

    With `trained`, the features are those of training, and every table must have them.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        labels: Sequence[str],
        time: str | None,
        features: Sequence[str] | None,
        trained: Scaling | None = None,
    ) -> None:
        self.names, self.tables = list(tables), list(tables.values())
        ends = accumulate(map(len, self.tables), initial=0)
        self.rows = [range(start, stop) for start, stop in pairwise(ends)]
        if trained is not None:
            for table in self.tables:
                _require_trained_columns(table, trained, features)
            features = trained.features
        self._roles = [assign_roles(table, labels, time, features) for table in self.tables]
        self.roles, self._named_time = self._roles[0], time
        for table, roles in zip(self.tables, self._roles, strict=True):
            differing = set(map(folded, self.roles.features)) ^ set(map(folded, roles.features))
            if odd := [c for c in self.roles.features + roles.features if folded(c) in differing]:
                raise InputError(
                    f"{table.source} and {self.tables[0].source} differ in the feature columns "
                    f"{listed(odd)}. Name the columns that all files share in feature_columns."
                )

    def fit_scaling(self, blocks: Sequence[range]) -> Scaling:
        """Each feature's centre and scale over the rows of `blocks` alone."""
        rows = np.concatenate([np.arange(block.start, block.stop) for block in blocks])
        fitted = [centre_and_scale(self._channel(name)[rows]) for name in self.roles.features]
        if not np.isfinite(fitted).all():
            raise InputError(f"{self.tables[0].source} has values too large to scale. Divide them.")
        centres, scales = map(list, zip(*fitted, strict=True))
        return Scaling(self.roles.features, centres, scales, _num_unnamed(self.tables[0].columns))

    def scaled(self, scaling: Scaling, clip: float) -> np.ndarray:
        """`[rows, channels]` in float32. The centre comes off in float64, so no digits are lost."""
        signal = np.empty((self.rows[-1].stop, len(scaling.features)), dtype=np.float32)
        for index, name in enumerate(scaling.features):
            values = (self._channel(name) - scaling.centres[index]) / scaling.scales[index]
            signal[:, index] = values.clip(-clip, clip)
        return signal

    def locate(self, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Each row's recording, and its index there. Empty rows of a file count too."""
        firsts = np.array([rows.start for rows in self.rows])
        recordings = np.searchsorted(firsts, rows, side="right") - 1
        indices = rows - firsts[recordings]
        for recording in np.unique(recordings):
            within = recordings == recording
            indices[within] = self.tables[recording].positions(indices[within])
        return [self.names[index] for index in recordings], indices

    def time_jumps(self) -> Iterator[str]:
        for table, roles in zip(self.tables, self._roles, strict=True):
            yield from order_doubts(table, roles.time)

    def possible_clocks(self) -> list[str]:
        """Features that look like a clock or a row index in every recording."""
        return [
            name
            for name in self.roles.features
            if all(may_be_clock(name, t.columns[t.require(name, "a feature")]) for t in self.tables)
        ]

    def possible_signals(self) -> list[str]:
        """Columns that were taken for time, though their names don't say so."""
        table = self.tables[0]
        named = self._named_time and table.find(self._named_time)
        return [name for name in self.roles.time if name != named and may_be_signal(table, name)]

    def possible_labels(self) -> list[str]:
        """Features that hold a few whole numbers, where most others don't."""
        features = self.roles.features
        few = [name for name in features if looks_like_classes(self.tables[0].numbers(name))]
        return few if 2 * len(few) <= len(features) else []

    def _channel(self, name: str) -> np.ndarray:
        return np.concatenate([t.numbers(t.require(name, "a feature")) for t in self.tables])


def centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median, and the interquartile range in units of a normal distribution's deviation.

    A few wild values cannot move either.
    A channel that mostly rests at one value, as spike counts do, has no interquartile range.
    Its scale is the median size of its departures from that value. A constant's scale is 1.
    """
    low, centre, high = np.quantile(values, [0.25, 0.5, 0.75])
    if high > low:
        return float(centre), float((high - low) / _NORMAL_IQR)
    departures = np.abs(values[values != centre] - centre)
    return float(centre), float(np.median(departures)) if departures.size else 1.0


def listed(names: Sequence[Any], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def _num_unnamed(names: Iterable[str]) -> int:
    return sum(re.fullmatch(r"column_\d+", name) is not None for name in names)


def _require_trained_columns(table: Table, trained: Scaling, asked: Sequence[str] | None) -> None:
    found = [table.find(name) for name in trained.features]
    if missing := [n for n, column in zip(trained.features, found, strict=True) if column is None]:
        raise InputError(
            f"{table.source} lacks {listed(missing)}, which the checkpoint was trained on. "
            f"Its columns are {listed(list(table.columns))}. Rename them, or use another recording."
        )
    by_position = any(re.fullmatch(r"column_\d+", name) for name in trained.features)
    is_renamed = not table.columns.keys() >= set(trained.features)
    num_unnamed = _num_unnamed((is_renamed and table.former_names) or table.columns)
    if by_position and num_unnamed != trained.num_unnamed_columns:
        raise InputError(
            f"{table.source} has {num_unnamed} unnamed columns, and the training data had "
            f"{trained.num_unnamed_columns}. Give the same columns in the same order."
        )
    if asked and set(assign_roles(table, (), None, asked).features) != set(found):
        raise InputError(
            f"feature_columns differs from the checkpoint's: {listed(trained.features)}. "
            "Leave it out, or train again."
        )
