"""Several recordings with the same channels, laid end to end and scaled."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_atlas.data.recordings.clocks import may_be_clock, may_be_signal, order_doubts
from lightning_atlas.data.recordings.columns import Roles, assign_roles
from lightning_atlas.data.recordings.labels import looks_like_classes
from lightning_atlas.data.recordings.subjects.long_tables import Part, cut, lasts_a_session
from lightning_atlas.data.recordings.table import Table, folded, listed
from lightning_atlas.errors import InputError

_NORMAL_IQR = 1.349

Value = TypeVar("Value")


class Scaling(NamedTuple):
    """What training fixed about the inputs, as plain values that a checkpoint can hold."""

    features: list[str]
    centres: list[float]
    scales: list[float]
    num_unnamed_columns: int
    """Columns without names are matched by position, so there must be equally many."""
    is_by_recording: bool = False
    """Whether each recording gets its own centres and scales. Those above then only show units."""


class Recordings:
    """Tables by name, with their columns matched by name and given their roles.

    Args:
        trained: With it, the features are those of training, and every table must have them.
        files: The file or array of each table that shares it with others, as epochs do.
        cut_by: The columns at whose changes a table that has them is cut into recordings.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        labels: Sequence[str],
        time: str | None,
        features: Sequence[str] | None,
        trained: Scaling | None = None,
        files: Mapping[str, str] | None = None,
        cut_by: Sequence[str] = (),
    ) -> None:
        if trained is not None:
            for table in tables.values():
                _require_trained_columns(table, trained, features)
            features = trained.features
        self.names: list[str] = []
        self.tables: list[Table] = []
        self.wholes: list[str] = []
        """The name of the table that each recording is, or was cut from."""
        self.files: list[str] = []
        self.sessions: list[str] = []
        """What was recorded in one go: the recording itself or, for an epoch, all of its array."""
        self.values: list[dict[str, str]] = []
        """Of the columns that cut."""
        self.clocks: list[list[str]] = []
        self._named_time = time
        # A channel that one file marks bad is a feature of none.
        unusable = {
            c: kind for t in tables.values() for c, kind in t.kinds.items() if kind == "other"
        }
        for name, table in tables.items():
            columns = list(dict.fromkeys(filter(None, map(table.find, cut_by))))
            parts, file = cut(table, columns), (files or {}).get(name, name)
            # Roles come from the whole table: in one short trial, a signal can look like a clock.
            whole = replace(
                _in_order(table, parts),
                kinds=table.kinds | unusable | dict.fromkeys(columns, "other"),
            )
            roles = assign_roles(whole, list(filter(table.find, labels)), time, features)
            if not self.tables:
                self.roles = roles
            self._require_same_features(table, roles)
            for part in parts:
                self.names.append(name + part.suffix)
                self.tables.append(table.rows(part.rows) if len(parts) > 1 else table)
                self.wholes.append(name)
                self.files.append(file)
                self.sessions.append(_session(name, part))
                self.values.append(part.values)
                self.clocks.append(roles.time)
        ends = accumulate(map(len, self.tables), initial=0)
        self.rows = [range(start, stop) for start, stop in pairwise(ends)]
        self._firsts = np.array([rows.start for rows in self.rows])
        self.cut_by = list(dict.fromkeys(name for values in self.values for name in values))

    def _require_same_features(self, table: Table, roles: Roles) -> None:
        if roles.features == self.roles.features:
            return
        differing = set(map(folded, self.roles.features)) ^ set(map(folded, roles.features))
        if odd := [c for c in self.roles.features + roles.features if folded(c) in differing]:
            raise InputError(
                f"{table.source} and {self.tables[0].source} differ in the feature columns "
                f"{listed(odd)}. Name the columns that all files share in feature_columns."
            )

    def fit_scaling(self, blocks: Sequence[range]) -> Scaling:
        """Each feature's centre and scale over the rows of `blocks` alone."""
        fitted = [self._fitted(self.channel(name), blocks) for name in self.roles.features]
        centres, scales = map(list, zip(*fitted, strict=True))
        return Scaling(self.roles.features, centres, scales, num_unnamed(self.tables[0].columns))

    def scaled_channels(self, scaling: Scaling, clip: float) -> Iterator[np.ndarray]:
        """Each feature in float32. The centre comes off in float64, so no digits are lost."""
        sessions = gather(self.rows, self.sessions)
        for index, name in enumerate(scaling.features):
            values = self.channel(name)
            for blocks in sessions:
                if scaling.is_by_recording:
                    centre, scale = self._fitted(values, blocks)
                else:
                    centre, scale = scaling.centres[index], scaling.scales[index]
                for rows in blocks:
                    values[rows.start : rows.stop] -= centre
                    values[rows.start : rows.stop] /= scale
            yield values.clip(-clip, clip, out=values).astype(np.float32)

    def scaled(self, scaling: Scaling, clip: float) -> np.ndarray:
        """`[rows, channels]`, all in memory."""
        return np.stack(list(self.scaled_channels(scaling, clip)), axis=1)

    def channel(self, name: str) -> np.ndarray:
        """A feature of all recordings, in a new float64 array."""
        return np.concatenate([t.numbers(t.require(name, "a feature")) for t in self.tables])

    def owners(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """The index of each row's recording."""
        return np.searchsorted(self._firsts, rows, side="right") - 1

    def per_block(self, values: Sequence[Value], blocks: Sequence[range]) -> list[Value]:
        """Of `values`, one for each recording, that of each block's recording."""
        return [values[index] for index in self.owners([block.start for block in blocks])]

    def locate(self, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Each row's recording, and its index in the file. Empty rows of a file count too."""
        recordings = self.owners(rows)
        indices = rows - self._firsts[recordings]
        for recording in np.unique(recordings):
            within = recordings == recording
            indices[within] = self.tables[recording].positions(indices[within])
        return [self.names[index] for index in recordings], indices

    def how_to_keep_whole(self) -> str:
        """A sentence to end a message with, if tables were cut."""
        cure = f" The rows are cut into recordings by {listed(self.cut_by)}: see recording_columns."
        return cure if self.cut_by else ""

    def time_jumps(self) -> Iterator[str]:
        for table, clocks in zip(self.tables, self.clocks, strict=True):
            yield from order_doubts(table, clocks)

    def possible_clocks(self) -> list[str]:
        """Features that look like a clock or a row index in every recording."""
        return [
            name
            for name in self._guessed_features()
            if all(may_be_clock(name, t.columns[t.require(name, "a feature")]) for t in self.tables)
        ]

    def possible_signals(self) -> list[str]:
        """Columns that were taken for time, though their names don't say so."""
        table = self.tables[0]
        named = self._named_time and table.find(self._named_time)
        guessed = [name for name in self.roles.time if name != named and name not in table.kinds]
        return [name for name in guessed if may_be_signal(table, name)]

    def possible_labels(self) -> list[str]:
        """Features that hold a few whole numbers, where most others don't."""
        few = [n for n in self._guessed_features() if looks_like_classes(self.tables[0].numbers(n))]
        return few if 2 * len(few) <= len(self.roles.features) else []

    def _guessed_features(self) -> list[str]:
        return [name for name in self.roles.features if name not in self.tables[0].kinds]

    def _fitted(self, channel: np.ndarray, blocks: Sequence[range]) -> tuple[float, float]:
        fitted = centre_and_scale(np.concatenate([channel[b.start : b.stop] for b in blocks]))
        if not np.isfinite(fitted).all():
            source = self.per_block(self.tables, blocks)[0].source
            raise InputError(f"{source} has values too large to scale. Divide them.")
        return fitted


def _session(name: str, part: Part) -> str:
    """Readers number the epochs of an array, which may say which subject or session each is of."""
    whose = [value for column, value in part.values.items() if lasts_a_session(column)]
    return "/".join([re.sub(r"#\d+$", "", name) + part.suffix, *whose])


def gather(items: Iterable[Value], keys: Iterable[Hashable]) -> list[list[Value]]:
    """The items with each key, in the order in which the keys first appear."""
    gathered: dict[Hashable, list[Value]] = {}
    for item, key in zip(items, keys, strict=True):
        gathered.setdefault(key, []).append(item)
    return list(gathered.values())


def _in_order(table: Table, parts: Sequence[Part]) -> Table:
    """The table with each recording's rows together."""
    interleaved = [part.rows for part in parts if isinstance(part.rows, np.ndarray)]
    return table.rows(np.concatenate(interleaved)) if interleaved else table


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


def num_unnamed(names: Iterable[str]) -> int:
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
    count = num_unnamed((is_renamed and table.former_names) or table.columns)
    if by_position and count != trained.num_unnamed_columns:
        raise InputError(
            f"{table.source} has {count} unnamed columns, and the training data had "
            f"{trained.num_unnamed_columns}. Give the same columns in the same order."
        )
    if asked and set(assign_roles(table, (), None, asked).features) != set(found):
        raise InputError(
            f"feature_columns differs from the checkpoint's: {listed(trained.features)}. "
            "Leave it out, or train again."
        )
