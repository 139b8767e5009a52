"""All that a DataModule of stored data offers, written once over a `Source`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split, Variable
from lightning_atlas.data.groups import Groups, find_groups
from lightning_atlas.data.history.hashes import fingerprint
from lightning_atlas.data.history.held_out import HeldOut
from lightning_atlas.data.history.preparing import PreparingDataModule
from lightning_atlas.data.history.record import Entry
from lightning_atlas.data.labels import Labels, Task, encode_labels, require_distinct_spellings
from lightning_atlas.data.names import listed
from lightning_atlas.data.sampling import Batches, Draw, PairLoader, Pairs
from lightning_atlas.data.source import Lengths, Source, Starts, at_most
from lightning_atlas.data.splits import SPLITS, Plan, SplitRule
from lightning_atlas.errors import InputError, require_choice, show, warn
from lightning_atlas.gpu.resident import Reader
from lightning_atlas.probing.jackknife import BLOCKS, FEWEST_UNITS, NUM_BLOCKS, Units

T = TypeVar("T")

_WINDOWS_A_BLOCK = 4  # The least, so that few of a block's windows share rows with the next.


def pairs_at_lag(read: Reader, blocks: pd.DataFrame, lengths: Lengths) -> Pairs:
    """Every pair of inputs that lies within one of the blocks."""
    anchors = Starts(blocks, lengths.span, lengths.stride)
    return Pairs(len(anchors), partial(_read_pairs, read, anchors, lengths.lag), random_views=False)


def _read_pairs(read: Reader, anchors: Starts, lag: int, draw: Draw) -> PairBatch:
    """Both views come from one read, which on a GPU halves the launches."""
    rows = anchors[draw.indices[draw.share]]
    return PairBatch(*read(np.concatenate([rows, rows + lag])).tensor_split(2))


class SourceDataModule(PreparingDataModule):
    """A kind of data defines `open`, and how its rows become inputs if they are not already.

    Args:
        raw: What `open` is given for training: a path, or Python objects.
        rule: How units are split.
        label_tasks: "classification" or "regression", by label.
        max_labelled: The most labelled rows of each split. None takes all.
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch, but not the splits.
    """

    kind = "rows"
    """What the rows are called. Only records of the same kind are compared."""
    pretrain_on_all: bool | None = None

    def __init__(
        self,
        raw: Any,
        rule: SplitRule,
        label_tasks: Mapping[str, Task] | None,
        max_labelled: int | None,
        batch_size: int,
        seed: int | None,
    ) -> None:
        super().__init__(batch_size, seed)
        self.raw, self.rule, self.max_labelled = raw, rule, max_labelled
        self.label_tasks = dict(label_tasks or {})
        for task in self.label_tasks.values():
            require_choice("A value of label_tasks", task, ("classification", "regression"))
        self.trained = {}
        self._predicting = self._is_provisional = self._announced = False

    # What a kind of data defines

    @abstractmethod
    def open(self, raw: Any, preparation: Mapping[str, Any], with_labels: bool) -> Source:
        """Training, `predict` and raw inputs all come through here.

        `preparation` is that of training, and empty if it has yet to be fitted.
        """

    def fit_preparation(self, training: pd.DataFrame) -> dict[str, Any]:
        """Plain values that inputs depend on, such as ranges, from these blocks of `source`."""
        return {}

    def input_reader(self, source: Source) -> Reader:
        """A function from the first rows of some inputs to those inputs."""
        return self.row_reader(source)

    @property
    def lengths(self) -> Lengths:
        return Lengths()

    def read_labels(self) -> Labels:
        return encode_labels(self.source.labels, self.source.num_rows, self.label_tasks)

    def plan_splits(self) -> Plan:
        """The splits that the settings give. The order of the blocks is that of the items."""
        if self.groups is None:
            labels = [variable.name for variable in self.label_table.variables]
            self.rule.refuse_suggested_columns(self.source, labels)
        return self.rule.plan(self.source, self.groups, self.lengths, self.label_table)

    def describe(self) -> Iterable[str]:
        """Lines that `setup` prints once, so that nothing is used or dropped silently."""
        return ()

    # What is worked out once

    @cached_property
    def source(self) -> Source:
        self._is_provisional = self._predicting
        source = self.open(self.raw, self.trained, not self._predicting)
        source.path = self.raw if isinstance(self.raw, Path) else None
        return source

    @cached_property
    def groups(self) -> Groups | None:
        is_wanted = self.rule.group_by or self.rule.split_by in (None, "group")
        return find_groups(self.source, self.rule.group_by) if is_wanted else None

    @cached_property
    def label_table(self) -> Labels:
        title = self.source.title
        try:
            labels = self.read_labels()
            for variable in labels.variables:
                if variable.name not in self.label_tasks:
                    require_distinct_spellings(variable)
        except InputError as error:
            raise InputError(f"{title}: {error}") from None
        return labels

    @cached_property
    def plan(self) -> Plan:
        return self.plan_splits()

    @cached_property
    def preparation(self) -> dict[str, Any]:
        """Fitted once, on the training split, and from then on taken from the checkpoint."""
        if self.trained:
            return self.trained
        try:
            training = self.blocks("train")
        except InputError:
            if not self._predicting:
                raise
            # Lightning predicts a batch before it loads the checkpoint. A short file has no splits.
            training, self._is_provisional = self.source.blocks(), True
        return self.fit_preparation(training)

    @property
    def centres_inputs(self) -> bool:
        """Whether inputs depend on the training data's statistics, beyond its range of pixels."""
        return any(self.preparation.get(name) for name in ("centre", "centres"))

    def blocks(self, split: Split) -> pd.DataFrame:
        """A split's rows, as a table of `unit`, `start` and `stop`."""
        require_choice("split", split, SPLITS)
        return self._verdict().by_split[split]

    def row_reader(self, source: Source) -> Reader:
        """`source.read`, from the device if `FastPath` keeps the rows there."""
        if source is not vars(self).get("source") or self._predicting:
            return source.read
        return self.resident(source, self.kind, source.num_rows, source.read)

    def setup(self, stage: str | None = None) -> None:
        """Read and check everything, and say once what is used."""
        super().setup(stage)
        self._predicting = stage == "predict"
        if not self._predicting and self._is_provisional:
            self._forget()
        lines = list(self.describe())
        if not self._predicting and lines:
            lines += self._describe_labels()
            sizes = (f"{len(Starts(self.blocks(split))):,} {split}" for split in SPLITS)
            lines.append(f"split by {self.plan.by}: {', '.join(sizes)} rows")
            lines += [f"{s} groups: {listed(own)}" for s, own in self._split_groups().items()]
        if lines and not self._announced and (self.trainer is None or self.trainer.is_global_zero):
            show("\n  ".join(lines))
        self._announced = True

    # Batches

    def pair_source(self, split: Split) -> Pairs:
        return pairs_at_lag(self.input_reader(self.source), self.blocks(split), self.lengths)

    def label_variables(self) -> list[Variable]:
        return list(self.label_table.variables)

    def labelled_rows(self, split: Split) -> np.ndarray:
        """The first rows of the inputs whose middle row has any label."""
        rows = Starts(self.blocks(split), self.lengths.window, self.lengths.stride)[:]
        is_labelled = self.label_table.any_present()[rows + self.lengths.window // 2]
        return at_most(rows[is_labelled], self.max_labelled)

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        """`(inputs, labels [batch, variables])`. A label that a row lacks is `NO_LABEL`."""
        rows, read = self.labelled_rows(split), self.input_reader(self.source)
        labels, middles = self.label_table, rows + self.lengths.window // 2

        def make(start: int, stop: int) -> tuple[Tensor, Tensor]:
            return read(rows[start:stop]), labels.of_rows(middles[start:stop])

        return Batches(len(rows), self.measuring_batch_size, make)

    def label_groups(self, split: Split) -> list[str]:
        """The group of each row of `labelled_batches(split)`. Empty when there are no groups."""
        if self.groups is None:
            return []
        return self.groups.names[self.source.units_of(self.labelled_rows(split))].tolist()

    def label_units(self, split: Split) -> tuple[str, list[Any]]:
        """What standard errors take as independent, and the one that each labelled row is in.

        That is groups, or else units. A few that were also trained on are cut into blocks.
        """
        return self._independent_units(self.labelled_rows(split))

    def pair_units(self, split: Split, sizes: Sequence[int]) -> tuple[str, list[Any]]:
        """The same for `pair_batches` of these sizes, from each of as many parts."""
        source = self.pair_source(split)
        anchors = Starts(self.blocks(split), self.lengths.span, self.lengths.stride)
        if not 0 < len(anchors) == len(source):  # A subclass has other pairs.
            return BLOCKS, []
        parts = (self._measured(source, split, n, (i, len(sizes))) for i, n in enumerate(sizes))
        items = [shuffle.take(0, count) for shuffle, count in parts if count]
        return self._independent_units(anchors[np.concatenate(items)])

    def _independent_units(self, rows: np.ndarray) -> tuple[str, list[Any]]:
        trained = self.blocks("train")["unit"].to_numpy()
        candidates = {"groups": self.groups.names} if self.groups else {}
        candidates[f"{self.rule.noun}s"] = pd.factorize(self.source.units["name"])[0]
        for noun, names in candidates.items():
            units = names[self.source.units_of(rows)].tolist()
            if len(set(units)) >= FEWEST_UNITS or set(units) - set(names[trained]):
                return noun, units
        room = len(np.unique(rows // self.lengths.window)) // _WINDOWS_A_BLOCK
        return BLOCKS, Units.blocks(len(rows), min(room, NUM_BLOCKS)).parts.tolist()

    def prediction_batches(self) -> Batches[tuple[Any, ...]]:
        """Every input in order, with the name of its unit and its middle row there, from 0."""
        return self.located_batches(self.source, self.source.blocks())

    def predict_dataloader(self) -> Batches[tuple[Any, ...]]:
        self._follow_model()
        return self._with_own_scaling(self.prediction_batches())

    def train_dataloader(self) -> PairLoader:
        loader = super().train_dataloader()
        if not self._running_trainer():  # One that gets only the loader learns the rest from it.
            vars(loader)["history_entry"] = self._own_entry()
        return loader

    def _held_out_loader(self, split: Split) -> PairLoader:
        return self._with_own_scaling(super()._held_out_loader(split))

    def _with_own_scaling(self, loader: T) -> T:
        """Marks a loader that could not follow a model, so that the model can refuse it."""
        is_own = not (self._running_trainer() or self._loaded_by == "user")
        used = self._in_use()
        if is_own and used and self.centres_inputs and not used.get("is_by_recording"):
            vars(loader)["history_entry"] = self._with_preparation({})
        return loader

    def raw_batches(self, raw: Any) -> Batches[Tensor]:
        """The inputs for new data, read and prepared as the training data was."""
        source = self.open(raw, self.preparation, with_labels=False)
        located = self.located_batches(source, source.blocks())
        return Batches(len(located), 1, lambda index, _: located[index][0])

    def located_batches(self, source: Source, blocks: pd.DataFrame) -> Batches[tuple[Any, ...]]:
        window, read = self.lengths.window, self.input_reader(source)
        if not len(starts := Starts(blocks, window, self.lengths.stride)):
            raise InputError(f"{source.title}: nothing has the {window:,} rows of one window.")

        def make(start: int, stop: int) -> tuple[Any, ...]:
            return read(starts[start:stop]), *source.locate(starts[start:stop] + window // 2)

        return Batches(len(starts), self.measuring_batch_size, make)

    # What a run records

    def budget(self) -> dict[str, Any]:
        keys, verdict = self.source.units["key"].to_numpy(np.int64), self._verdict()
        labels, bare = self.label_table.values, fingerprint(np.sort(keys))  # Class folders reorder.
        budget = super().budget() | {
            "title": self.source.title,
            "held_out": self._held_out(),
            "fingerprint": fingerprint(keys, labels) if labels.size else bare,
            "fingerprint_without_labels": bare,
            "split_by": self.plan.by,
        }
        budget |= {f"{split}_groups": own for split, own in self._split_groups().items()}
        return budget | ({"not_held_out": verdict.pretrained} if verdict.pretrained else {})

    def _describe_labels(self) -> Iterator[str]:
        kinds, lacking = [], []
        for index, variable in enumerate(self.label_variables()):
            column = pd.Series(self.label_table.values[:, index], copy=False)
            kind = variable.task if variable.task == "regression" else f"{column.nunique()} classes"
            kinds.append(f"{variable.name} ({kind})")
            if count := column.isna().sum():
                lacking.append(f"no {variable.name} in {count:,} rows")
        if kinds:
            yield f"label{'s' * (len(kinds) > 1)}: {listed(kinds)}"
        if lacking:
            yield f"{listed(lacking)}: trained on, and left out of that label's probe"

    @cached_property
    def _verdicts(self) -> dict[object, HeldOut]:
        return {}

    def _verdict(self) -> HeldOut:
        history = [] if self._predicting else self._earlier_history()
        scores_test = self._trainer_fn() != "validate"
        trains_on_all = bool(self.pretrain_on_all and self._is_trained_on)
        question = scores_test, trains_on_all, *(entry["id"] for entry in history)
        if question not in self._verdicts:
            settings = self.plan, self.groups, self.lengths.span, trains_on_all
            verdict = HeldOut(self.source, self.kind, *settings)
            verdict.keep_history(history, scores_test)
            verdict.leave_out_copies()
            self._verdicts[question] = verdict
        for message in self._verdicts[question].warnings:
            warn(self, message)
        return self._verdicts[question]

    def _own_entry(self) -> Entry:
        return self._with_preparation(self._verdict().entry)

    def _split_groups(self) -> dict[Split, list[str]]:
        if (groups := self.groups) is None:
            return {}
        return {s: pd.unique(groups.names[self.blocks(s)["unit"]]).tolist() for s in SPLITS}

    def _held_out(self) -> str:
        """The largest thing that the training split shares with no other."""
        units, blocks = self.source.units, self._verdict().blocks
        candidates = [(self.groups.noun, self.groups.names)] if self.groups else []
        parts = "epochs" if self.kind == "rows" else self.kind
        candidates += [(f"{self.rule.noun}s", units["session"]), (parts, units["name"])]
        is_training = (blocks["split"] == "train").to_numpy()
        for noun, names in candidates:
            owners = np.asarray(names)[blocks["unit"]]
            if set(owners[is_training]).isdisjoint(owners[~is_training]):
                return noun
        return "time"
