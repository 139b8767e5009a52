"""Your own recordings: a pair is two windows a set lag apart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from math import inf
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.data.history.preparing import require_as_trained
from lightning_atlas.data.labels import Labels, encode_labels
from lightning_atlas.data.listings import add_listed_owners
from lightning_atlas.data.module import SourceDataModule, pairs_at_lag
from lightning_atlas.data.names import listed
from lightning_atlas.data.recordings.durations import check_duration, in_rows
from lightning_atlas.data.recordings.formats.columns import Channels
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.reading import read_recordings
from lightning_atlas.data.recordings.hashing import add_hashes
from lightning_atlas.data.recordings.values import Signal
from lightning_atlas.data.recordings.views import AtOtherLag, VariedViews
from lightning_atlas.data.sampling import Pairs
from lightning_atlas.data.scaling import USUAL_LIMIT, centre_and_scale
from lightning_atlas.data.source import Lengths, Source, Starts
from lightning_atlas.data.splits import SPLITS, SplitRule
from lightning_atlas.errors import InputError, require_choice, require_positive, warn
from lightning_atlas.gpu.resident import Reader
from lightning_atlas.probing.jackknife import NUM_BLOCKS
from lightning_atlas.sizing.views import sampled_steps, suggested_variation
from lightning_atlas.storage import check_format

_INHERITED = "group_by", "event_span", "missing_values"
"""Options by which later data is read too."""


class SequenceDataModule(SourceDataModule):
    """Pairs of windows, float32 `[batch, channels, window]`. See docs/reference/recordings.md.

    Settings follow those of training when a trained model is scored or resumed, not in a new fit.

    Args:
        path: A recording, such as a CSV, `.npy`, EDF or FIF file, or a folder of them.
        label_columns: Columns for the probe. A window has the label of its middle row. Without
            any, the files' events are the label.
        window: Rows in a window, or a time such as "2s" or "500ms". So are lag, stride and gap.
        lag: Rows from the anchor's start to the positive's. None means `window`: no overlap.
        time_column: A column that is neither feature nor label. None recognises such columns,
            and "" takes the rows as evenly spaced, whatever the clocks say.
        feature_columns: Columns to learn from, with `*` as a wildcard. None takes the brain
            channels of EEG, and in other data all other numbers. "*" alone is the same, but takes
            the columns that would be refused as possible clocks, labels or ids.
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch, but not the splits. None follows `seed_everything`.
        stride: Rows between the starts of neighbouring windows.
        split_by: "group" holds out whole groups, "recording" whole files, and "time" the end of
            every file. None means the first of these that has three to split.
        val_fraction: The share of groups, recordings or rows for validation.
        test_fraction: The share of groups, recordings or rows for testing.
        gap: Rows left out between splits by time. None means `window`.
        clip: Scaled values are limited to ± this. None follows the checkpoint, or else only
            compresses those beyond ±20.
        label_tasks: "classification" or "regression", by label column. By default text and up to
            32 whole numbers are classes.
        max_probe_windows: The most labelled windows of each split, drawn at random.
        decimal: The decimal mark of text files. None works it out.
        time_axis: 1 for arrays of `[channels, time]`. None or 0 for `[time, channels]`.
        header_rows: The rows of a text file that hold the column names, counted from 1. Several
            are joined, and an empty list means that there are no names. None works it out.
        comment: The mark that starts a comment line of a text file. None works it out.
        missing_values: The cells that stand for no value, or a list of them by column. None takes
            those of training, or the usual spellings.
        group_by: What makes recordings one group: "folder", a BIDS entity such as "sub", a
            column, or a regular expression that is searched for in each file's path. None takes
            the subjects that the files state.
        splits: The groups or files of "train", "val" and "test", with `*` as a wildcard. Train
            gets the rest unless it is named.
        scale_by: "recording" scales each recording by itself, new ones too. None scales all by
            the training rows.
        sampling_rate: Rows a second, for files that don't state it.
        negatives_from: "recording" or "group" draws each batch from a single one. None mixes them.
        pretrain_on_all: Train, without labels, on the held-out recordings too. Scores say so.
        recording_columns: Columns that cut a long table, besides the subject's. None recognises
            names such as trial. [] cuts nothing.
        event_span: The rows that get an event's label, in seconds from its onset, such as [2, 4].
            [] follows the events, and so does None unless training had a span.
        dataset: The array or series to read, in files that have several.
        noise: The standard deviation of Gaussian noise on the loaders' scaled windows, against
            memorising. "auto" chooses it for each channel. Callbacks measure clean windows.
        min_lag: Training draws each pair's lag from this to `lag`. "auto" does so from 1 where
            the rows are mostly noise, as spike counts are. Everything else uses `lag`.
    """

    symmetric_pairs = False
    state_format = 2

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
        clip: float | None = None,
        label_tasks: dict[str, Literal["classification", "regression"]] | None = None,
        max_probe_windows: int = 20_000,
        decimal: Literal[".", ","] | None = None,
        time_axis: Literal[0, 1] | None = None,
        header_rows: Sequence[int] | int | None = None,
        comment: str | None = None,
        missing_values: Sequence[str | float] | dict[str, list[str | float]] | None = None,
        group_by: str | None = None,
        splits: dict[str, Sequence[str | int] | str | int] | None = None,
        scale_by: Literal["recording"] | None = None,
        sampling_rate: float | None = None,
        negatives_from: Literal["recording", "group"] | None = None,
        pretrain_on_all: bool | None = None,
        recording_columns: Sequence[str] | str | None = None,
        event_span: tuple[float, float] | tuple[()] | None = None,
        dataset: str | None = None,
        noise: float | Literal["auto"] = 0.0,
        min_lag: int | str | None = None,
    ) -> None:
        if not isinstance(path, str | PathLike | None) or path == "":
            raise InputError(
                "path must name one file, folder or pattern. For arrays, DataFrames and MNE's "
                "objects, use SequenceDataModule.from_arrays."
            )
        self.path = None if path is None else Path(path).expanduser()
        rule = SplitRule("recording", group_by, split_by, val_fraction, test_fraction, splits)
        super().__init__(self.path, rule, label_tasks, max_probe_windows, batch_size, seed)
        given = locals()
        self._options = ReadOptions(**{one.name: given[one.name] for one in fields(ReadOptions)})
        self.window, self.lag, self.stride = window, window if lag is None else lag, stride
        self.gap, self.clip, self.scale_by = window if gap is None else gap, clip, scale_by
        self.negatives_from, self.pretrain_on_all = negatives_from, pretrain_on_all
        self.noise, self.min_lag = noise, min_lag
        if noise != "auto" and not (isinstance(noise, Real) and 0 <= noise < inf):
            raise InputError(f'noise must be "auto" or a number from 0 up, but it is {noise!r}.')
        check_duration("min_lag", 1 if min_lag is None or min_lag == "auto" else min_lag)
        self._given_labels: Mapping[str, Any] = {}
        self._given_groups: Sequence[Any] | None = None
        for name in Lengths._fields:
            check_duration(name, getattr(self, name))
        require_positive(clip=1 if clip is None else clip, max_probe_windows=max_probe_windows)
        require_choice("scale_by", scale_by or "recording", ["recording"])
        require_choice("negatives_from", negatives_from or "group", ("recording", "group"))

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
        data = cls(label_columns=options.pop("label_columns", list(labels)), **options)
        data.raw, data._given_labels, data._given_groups = recordings, labels, groups
        if groups is not None:
            if data.rule.group_by is not None:
                raise InputError("Give groups or group_by, not both.")
            data.rule = replace(data.rule, group_by="groups")
        _ = data.source
        return data

    # What the recordings are. These read the files, and need no `setup`.

    @property
    def channel_names(self) -> list[str]:
        """The feature columns, in the order of a window's channels."""
        return list(self.source.facts["channels"].names)

    def samples_per_second(self) -> float | None:
        """The sampling rate, from the files, `sampling_rate` or a time column. None if unknown."""
        told = self.trained.get("sampling_rate") or self._options.sampling_rate
        return told or self.source.facts["rate"]

    @cached_property
    def lengths(self) -> Lengths:
        durations = {name: getattr(self, name) for name in Lengths._fields}
        is_timed = any(isinstance(duration, str) for duration in durations.values())
        rate = self.samples_per_second() if is_timed else None
        return Lengths(*(in_rows(name, duration, rate) for name, duration in durations.items()))

    def open(self, raw: Any, preparation: Mapping[str, Any], with_labels: bool) -> Source:
        if raw is None:
            raise InputError("Name a recording, or a folder of them, with --data.path or `path=`.")
        options, trained = self._options, None
        stated = preparation.get("stated", {}) | {"rate": preparation.get("sampling_rate")}
        if preparation:
            trained = Channels(preparation["features"], preparation["num_unnamed_columns"])
            if options.recording_columns is None:  # A state without them cut no table.
                columns = preparation.get("recording_columns", [])
                options = replace(options, recording_columns=columns)
        if grouped := preparation.get("group_by"):  # No window may span two values of its column.
            options = replace(options, group_by=[grouped, *as_list(options.group_by)])
        span = self._with_settings(dict(preparation) if with_labels else {}).get("event_span")
        marks = self._marks(preparation, with_labels)
        options = replace(options, event_span=span or None, missing_values=marks)
        labels = self._given_labels if with_labels else None
        source = read_recordings(raw, options, labels, trained, with_labels, stated)
        if with_labels or not preparation:
            add_hashes(source)
        if source.row_hashes is not None and self._given_groups is not None:
            source.owners = pd.DataFrame({"groups": _group_of_units(self._given_groups, source)})
        elif with_labels and isinstance(raw, Path):
            add_listed_owners(source, raw, self.rule)
        for message in _of_files(source, "warnings"):
            warn(self, message)
        return source

    def _marks(self, preparation: Mapping[str, Any], with_labels: bool) -> Any:
        """The `missing_values` to read by. Labels have a say in what a listed one means."""
        given, labels = self._options.missing_values, as_list(self._options.label_columns)
        trained = preparation.get("missing_values", given)
        if given is not None and (with_labels or given != trained):
            return given
        if with_labels and labels and not isinstance(trained, Mapping | None):
            return trained
        of_labels = trained if with_labels and isinstance(trained, Mapping) else {}
        of_labels = {name: of_labels[name] for name in labels if name in of_labels}
        return preparation.get("stated", {}).get("marks", {}) | of_labels or given

    def settings_to_keep(self) -> dict[str, Any]:
        return {"clip": self.clip} | {name: getattr(self._options, name) for name in _INHERITED}

    def read_labels(self) -> Labels:
        table, num_rows = self.source.labels, self.source.num_rows
        return encode_labels(table, num_rows, self.label_tasks, name_numbers=True)

    def label_variables(self) -> list[Variable]:
        """Events that nobody asked for are no label if a split has none."""
        if self._label_gap is None:
            return super().label_variables()
        if self._options.label_columns:
            raise InputError(f"{self._label_gap}, or leave it out of label_columns.")
        warn(self, f"{self._label_gap}.")
        return []

    @cached_property
    def _label_gap(self) -> str | None:
        variables, values = self.label_table
        for split in SPLITS if np.isnan(values).any() else ():
            middles = self.labelled_rows(split) + self.lengths.window // 2
            for column in np.flatnonzero(np.isnan(values[middles]).all(0)):
                return (
                    f"No window of the {split} split has a label {variables[column].name!r} at its "
                    "middle row, so no probe can be fitted. Split the data in another way, or "
                    "label more rows (for events, with event_span)"
                )
        return None

    # Scaling and windows

    def fit_preparation(self, training: pd.DataFrame) -> dict[str, Any]:
        centres, scales = _scalings(self.source, [training])[..., 0].tolist()
        return {
            "features": self.channel_names,
            "num_unnamed_columns": self.source.facts["channels"].num_unnamed,
            "centres": centres,
            "scales": scales,
            "clip": self.clip,
            "is_by_recording": self.scale_by is not None,
            "window": self.lengths.window,
            "sampling_rate": self.samples_per_second(),
            "recording_columns": self._options.recording_columns,
            "stated": self.source.facts["stated"],
        }

    def prepare_as(self, state: dict[str, Any]) -> None:
        """Use the columns and the scaling of training from now on, whatever the data."""
        check_format(state.get("format"), self.state_format, "The checkpoint's scaling")
        source = vars(self).get("source")
        super().prepare_as(state)
        if source and "source" not in vars(self) and self._was_read_as_in_training(source):
            source.facts.pop("signal", None)
            self.source = source  # Lightning loads the state after `setup` has read the files.
        require_as_trained(state, "window", self.lengths.window)
        if self.scale_by and not self.trained.get("is_by_recording"):
            raise InputError(
                "The checkpoint was trained with one scaling for all recordings. "
                "Set scale_by to None, or train again."
            )

    def record_training(self) -> None:
        before = self.state_in(self._history_of_model()).get("features", [])
        if before != self.channel_names and sorted(before) == sorted(self.channel_names):
            raise InputError(
                f"The model has learned these channels in another order: {listed(before)}. Name "
                "them in that order in feature_columns."
            )
        super().record_training()

    def _was_read_as_in_training(self, source: Source) -> bool:
        names = "features", "num_unnamed_columns", "sampling_rate", "recording_columns"
        found = [*source.facts["channels"], source.facts["rate"], self._options.recording_columns]
        is_alike = self.trained.get("stated") in (None, source.facts["stated"])
        for name in _INHERITED:
            is_alike &= self.trained.get(name) in (None, getattr(self._options, name))
        return is_alike and found == [self.trained.get(name, []) for name in names]

    def input_reader(self, source: Source) -> Reader:
        signal, window = self._signal(source), self.lengths.window
        if self._resident_tables() is None or source.row_hashes is None:
            return partial(signal.windows, window)
        rows = self.resident(signal, "rows", signal.num_rows, signal.rows)
        return partial(_windows, rows, window)

    def _signal(self, source: Source) -> Signal:
        if "signal" not in source.facts:
            self._warn_of_short_recordings(source)
            fitted, owners = self.preparation, None
            scalings = np.array([fitted["centres"], fitted["scales"]])[..., None]
            if fitted.get("is_by_recording"):
                sessions = pd.factorize(source.units["session"])[0].astype(np.int32)
                scalings = _scalings(source, [own for _, own in source.blocks().groupby(sessions)])
                owners = sessions.repeat(source.lengths)
            clip = self.clip or fitted.get("clip", USUAL_LIMIT)  # Older states were all clipped.
            source.facts["signal"] = Signal(source.facts["values"], scalings, owners, clip)
        return source.facts["signal"]

    def _warn_of_short_recordings(self, source: Source) -> None:
        window, span, units = self.lengths.window, self.lengths.span, source.units
        is_new = self._predicting or source.row_hashes is None
        fewest, longest = window if is_new else span, units.groupby("name")["length"].max()
        if len(short := longest.index[longest < fewest]) and longest.max() >= fewest:
            warn(self, f"Left out for having fewer than {fewest} rows: {listed(short)}.")
        sizes = units.groupby("session")["length"].sum()
        pieces = sizes.index[sizes.between(window, span - 1)]
        if is_new and len(pieces) and self.preparation.get("is_by_recording"):
            warn(
                self,
                f"Each recording is scaled by itself, and these have under {span:,} rows: "
                f"{listed(pieces)}. A piece gets other outputs than it would within its recording. "
                "Give whole recordings, or all trials in one array of [trials, channels, time].",
            )

    # Pairs

    def loader_source(self, split: Split) -> Pairs:
        if not (self.pretrain_on_all or self.negatives_from or self._views):
            return self.pair_source(split)  # Which a subclass may have replaced.
        blocks, pools = self.blocks(split), None
        if self.pretrain_on_all and split == "train":
            blocks = self.source.blocks(np.unique(pd.concat(map(self.blocks, SPLITS))["unit"]))
        if self.negatives_from:
            pools = np.sort(owners := pd.factorize(self._pool_names()[blocks["unit"]])[0])
            blocks = blocks.iloc[owners.argsort(kind="stable")]
        pairs = pairs_at_lag(read := self.input_reader(self.source), blocks, self.lengths)
        anchors = Starts(blocks, self.lengths.span, self.lengths.stride)
        if self._views:
            pairs.pairs = partial(self._views.pairs, read, anchors, split)
        if pools is not None:
            pairs.pools = [int(size) for size in np.bincount(pools, anchors.counts) if size]
        return pairs

    def _pool_names(self) -> np.ndarray:
        if self.negatives_from == "recording":
            return self.source.units["session"].to_numpy()
        if self.groups is None:
            raise InputError("negatives_from='group' needs group_by.")
        return self.groups.names

    @cached_property
    def _views(self) -> VariedViews | None:
        window, lag, min_lag = self.lengths.window, self.lengths.lag, self.min_lag
        noise = np.full(len(self.channel_names), self.noise)
        if "auto" in (self.noise, min_lag):
            steps = Starts(self.blocks("train"), 2)
            sample = self._signal(self.source).windows(2, steps[sampled_steps(len(steps))])
            suggested = suggested_variation(sample.numpy(), window, len(steps))
            noise = suggested.noise if self.noise == "auto" else noise
            min_lag = (1 if suggested.draws_lags else lag) if min_lag == "auto" else min_lag
        least = lag if min_lag is None else in_rows("min_lag", min_lag, self.samples_per_second())
        if least > lag:
            raise InputError(f"min_lag is {least:,} rows, and lag only {lag:,}. Lower min_lag.")
        is_varied = noise.any() or least < lag
        return VariedViews(range(least, lag + 1), noise, window) if is_varied else None

    def lag_with_unit(self) -> tuple[float, str]:
        """The lag in seconds where the sampling rate is known, and else in rows."""
        rate = self.samples_per_second()
        return (self.lengths.lag / rate, "s") if rate else (self.lengths.lag, "rows")

    def lags_in_window(self) -> float:
        return self.lengths.window / self.lengths.lag

    def at_lag_multiple(self, multiple: int) -> AtOtherLag | None:
        """The same splits with pairs so many lags apart. None if a split is too short for that."""
        lengths = self.lengths._replace(lag=multiple * self.lengths.lag)
        read = self.input_reader(self.source)
        pairs = {split: pairs_at_lag(read, self.blocks(split), lengths) for split in SPLITS}
        has_room = all(len(own) > max(lengths.window, NUM_BLOCKS) for own in pairs.values())
        return AtOtherLag(pairs, self.seed) if has_room else None

    # Trials

    def labelled_rows(self, split: Split) -> np.ndarray:
        """A sample still has a window of every trial."""
        rows, trials = super().labelled_rows(split), self.source.facts["trials"]
        if trials is None or len(rows) < (self.max_labelled or inf):
            return rows
        every = Starts(self.blocks(split), self.lengths.window, self.lengths.stride)[:]
        owners = trials[every + self.lengths.window // 2]
        missed = (owners >= 0) & ~np.isin(owners, trials[rows + self.lengths.window // 2])
        middles = pd.Series(every[missed]).groupby(owners[missed]).quantile(0.5, "nearest")
        return np.union1d(rows, middles.to_numpy(np.int64))

    def label_recordings(self, split: Split) -> list[str]:
        """The recording of each labelled window. The epochs of one file count as one."""
        sessions = self.source.units["session"].to_numpy()
        return sessions[self.source.units_of(self.labelled_rows(split))].tolist()

    def label_trials(self, split: Split) -> list[int]:
        """The event or epoch of each labelled window. Empty if the labels come from neither.

        A window that reaches out of its trial gets -1, unless the trial has no other kind.
        """
        if (trials := self.source.facts["trials"]) is None:
            return []
        rows, window = self.labelled_rows(split), self.lengths.window
        first, middle, last = (trials[rows + step] for step in (0, window // 2, window - 1))
        is_inside = (first == middle) & (last == middle)
        return np.where(is_inside | ~np.isin(middle, middle[is_inside]), middle, -1).tolist()

    # What a run says and records

    def describe(self) -> Iterator[str]:
        source, window, rate = self.source, self.lengths.window, self.samples_per_second()
        count, signal = source.units["name"].nunique(), self._signal(source)
        yield f"{source.title}: {source.num_rows:,} rows in {count:,} recording" + "s" * (count > 1)
        yield f"features: {listed(self.channel_names)}"
        if rate:
            yield f"sampling rate: {rate:g} Hz; a window is {window:,} rows, {window / rate:.4g} s"
        for role, part in (("time, left out", "time_columns"), ("not used", "unused_columns")):
            if names := _of_files(source, part):
                yield f"{role}: {listed(names)}"
        if not self._predicting and (views := self._views):
            lags = f"lags from {views.lags.start:,} to " if len(views.lags) > 1 else "a lag of "
            yield f"training views: {lags}{self.lengths.lag:,} rows; noise {views.noise.mean():.2g}"
        yield from _of_files(source, "notes")[:24]
        if signal.num_clipped:
            how = (
                f"clipped at {signal.clip:g}" if signal.clip else f"compressed beyond {USUAL_LIMIT}"
            )
            yield f"{how}: {signal.num_clipped:,} scaled values"

    def budget(self) -> dict[str, Any]:
        source, classes = self.source, self._classes()
        budget = super().budget() | {
            "feature_columns": self.channel_names,
            "label_columns": list(classes),
            "time_columns": _of_files(source, "time_columns"),
            "unused_columns": _of_files(source, "unused_columns"),
            "sampling_rate": self.samples_per_second(),
            "window": self.lengths.window,
            "lag": self.lengths.lag,
            "label_classes": classes,
            "unlabelled_rows": {name: int(source.labels[name].isna().sum()) for name in classes},
        }
        for split, blocks in zip(SPLITS, map(self.blocks, SPLITS), strict=True):
            budget[f"{split}_rows"] = len(Starts(blocks))
            budget[f"{split}_recordings"] = source.units["name"][blocks["unit"]].unique().tolist()
        return budget

    def _classes(self) -> dict[str, list[str]]:
        """The classes that occur, by label."""
        found = {}
        for index, variable in enumerate(self.label_variables()):
            names = dict(enumerate(variable.classes))
            numbers: np.ndarray = self.label_table.values[:, index] if names else np.empty(0)
            numbers = np.sort(pd.unique(numbers))
            found[variable.name] = [names.get(n, f"{n:g}") for n in numbers if not np.isnan(n)]
        return found

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the recordings again, since an open file cannot be copied."""
        return {name: value for name, value in vars(self).items() if name not in self._cached()}


def _windows(read: Reader, window: int, starts: np.ndarray) -> Tensor:
    rows = read((starts[:, None] + np.arange(window)).ravel())
    return rows.unflatten(0, (len(starts), window)).mT.contiguous()


def _of_files(source: Source, part: str) -> list[str]:
    return list(dict.fromkeys(text for f in source.facts["files"] for text in getattr(f, part)))


def _scalings(source: Source, parts: Sequence[pd.DataFrame]) -> np.ndarray:
    """`[2, channels, parts]`: each channel's centre and scale over each table of blocks."""
    rows = [Starts(blocks)[:] for blocks in parts]
    channels = map(source.facts["values"].channel, range(len(source.facts["channels"].names)))
    with np.errstate(over="ignore", invalid="ignore"):
        fitted = np.array([[centre_and_scale(values[own]) for own in rows] for values in channels])
    if not np.isfinite(fitted).all():
        raise InputError(f"{source.title} has values too large to scale. Divide them.")
    return fitted.transpose(2, 0, 1)


def _group_of_units(groups: Sequence[Any], source: Source) -> np.ndarray:
    """`groups` has one name for each recording that was given, or one for each epoch."""
    names, counts = np.ravel(groups).astype(str), [len(f.units) for f in source.facts["files"]]
    if len(names) == len(counts):
        return names.repeat(counts)
    epochs, distinct = pd.factorize(source.units["name"])
    if len(names) != len(distinct):
        other = f", or one for each of the {len(distinct):,} epochs" * (len(distinct) > len(counts))
        raise InputError(
            f"groups has {len(names):,} names. Give one for each of the {len(counts):,} "
            f"recordings{other}."
        )
    return names[epochs]
