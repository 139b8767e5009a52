"""Your own recordings: a pair is two windows a set lag apart."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split, Variable
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.history.inventory import HISTORY_KEY, fingerprint
from lightning_atlas.data.recordings.arrays import tables_of_arrays
from lightning_atlas.data.recordings.collection import Recordings, Scaling
from lightning_atlas.data.recordings.description import describe, reasons_to_doubt
from lightning_atlas.data.recordings.files import find_recordings, memory_to_read, read_recording
from lightning_atlas.data.recordings.inventory import RowInventory
from lightning_atlas.data.recordings.labels import Labels, read_labels
from lightning_atlas.data.recordings.splits import Blocks, SplitRule, window_starts
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.data.sampling import Batches, Draw, Pairs
from lightning_atlas.data.shape_and_size import Outline
from lightning_atlas.errors import (
    AtlasWarning,
    InputError,
    require_at_least,
    require_choice,
    require_positive,
    show,
)
from lightning_atlas.gpu.resident import Reader, take_rows
from lightning_atlas.limits import require_memory
from lightning_atlas.storage import check_format

STATE_FORMAT = 1


class SequenceDataModule(PairDataModule):
    """Pairs of windows, float32 `[batch, channels, window]`. See docs/reference/recordings.md.

    Args:
        path: A CSV, TSV, `.npy` or `.npz` file with a row for each time step, or a folder of them.
        label_columns: Columns for the probe. A window has the label of its middle row.
        window: Rows in a window.
        lag: Rows from the anchor's start to the positive's. None means `window`: no overlap.
        time_column: A column that is neither feature nor label. None recognises such columns.
        feature_columns: Columns to learn from, with `*` as a wildcard. None takes all the rest.
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch, but not the splits. None follows `seed_everything`.
        stride: Rows between the starts of neighbouring windows.
        split_by: "recording" holds out whole files, and "time" the end of every file.
            None means "recording" when there are at least three.
        val_fraction: The share of recordings or rows for validation.
        test_fraction: The share of recordings or rows for testing.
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
    """

    symmetric_pairs = False
    _inventory: RowInventory

    def __init__(
        self,
        path: str | Path | None = None,
        label_columns: Sequence[str] | str = (),
        window: int = 32,
        lag: int | None = None,
        time_column: str | None = None,
        feature_columns: Sequence[str] | str | None = None,
        batch_size: int = 256,
        seed: int | None = None,
        stride: int = 1,
        split_by: Literal["recording", "time"] | None = None,
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        gap: int | None = None,
        clip: float = 20.0,
        label_tasks: dict[str, Literal["classification", "regression"]] | None = None,
        max_probe_windows: int = 20_000,
        decimal: Literal[".", ","] | None = None,
        time_axis: Literal[0, 1] | None = None,
        header_rows: Sequence[int] | int | None = None,
        comment: str | None = None,
        missing_values: Sequence[str | float] | None = None,
    ) -> None:
        super().__init__(batch_size, seed)
        self.path = None if path is None else Path(path).expanduser()
        self.label_columns, self.feature_columns = _names(label_columns), _names(feature_columns)
        self.time_column, self.label_tasks = time_column, dict(label_tasks or {})
        self.window, self.lag, self.stride = window, window if lag is None else lag, stride
        self.clip, self.max_probe_windows = clip, max_probe_windows
        self.decimal, self.time_axis = decimal, time_axis
        self.header_rows, self.comment, self.missing_values = header_rows, comment, missing_values
        require_at_least(1, window=window, lag=self.lag, stride=stride)
        require_positive(clip=clip, max_probe_windows=max_probe_windows)
        for name, task in self.label_tasks.items():
            require_choice("A key of label_tasks", name, self.label_columns)
            require_choice("A value of label_tasks", task, ("classification", "regression"))
        if decimal not in (None, ".", ",") or time_axis not in (None, 0, 1):
            raise InputError("decimal must be '.', ',' or None, and time_axis 0, 1 or None.")
        gap = window if gap is None else gap
        self._rule = SplitRule(split_by, val_fraction, test_fraction, gap, window + self.lag)
        self._trained: Scaling | None = None
        self._predicting = self._announced = False

    @classmethod
    def from_arrays(
        cls,
        recordings: ArrayLike | Sequence[ArrayLike],
        labels: Mapping[str, ArrayLike | Sequence[ArrayLike]] | None = None,
        **options: Any,
    ) -> Self:
        """From one array of `[time, channels]`, or a list of them. Every channel is a feature.

        `labels` maps each name to an array of `[time]`, or to a list with one for each recording.
        `options` are the constructor's.
        """
        defaults: dict[str, Any] = {
            "label_columns": list(labels or {}),
            "feature_columns": ["column_*"],
        }
        data = cls(**defaults | options)
        data._tables = tables_of_arrays(recordings, labels or {}, data.time_axis)
        if data.missing_values is not None:
            for table in data._tables.values():
                table.mark_missing(data.missing_values)
        return data

    def outline(self) -> Outline:
        shape = len(self._recordings.roles.features), self.window
        items = len(window_starts(self._blocks["train"], self.window + self.lag, self.stride))
        labelled = min(items, self.max_probe_windows) if self.label_columns else 0
        return Outline(shape, torch.float32, items, labelled, random_views=False)

    def setup(self, stage: str | None = None) -> None:
        """Read and check everything, and say once which columns are used."""
        if self._predicting != (stage == "predict"):
            self._predicting = stage == "predict"
            self._forget("_recordings", "_labels", "_inventory")
        recordings, source = self._recordings, str(self.path or "Arrays")
        lines = describe(source, recordings, self._labels, self._signal, self.clip)
        if not self._predicting:
            sizes = (f"{sum(map(len, blocks)):,} {split}" for split, blocks in self._blocks.items())
            lines.append(f"split by {self._rule.kind(recordings.rows)}: {', '.join(sizes)} rows")
        guessed = not (self.feature_columns or self._trained)
        fewest_rows = self.window if self._predicting else self._rule.span
        doubts = list(reasons_to_doubt(recordings, self._labels, fewest_rows, guessed))
        if not self._announced and (self.trainer is None or self.trainer.is_global_zero):
            show("\n  ".join(lines))
            for doubt in doubts:
                warnings.warn(doubt, AtlasWarning, stacklevel=2)
        self._announced = True

    def pair_source(self, split: Split) -> Pairs:
        starts = window_starts(self._blocks[split], self.window + self.lag, self.stride)
        pairs = partial(self._draw_pairs, self._resident_rows(), starts)
        return Pairs(len(starts), pairs, random_views=False)

    def label_variables(self) -> list[Variable]:
        return [Variable(n, (), v.task, tuple(v.classes)) for n, v in self._labels.items()]

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        starts = window_starts(self._blocks[split], self.window, self.stride)
        if len(starts) > self.max_probe_windows:  # At random: a fixed step could match a rhythm.
            chosen = np.random.default_rng(0).choice(starts, self.max_probe_windows, replace=False)
            starts = np.sort(chosen)
        read = self._resident_rows()

        def make(start: int, stop: int) -> tuple[Tensor, Tensor]:
            middles = starts[start:stop] + self.window // 2
            labels = np.stack([labels.values[middles] for labels in self._labels.values()], 1)
            return self._windows(read, starts[start:stop]), torch.tensor(labels)

        return Batches(len(starts) if self._labels else 0, self.measuring_batch_size, make)

    def prediction_batches(self) -> Batches[tuple[Tensor, list[str], np.ndarray]]:
        """Every window in input order, with its recording's name and its middle row, from 0."""
        starts = window_starts(self._recordings.rows, self.window, self.stride)
        if not len(starts):
            raise InputError(f"No recording has the {self.window} rows of one window.")

        def make(start: int, stop: int) -> tuple[Tensor, list[str], np.ndarray]:
            names, rows = self._recordings.locate(starts[start:stop] + self.window // 2)
            return self._windows(self._rows(), starts[start:stop]), names, rows

        return Batches(len(starts), self.measuring_batch_size, make)

    def predict_dataloader(self) -> Batches[tuple[Tensor, list[str], np.ndarray]]:
        return self.prediction_batches()

    def budget(self) -> dict[str, Any]:
        roles, locate = self._recordings.roles, self._recordings.locate
        labels = (labels.values for labels in self._labels.values())
        return super().budget() | {
            "fingerprint": fingerprint(self._inventory.keys, *labels),
            "feature_columns": roles.features,
            "label_columns": roles.labels,
            "time_columns": roles.time,
            "unused_columns": roles.unused,
            "window": self.window,
            "lag": self.lag,
            "split_by": self._rule.kind(self._recordings.rows),
            **{f"{split}_rows": sum(map(len, blocks)) for split, blocks in self._blocks.items()},
            **{
                f"{split}_recordings": locate(np.array([block.start for block in blocks]))[0]
                for split, blocks in self._blocks.items()
            },
        }

    def take_inventory(self) -> RowInventory:
        blocks = self._planned_blocks
        return RowInventory(self._recordings, self._rule, blocks, self.path, self._trained)

    def state_dict(self) -> dict[str, Any]:
        scaling = {"format": STATE_FORMAT, "window": self.window, **self._scaling._asdict()}
        return scaling | {HISTORY_KEY: []} | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Use the columns and the scaling of training from now on, whatever the data."""
        check_format(state_dict.get("format"), STATE_FORMAT, "The checkpoint's scaling")
        if state_dict["window"] != self.window:
            raise InputError(
                f"The checkpoint was trained with window = {state_dict['window']}, "
                f"not {self.window}. Use that value."
            )
        super().load_state_dict(state_dict)
        self._trained = Scaling(*(state_dict[field] for field in Scaling._fields))
        if vars(self).get("_scaling") != self._trained:
            self._forget("_recordings", "_scaling", "_signal", "_inventory")

    def _draw_pairs(self, read: Reader, starts: np.ndarray, draw: Draw) -> PairBatch:
        anchors = starts[draw.indices[draw.share]]
        return PairBatch(self._windows(read, anchors), self._windows(read, anchors + self.lag))

    def _windows(self, read: Reader, starts: np.ndarray) -> Tensor:
        """`[len(starts), channels, window]` from a signal whose rows are `[channels]`."""
        rows = read((starts[:, None] + np.arange(self.window)).ravel())
        return rows.unflatten(0, (len(starts), self.window)).mT.contiguous()

    def _rows(self) -> Reader:
        return partial(take_rows, torch.from_numpy(self._signal))

    def _resident_rows(self) -> Reader:
        return self.resident(self._signal, "rows", len(self._signal), self._rows())

    def _forget(self, *cached: str) -> None:
        for name in cached:
            vars(self).pop(name, None)

    @cached_property
    def _tables(self) -> dict[str, Table]:
        if self.path is None:
            raise InputError("Name a recording, or a folder of them, with --data.path or `path=`.")
        files = find_recordings(self.path)
        cure = "Use fewer recordings, fewer channels or a lower sampling rate."
        require_memory(sum(map(memory_to_read, files.values())), f"Reading {self.path}", cure)
        options = self.decimal, self.time_axis, self.header_rows, self.comment, self.missing_values
        return {name: read_recording(file, *options) for name, file in files.items()}

    @cached_property
    def _recordings(self) -> Recordings:
        labels, time = self.label_columns, self.time_column
        if self._predicting:  # A new recording needs only the features.
            everywhere = [
                name
                for name in (*labels, time)
                if name and all(table.find(name) for table in self._tables.values())
            ]
            labels = [name for name in labels if name in everywhere]
            time = time if time in everywhere else None
        return Recordings(self._tables, labels, time, self.feature_columns, self._trained)

    @cached_property
    def _labels(self) -> dict[str, Labels]:
        names = [] if self._predicting else self.label_columns
        return {n: read_labels(self._recordings.tables, n, self.label_tasks.get(n)) for n in names}

    @property
    def _blocks(self) -> Blocks:
        places = None if self._predicting else self.kept_places()
        return self._planned_blocks if places is None else self._inventory.blocks(places)

    @cached_property
    def _planned_blocks(self) -> Blocks:
        return self._rule.split(self._recordings.rows, str(self.path or "The arrays"))

    @cached_property
    def _scaling(self) -> Scaling:
        if self._trained is not None:
            return self._trained
        rows = self._recordings.rows
        # Lightning looks at a batch before it loads the checkpoint, and a short file has no splits.
        only_predicts = self._predicting and not self._rule.can_split(rows)
        return self._recordings.fit_scaling(rows if only_predicts else self._blocks["train"])

    @cached_property
    def _signal(self) -> np.ndarray:
        return self._recordings.scaled(self._scaling, self.clip)


def _names(columns: Sequence[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else [str(name) for name in columns or ()]
