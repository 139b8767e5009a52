"""Several recordings with the same channels, laid end to end."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.columns import assign_roles, time_jump
from lightning_atlas.data.recordings.labels import looks_like_classes
from lightning_atlas.data.recordings.scaling import Scaling, centre_and_scale
from lightning_atlas.data.recordings.splits import recording_rows
from lightning_atlas.data.recordings.table import Table, folded
from lightning_atlas.errors import InputError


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
        self.rows = recording_rows([len(table) for table in self.tables])
        if trained is not None:
            for table in self.tables:
                _require_trained_columns(table, trained, features)
            features = trained.features
        self._roles = [assign_roles(table, labels, time, features) for table in self.tables]
        self.roles = self._roles[0]
        for table, roles in zip(self.tables, self._roles, strict=True):
            ours, theirs = set(map(folded, self.roles.features)), set(map(folded, roles.features))
            if ours != theirs:
                odd = [
                    c for c in self.roles.features + roles.features if folded(c) in ours ^ theirs
                ]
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
        return Scaling(self.roles.features, centres, scales, _num_unnamed(self.tables[0]))

    def scaled(self, scaling: Scaling, clip: float) -> np.ndarray:
        """`[rows, channels]` in float32. The centre comes off in float64, so no digits are lost."""
        signal = np.empty((self.rows[-1].stop, len(scaling.features)), dtype=np.float32)
        for index, name in enumerate(scaling.features):
            values = (self._channel(name) - scaling.centres[index]) / scaling.scales[index]
            signal[:, index] = values.clip(-clip, clip)
        return signal

    def locate(self, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Each row's recording, and its index there."""
        firsts = np.array([rows.start for rows in self.rows])
        recordings = np.searchsorted(firsts, rows, side="right") - 1
        return [self.names[index] for index in recordings], rows - firsts[recordings]

    def time_jumps(self) -> Iterator[str]:
        for table, roles in zip(self.tables, self._roles, strict=True):
            yield from filter(None, (time_jump(table, name) for name in roles.time))

    def possible_labels(self) -> list[str]:
        """Features that hold a few whole numbers, where most others don't."""
        features = self.roles.features
        few = [name for name in features if looks_like_classes(self.tables[0].numbers(name))]
        return few if 2 * len(few) <= len(features) else []

    def _channel(self, name: str) -> np.ndarray:
        return np.concatenate([t.numbers(t.require(name, "a feature")) for t in self.tables])


def listed(names: Sequence[Any], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more


def _num_unnamed(table: Table) -> int:
    return sum(re.fullmatch(r"column_\d+", name) is not None for name in table.columns)


def _require_trained_columns(table: Table, trained: Scaling, asked: Sequence[str] | None) -> None:
    found = [table.find(name) for name in trained.features]
    if missing := [n for n, column in zip(trained.features, found, strict=True) if column is None]:
        raise InputError(
            f"{table.source} lacks {listed(missing)}, which the checkpoint was trained on. "
            f"Its columns are {listed(list(table.columns))}. Rename them, or use another recording."
        )
    by_position = any(re.fullmatch(r"column_\d+", name) for name in trained.features)
    if by_position and _num_unnamed(table) != trained.num_unnamed_columns:
        raise InputError(
            f"{table.source} has {_num_unnamed(table)} unnamed columns, and the training data had "
            f"{trained.num_unnamed_columns}. Give the same columns in the same order."
        )
    if asked and set(assign_roles(table, (), None, asked).features) != set(found):
        raise InputError(
            f"feature_columns differs from the checkpoint's: {listed(trained.features)}. "
            "Leave it out, or train again."
        )
