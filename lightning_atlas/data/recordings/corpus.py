"""Tables and settings, resolved: the recordings, their rate, labels, groups and splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

import numpy as np

from lightning_atlas.data.recordings.collection import Recordings
from lightning_atlas.data.recordings.labels import Labels, Task, read_labels
from lightning_atlas.data.recordings.sources import Sources
from lightning_atlas.data.recordings.state import Trained
from lightning_atlas.data.recordings.subjects.groups import find_groups
from lightning_atlas.data.recordings.subjects.long_tables import usual_columns
from lightning_atlas.data.recordings.subjects.splits import Plan, SplitRule, Splitter
from lightning_atlas.data.recordings.table import folded
from lightning_atlas.data.recordings.windows.lengths import Duration, Lengths, in_rows
from lightning_atlas.data.recordings.windows.rates import Rate, common_rate
from lightning_atlas.data.recordings.windows.starts import Starts
from lightning_atlas.errors import InputError

EVENT = "event"


@dataclass(frozen=True)
class Settings:
    """Those of `SequenceDataModule`."""

    path: Path | None
    label_columns: Sequence[str]
    label_tasks: Mapping[str, Task]
    time_column: str | None
    feature_columns: Sequence[str]
    recording_columns: list[str] | None
    group_by: str | None
    sampling_rate: float | None
    durations: Mapping[str, Duration]
    rule: SplitRule


@dataclass
class Corpus:
    """Each part is worked out when it is first asked for."""

    sources: Sources
    settings: Settings
    trained: Trained | None
    is_for_prediction: bool
    """Then the recordings need only the features."""

    @property
    def source(self) -> str:
        return str(self.settings.path or "Arrays")

    @cached_property
    def recordings(self) -> Recordings:
        settings, tables = self.settings, self.sources.tables
        time, named = settings.time_column, settings.recording_columns
        if self.is_for_prediction:
            time = time if time and all(table.find(time) for table in tables.values()) else None
        else:
            for name in named or ():
                for table in tables.values():
                    table.require(name, "recording_columns")
        if named is None:
            named = [name for name in self._usual_columns if not self._has_a_role(name)]
        return Recordings(
            tables,
            self._label_names,
            time,
            settings.feature_columns,
            self.trained.scaling if self.trained else None,
            self.sources.files,
            [*filter(None, [settings.group_by]), *named],
        )

    @property
    def uncut_columns(self) -> list[str]:
        """Columns with the usual names that have another role, or that the user has passed over."""
        return [name for name in self._usual_columns if name not in self.recordings.cut_by]

    @cached_property
    def rate(self) -> Rate:
        is_needed = any(isinstance(value, str) for value in self.settings.durations.values())
        trained = self.trained.sampling_rate if self.trained else None
        return common_rate(self.recordings, self.settings.sampling_rate, trained, is_needed)

    @cached_property
    def lengths(self) -> Lengths:
        durations = self.settings.durations.items()
        return Lengths(**{name: in_rows(name, value, self.rate.hertz) for name, value in durations})

    @cached_property
    def groups(self) -> list[str]:
        """One for each recording. Empty without `group_by`."""
        if given := self.sources.groups:
            return [given[name] for name in self.recordings.wholes]
        if self.settings.group_by is None or self.is_for_prediction:
            return []
        return find_groups(self.recordings, self.settings.group_by, self.settings.path)

    def groups_in(self, blocks: Sequence[range]) -> list[str]:
        return list(dict.fromkeys(self.recordings.per_block(self.groups, blocks)))

    @cached_property
    def plan(self) -> Plan:
        rows = self.recordings.rows
        present = [labels.is_present for labels in self._all_labels.values()]
        has_labels = [any(own[r.start : r.stop].any() for own in present) for r in rows]
        has_labels = has_labels if any(has_labels) else [True] * len(rows)
        rule, source = self.settings.rule, str(self.settings.path or "The arrays")
        return Splitter(rule, self.recordings, self.lengths, self.groups, has_labels, source).plan()

    @property
    def labels(self) -> dict[str, Labels]:
        """Events that nobody asked for are no label if a split has none."""
        if self.label_gap and self.settings.label_columns:
            raise InputError(f"{self.label_gap}, or leave it out of label_columns.")
        return {} if self.label_gap else self._all_labels

    @cached_property
    def label_gap(self) -> str | None:
        """Why a label cannot be probed, and the cure, without a full stop."""
        for name, labels in self._all_labels.items():
            for split, blocks in () if labels.is_present.all() else self.plan.blocks.items():
                if not len(self._starts_with([labels], blocks)):
                    return (
                        f"No window of the {split} split has a label {name!r} at its middle row, "
                        "so no probe can be fitted. Split the data in another way, or label more "
                        "rows (for events, with event_span)"
                    )
        return None

    def labelled_starts(self, blocks: Sequence[range], most: int) -> np.ndarray:
        """The windows whose middle row has a label in any column."""
        starts = self._starts_with(list(self.labels.values()), blocks)
        if len(starts) > most:  # At random: a fixed step could match a rhythm.
            return np.sort(np.random.default_rng(0).choice(starts, most, replace=False))
        return starts

    def window_starts(self, blocks: Sequence[range]) -> Starts:
        return Starts(blocks, self.lengths.window, self.lengths.stride)

    def pair_starts(self, blocks: Sequence[range]) -> Starts:
        return Starts(blocks, self.lengths.span, self.lengths.stride)

    def prediction_starts(self) -> Starts:
        """Every window of every recording or epoch."""
        blocks = []
        for rows, file in zip(self.recordings.rows, self.recordings.files, strict=True):
            step = self.sources.epoch_lengths.get(file, len(rows))
            blocks += [range(start, start + step) for start in rows[::step]]
        if not len(starts := self.window_starts(blocks)):
            raise InputError(
                f"No recording has the {self.lengths.window} rows of one window."
                + self.recordings.how_to_keep_whole()
            )
        return starts

    def _starts_with(self, columns: Sequence[Labels], blocks: Sequence[range]) -> np.ndarray:
        if not columns:
            return np.empty(0, np.int64)
        present = np.logical_or.reduce([labels.is_present for labels in columns])
        starts = self.window_starts(blocks)[:]
        return starts[present[self.lengths.window // 2 :][starts]]

    @cached_property
    def _label_names(self) -> Sequence[str]:
        tables = self.sources.tables.values()
        has_events = any(EVENT in table.sparse_labels for table in tables)
        names = self.settings.label_columns or [EVENT] * has_events
        for name in () if self.is_for_prediction else names:
            if not any(table.find(name) in table.sparse_labels for table in tables):
                for table in tables:
                    table.require(name, "label_columns")
        return names

    @cached_property
    def _all_labels(self) -> dict[str, Labels]:
        tables, tasks = self.recordings.tables, self.settings.label_tasks
        names = () if self.is_for_prediction else self._label_names
        return {name: read_labels(tables, name, tasks.get(name)) for name in names}

    @cached_property
    def _usual_columns(self) -> list[str]:
        return usual_columns(self.sources.tables.values())

    def _has_a_role(self, column: str) -> bool:
        settings = self.settings
        features = self.trained.scaling.features if self.trained else settings.feature_columns
        named = [*settings.label_columns, settings.time_column or "", *features]
        return any(folded(column) == folded(name) or fnmatchcase(column, name) for name in named)
