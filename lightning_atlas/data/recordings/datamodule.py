"""Your own recordings: a pair is two windows a set lag apart."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.history.held_out import PRETRAINED_ON_ALL, pretraining_label
from lightning_atlas.data.history.inventory import HISTORY_KEY, fingerprint
from lightning_atlas.data.recordings import description
from lightning_atlas.data.recordings.collection import Scaling, num_unnamed
from lightning_atlas.data.recordings.corpus import EVENT, Corpus, Settings
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.inventory import RowInventory
from lightning_atlas.data.recordings.sources import Sources, read_objects, read_path, read_raw
from lightning_atlas.data.recordings.state import Trained
from lightning_atlas.data.recordings.subjects.splits import Blocks, SplitRule
from lightning_atlas.data.recordings.windows import batches
from lightning_atlas.data.recordings.windows.lengths import Duration, check_durations, in_rows
from lightning_atlas.data.recordings.windows.signal import Signal
from lightning_atlas.data.sampling import Batches, PairLoader, Pairs
from lightning_atlas.data.shape_and_size import Outline
from lightning_atlas.errors import AtlasWarning, InputError, require_choice, require_positive, show
from lightning_atlas.probing.jackknife import BLOCKS, FEWEST_UNITS, NUM_BLOCKS, Units

_WINDOWS_A_BLOCK = 4  # The least, so that few of a block's windows share rows with the next.


class SequenceDataModule(PairDataModule):
    """Pairs of windows, float32 `[batch, channels, window]`. See docs/reference/recordings.md.

    Args:
        path: A recording, such as a CSV, `.npy`, EDF or FIF file, or a folder of them.
        label_columns: Columns for the probe. A window has the label of its middle row. Without
            any, the files' events are the label.
        window: Rows in a window, or a time such as "2s" or "500ms". So are lag, stride and gap.
        lag: Rows from the anchor's start to the positive's. None means `window`: no overlap.
        time_column: A column that is neither feature nor label. None recognises such columns.
        feature_columns: Columns to learn from, with `*` as a wildcard. None takes all the rest.
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch, but not the splits. None follows `seed_everything`.
        stride: Rows between the starts of neighbouring windows.
        split_by: "group" holds out whole groups, "recording" whole files, and "time" the end of
            every file. None means the first of these that has three to split.
        val_fraction: The share of groups, recordings or rows for validation.
        test_fraction: The share of groups, recordings or rows for testing.
        gap: Rows left out between splits by time. None means `window`.
        clip: Scaled values are limited to ± this.
        label_tasks: "classification" or "regression", by label column. By default text and up to
            32 whole numbers are classes.
        max_probe_windows: The most labelled windows of each split, drawn at random.
        decimal: The decimal mark of text files. None works it out.
        time_axis: 1 for arrays of `[channels, time]`. None or 0 for `[time, channels]`.
        header_rows: The rows of a text file that hold the column names, counted from 1. Several
            are joined, and an empty list means that there are no names. None works it out.
        comment: The mark that starts a comment line of a text file. None works it out.
        missing_values: The cells that stand for no value. None takes the usual spellings.
        group_by: What makes recordings one group: "folder", a BIDS entity such as "sub", or a
            column.
        splits: The groups or files of "train", "val" and "test", with `*` as a wildcard. Train
            gets the rest unless it is named.
        scale_by: "recording" scales each recording by itself, new ones too. None scales all by
            the training rows.
        sampling_rate: Rows a second, for files that don't state it.
        negatives_from: "recording" or "group" draws each batch from a single one. None mixes them.
        pretrain_on_all: Train, without labels, on the held-out recordings too. Scores say so.
        recording_columns: Columns that cut a long table into recordings. None recognises names
            such as subject, trial and episode.
        event_span: The rows that get an event's label, in seconds from its onset, such as [2, 4].
        dataset: The array or series to read, in files that have several.
    """

    symmetric_pairs = False
    _inventory: RowInventory

    def __init__(
        self,
        path: str | Path | None = None,
        label_columns: Sequence[str] | str = (),
        window: int | str = 32,
        lag: int | str | None = None,
        time_column: str | None = None,
        feature_columns: Sequence[str] | str | None = None,
        batch_size: int = 256,
        seed: int | None = None,
        stride: int | str = 1,
        split_by: Literal["recording", "time", "group"] | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        gap: int | str | None = None,
        clip: float = 20.0,
        label_tasks: dict[str, Literal["classification", "regression"]] | None = None,
        max_probe_windows: int = 20_000,
        decimal: Literal[".", ","] | None = None,
        time_axis: Literal[0, 1] | None = None,
        header_rows: Sequence[int] | int | None = None,
        comment: str | None = None,
        missing_values: Sequence[str | float] | None = None,
        group_by: str | None = None,
        splits: dict[str, Sequence[str | int] | str | int] | None = None,
        scale_by: Literal["recording"] | None = None,
        sampling_rate: float | None = None,
        negatives_from: Literal["recording", "group"] | None = None,
        pretrain_on_all: bool | None = None,
        recording_columns: Sequence[str] | str | None = None,
        event_span: tuple[float, float] | None = None,
        dataset: str | None = None,
    ) -> None:
        super().__init__(batch_size, seed)
        if not isinstance(path, str | PathLike | None):
            raise InputError(
                "path must name one file, folder or pattern. For arrays, DataFrames and MNE's "
                "objects, use SequenceDataModule.from_arrays."
            )
        self.path = None if path is None else Path(path).expanduser()
        self.label_columns, self.feature_columns = _names(label_columns), _names(feature_columns)
        self.time_column, self.label_tasks = time_column, dict(label_tasks or {})
        self.window, self.lag, self.stride = window, window if lag is None else lag, stride
        self.clip, self.max_probe_windows = clip, max_probe_windows
        self.decimal, self.time_axis = decimal, time_axis
        self.header_rows, self.comment, self.missing_values = header_rows, comment, missing_values
        self.group_by, self.splits, self.scale_by = group_by, splits, scale_by
        self.sampling_rate, self.event_span, self.dataset = sampling_rate, event_span, dataset
        self.negatives_from, self.pretrain_on_all = negatives_from, pretrain_on_all
        self.recording_columns = None if recording_columns is None else _names(recording_columns)
        self._gap = window if gap is None else gap
        self._check_arguments()
        self._rule = SplitRule(split_by, val_fraction, test_fraction, splits)
        self._trained: Trained | None = None
        self._predicting = self._announced = self._keeps_tables_whole = False

    def _check_arguments(self) -> None:
        check_durations(self._durations)
        require_positive(clip=self.clip, max_probe_windows=self.max_probe_windows)
        for name, task in self.label_tasks.items():
            require_choice("A key of label_tasks", name, self.label_columns or [EVENT])
            require_choice("A value of label_tasks", task, ("classification", "regression"))
        if self.decimal not in (None, ".", ",") or self.time_axis not in (None, 0, 1):
            raise InputError("decimal must be '.', ',' or None, and time_axis 0, 1 or None.")
        if self.sampling_rate is not None:
            require_positive(sampling_rate=self.sampling_rate)
        if self.scale_by is not None:
            require_choice("scale_by", self.scale_by, ["recording"])
        if self.negatives_from is not None:
            require_choice("negatives_from", self.negatives_from, ("recording", "group"))

    @classmethod
    def from_arrays(
        cls,
        recordings: Any,
        labels: Mapping[str, Any] | None = None,
        groups: Sequence[Any] | None = None,
        **options: Any,
    ) -> Self:
        """From one recording, or a list of them.

        Args:
            recordings: Each is an array of `[time, channels]`, epochs of `[trials, channels,
                time]`, a DataFrame, or MNE's `Raw` or `Epochs`.
            labels: By name, an array of `[time]`, or of `[trials]` for epochs. For a list of
                recordings, a list of those.
            groups: The group of each recording, or of each trial.
            options: The constructor's.
        """
        if not (labels is None or hasattr(labels, "keys")):
            raise InputError("Give labels by name, as in labels={'condition': y}.")
        labels = {} if labels is None else dict(labels)
        named = _names(options.pop("label_columns", list(labels)))
        data = cls(label_columns=named, **options)
        if groups is not None and data.group_by is not None:
            raise InputError("Give groups or group_by, not both.")
        data._sources = read_objects(recordings, labels, groups, data._read_options)
        names = [
            n for table in data._sources.tables.values() for n in table.columns if n not in labels
        ]
        if "feature_columns" not in options and num_unnamed(names) == len(names):
            data.feature_columns = ["column_*"]
        return data

    # What the recordings are. These read the files, and need no `setup`.

    @property
    def channel_names(self) -> list[str]:
        """The feature columns, in the order of a window's channels."""
        return list(self._corpus.recordings.roles.features)

    def samples_per_second(self) -> float | None:
        """The sampling rate, from the files, `sampling_rate` or a time column. None if unknown."""
        return self._corpus.rate.hertz

    def outline(self) -> Outline:
        shape = len(self.channel_names), self._corpus.lengths.window
        items = len(self._corpus.pair_starts(self._loader_blocks("train")))
        labelled = min(items, self.max_probe_windows) if self._corpus.labels else 0
        return Outline(shape, torch.float32, items, labelled, random_views=False)

    def setup(self, stage: str | None = None) -> None:
        """Read and check everything, and say once which columns are used."""
        if self._predicting != (stage == "predict"):
            self._predicting = stage == "predict"
            self._forget("_corpus", "_inventory")
        self._follow_older_model()
        corpus = self._corpus
        lines = list(description.describe(corpus, self._signal, self._scaling.is_by_recording))
        if not self._predicting:
            lines += description.describe_splits(corpus, self._blocks)
        doubts = list(description.doubts_about(corpus))
        if not self._announced and (self.trainer is None or self.trainer.is_global_zero):
            show("\n  ".join(lines))
            for doubt in doubts:
                warnings.warn(doubt, AtlasWarning, stacklevel=2)
        self._announced = True
        if not self._predicting and (leak := description.shared_subjects(corpus)):
            self._doubt(leak)

    # Batches

    def pair_source(self, split: Split) -> Pairs:
        return batches.pairs(self._corpus, self._windows(), self._blocks[split])

    def loader_source(self, split: Split) -> Pairs:
        if not (self.pretrain_on_all or self.negatives_from):
            return self.pair_source(split)  # Which a subclass may have replaced.
        blocks = self._loader_blocks(split)
        return batches.pairs(self._corpus, self._windows(), blocks, self.negatives_from)

    def train_dataloader(self) -> PairLoader:
        if self.pretrain_on_all:
            self._doubt(PRETRAINED_ON_ALL)
        return super().train_dataloader()

    def label_variables(self) -> list[Variable]:
        labels = self._corpus.labels.items()
        return [Variable(name, (), own.task, tuple(own.classes)) for name, own in labels]

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        starts = self._corpus.labelled_starts(self._blocks[split], self.max_probe_windows)
        return batches.labelled(self._corpus, self._windows(), starts, self.measuring_batch_size)

    def label_groups(self, split: Split) -> list[str]:
        """The group of each row of `labelled_batches(split)`. Empty when there are no groups."""
        corpus = self._corpus
        if not corpus.groups:
            return []
        starts = corpus.labelled_starts(self._blocks[split], self.max_probe_windows)
        return [corpus.groups[index] for index in corpus.recordings.owners(starts)]

    def label_units(self, split: Split) -> tuple[str, list[Any]]:
        """What standard errors take as independent, and the one that each labelled row is in.

        That is groups, or else recordings. A few that were also trained on are cut into blocks.
        """
        corpus, owners = self._corpus, self._corpus.recordings.owners
        starts = corpus.labelled_starts(self._blocks[split], self.max_probe_windows)
        trained = owners([block.start for block in self._blocks["train"]])
        candidates = {"groups": corpus.groups, "recordings": range(len(corpus.recordings.rows))}
        for kind, names in candidates.items():
            units = [names[index] for index in owners(starts)] if names else []
            if units and (
                len(set(units)) >= FEWEST_UNITS or set(units) - {names[i] for i in trained}
            ):
                return kind, units
        room = len(np.unique(starts // corpus.lengths.window)) // _WINDOWS_A_BLOCK
        return BLOCKS, Units.blocks(len(starts), min(room, NUM_BLOCKS)).parts.tolist()

    def prediction_batches(self) -> Batches[batches.Located]:
        """Every window in input order, with its recording's name and its middle row, from 0."""
        return batches.every_window(self._corpus, self._signal, self.measuring_batch_size)

    def predict_dataloader(self) -> Batches[batches.Located]:
        return self.prediction_batches()

    def raw_batches(self, raw: Any) -> Batches[Tensor]:
        """The windows of new recordings, with the columns and the scaling of training.

        `raw` is what `from_arrays` takes, or a path, or a list of those.
        """
        trained = self._trained or self._as_trained()
        sources = read_raw(raw, trained.scaling, self._read_options)
        settings = replace(self._settings, feature_columns=[])
        corpus = Corpus(sources, settings, trained, is_for_prediction=True)
        signal = Signal(corpus.recordings, trained.scaling, self.clip)
        located = batches.every_window(corpus, signal, self.measuring_batch_size)
        for doubt in description.doubts_about(corpus):
            warnings.warn(doubt, AtlasWarning, stacklevel=2)
        return Batches(len(located), 1, lambda index, _: located[index][0])

    def _windows(self) -> batches.Windows:
        signal, window = self._signal, self._corpus.lengths.window
        if self._resident_tables() is None:
            return partial(signal.windows, length=window)
        rows = self.resident(signal, "rows", signal.num_rows, signal.rows)
        return partial(batches.windows_of_rows, rows, window)

    def _loader_blocks(self, split: Split) -> list[range]:
        if not (self.pretrain_on_all and split == "train"):
            return self._blocks[split]
        recordings, blocks = self._corpus.recordings, self._blocks.values()
        used = {rows for own in blocks for rows in recordings.per_block(recordings.rows, own)}
        return [rows for rows in recordings.rows if rows in used]

    # What a run records

    def budget(self) -> dict[str, Any]:
        corpus, blocks = self._corpus, self._blocks
        labels = (labels.values for labels in corpus.labels.values())
        budget = super().budget() | {"fingerprint": fingerprint(self._inventory.keys, *labels)}
        if label := pretraining_label(budget.get("split_warnings", ())):
            budget["not_held_out"] = label
        return budget | description.budget_of(corpus, blocks)

    def take_inventory(self) -> RowInventory:
        return RowInventory(self._corpus, bool(self.pretrain_on_all))

    def state_dict(self) -> dict[str, Any]:
        return self._as_trained().state_dict() | {HISTORY_KEY: []} | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Use the columns and the scaling of training from now on, whatever the data."""
        trained = Trained.of(state_dict)
        rate = trained.sampling_rate or self.sampling_rate
        if rate is None and isinstance(self.window, str):
            rate = self.samples_per_second()
        if in_rows("window", self.window, rate) != trained.window:
            raise InputError(
                f"The checkpoint was trained with window = {trained.window}, "
                f"not {self.window}. Use that value."
            )
        if self.scale_by and not trained.scaling.is_by_recording:
            raise InputError(
                "The checkpoint was trained with one scaling for all recordings. "
                "Set scale_by to None, or train again."
            )
        super().load_state_dict(state_dict)
        is_own = "_scaling" in vars(self) and self._as_trained() == trained
        self._trained = trained
        if not is_own:
            self._forget("_corpus", "_scaling", "_signal", "_inventory")

    def _as_trained(self) -> Trained:
        corpus = self._corpus
        columns = corpus.settings.recording_columns
        return Trained(self._scaling, corpus.lengths.window, corpus.rate.hertz, columns)

    def _follow_older_model(self) -> None:
        """Keep tables whole for a model that has their numbered subjects or trials as channels."""
        trainer = self._own_trainer()
        shape = getattr(trainer.lightning_module, "input_shape", None) if trainer else None
        if shape and self._settings.recording_columns is None and self._corpus.recordings.cut_by:
            whole = replace(self._corpus, settings=replace(self._settings, recording_columns=[]))
            if len(self.channel_names) < shape[0] == len(whole.recordings.roles.features):
                self._keeps_tables_whole = True
                self._forget("_corpus", "_scaling", "_signal", "_inventory")

    # What is worked out once

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    @property
    def _durations(self) -> dict[str, Duration]:
        return {"window": self.window, "lag": self.lag, "stride": self.stride, "gap": self._gap}

    @property
    def _read_options(self) -> ReadOptions:
        return ReadOptions(**{one.name: getattr(self, one.name) for one in fields(ReadOptions)})

    @property
    def _settings(self) -> Settings:
        columns = [] if self._keeps_tables_whole else self.recording_columns
        if columns is None and self._trained:
            columns = self._trained.recording_columns
        return Settings(
            self.path,
            self.label_columns,
            self.label_tasks,
            self.time_column,
            self.feature_columns,
            columns,
            self.group_by,
            self.sampling_rate,
            self._durations,
            self._rule,
        )

    @cached_property
    def _sources(self) -> Sources:
        if self.path is None:
            raise InputError("Name a recording, or a folder of them, with --data.path or `path=`.")
        return read_path(self.path, self._read_options)

    @cached_property
    def _corpus(self) -> Corpus:
        return Corpus(self._sources, self._settings, self._trained, self._predicting)

    @property
    def _blocks(self) -> Blocks:
        places = None if self._predicting else self.kept_places()
        return self._corpus.plan.blocks if places is None else self._inventory.blocks(places)

    @cached_property
    def _scaling(self) -> Scaling:
        recordings = self._corpus.recordings
        if self._trained is not None:
            return self._trained.scaling
        try:
            blocks = self._blocks["train"]
        except InputError:
            if not self._predicting:
                raise
            # Lightning looks at a batch before it loads the checkpoint. A short file has no splits.
            blocks = recordings.rows
        return recordings.fit_scaling(blocks)._replace(is_by_recording=self.scale_by is not None)

    @cached_property
    def _signal(self) -> Signal:
        return Signal(self._corpus.recordings, self._scaling, self.clip)


def _names(columns: Sequence[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else [str(name) for name in columns or ()]
