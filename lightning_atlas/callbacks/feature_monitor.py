"""Effective rank and k-nearest-neighbour accuracy: two measures that need no fitting."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.utilities.data import sized_len
from torch import Tensor

from lightning_atlas.callbacks.base import Measurement, Metrics, Subject, prefixed
from lightning_atlas.contracts import PairData, Split, Variable
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.evaluation.labelled_splits import LabelledSplits, Task, encode
from lightning_atlas.evaluation.loaders import datamodule_of, inputs_and_labels, undisturbed
from lightning_atlas.evaluation.measurement import SPLIT_TITLES, require_own_name
from lightning_atlas.evaluation.probe_fits import report_label_doubts
from lightning_atlas.evaluation.samples import Sample, only_the_start
from lightning_atlas.probing.labels import require_labels
from lightning_atlas.probing.neighbours import knn_accuracy
from lightning_atlas.probing.rank import effective_rank
from lightning_atlas.probing.readout import Labelled

_FEWEST_ROWS_A_BATCH = 5  # Below this, rounding each batch's share would favour some batches.


class FeatureMonitor(Measurement):
    """Logs `effective_rank` and, given class labels, `knn/accuracy`. See docs/reference/probes.md.

    Args:
        num_neighbours: How many neighbours vote.
        bank_size: The most training samples to look for neighbours among.
        num_samples: The most held-out samples to measure. The effective rank cannot exceed it.
        train_loader: `(inputs, labels)` batches for the bank, in place of the DataModule's.
        val_loader: The validation split that goes with `train_loader`.
        test_loader: The test split that goes with `train_loader`.
        task: What the loaders' labels are. A DataModule states each label's task itself.
        name: Goes in front of this monitor's metrics, to tell several monitors apart.
        ignore_label: The label that means "unlabelled". Such rows neither vote nor are scored.
    """

    def __init__(
        self,
        num_neighbours: int = 20,
        bank_size: int = 5000,
        num_samples: int = 2000,
        train_loader: Iterable[Any] | None = None,
        val_loader: Iterable[Any] | None = None,
        test_loader: Iterable[Any] | None = None,
        task: Task = "classification",
        name: str | None = None,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__()
        require_at_least(1, num_neighbours=num_neighbours, num_samples=num_samples)
        require_at_least(num_neighbours, bank_size=bank_size)
        self.num_neighbours = num_neighbours
        self.name, self.ignore_label = name, ignore_label
        self.bank_size = bank_size
        self.num_samples = num_samples
        self._splits = LabelledSplits(train_loader, val_loader, test_loader, task=task)
        self._variables: list[Variable] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "predict":
            return
        require_own_name(self, trainer, FeatureMonitor)
        self._variables = self._splits.variables(trainer)
        if not self._variables and not isinstance(datamodule_of(trainer), PairData):
            raise InputError(
                "FeatureMonitor found no inputs. Pass it train_loader and val_loader, or use a "
                "DataModule with labelled_batches or pair_batches."
            )

    def _measures_the_datamodule(self) -> bool:
        return not self._splits.loaders

    def measure(self, subject: Subject, split: Split) -> Metrics:
        if self._splits.lacks(split):
            self.warn("FeatureMonitor has no test scores. Pass it a test_loader.")
            return {}
        control = self.control(subject, split, lambda model: self._metrics(model, split))
        return self._metrics(subject, split) | prefixed("untrained", control)

    def _metrics(self, subject: Subject, split: Split) -> Metrics:
        held_out, rows = self._encode(subject, split, self.num_samples)
        metrics = {"effective_rank": effective_rank(held_out.features)}
        columns = [i for i, label in enumerate(self._variables) if label.task == "classification"]
        if columns:
            variables = [self._variables[column] for column in columns]
            bank = self._encode(subject, "train", self.bank_size)[0].columns(columns)
            queries, ignored = held_out.columns(columns), self.ignore_label
            labels: dict[Split, Tensor] = {"train": bank.labels, split: queries.labels}
            for part, found in labels.items():
                require_labels(found, part, variables, ignored)
            if not subject.is_control:
                is_sample = len(bank.labels) >= self.bank_size
                remark = " Only `bank_size` training rows were read." if is_sample else ""
                report_label_doubts(
                    self, subject.trainer, self._splits, labels, variables, ignored, remark
                )
            units = self._splits.units(subject.trainer, split, rows, None)
            metrics["knn/accuracy"] = knn_accuracy(
                bank, queries, variables, self.num_neighbours, ignored, units
            )
        return prefixed(self.name, metrics)

    def _encode(self, subject: Subject, split: Split, limit: int) -> tuple[Labelled, list[int]]:
        """A sample of the split and, if it is labelled, the positions of its rows."""
        rows: list[int] = []
        if self._variables:
            batches = self._sample(self._splits.batches(subject.trainer, split), split, limit, rows)
        else:
            pairs = undisturbed(datamodule_of(subject.trainer).pair_batches(split, limit), split)
            batches = ((anchor, torch.empty(len(anchor), 0)) for anchor, _ in pairs)
        return encode(subject, batches, self._variables), rows

    def _sample(
        self, batches: Iterable[Any], split: Split, limit: int, taken: list[int]
    ) -> Iterator[Any]:
        count = sized_len(batches)
        if count is not None and limit >= _FEWEST_ROWS_A_BATCH * count:
            yield from _thinned(batches, count, limit, taken)
            return
        argument = "bank_size" if split == "train" else "num_samples"
        message = f"{SPLIT_TITLES[split]}: {only_the_start('FeatureMonitor', argument, limit)}"
        sample = Sample(batches, split, limit, inputs_and_labels, partial(self.warn, message))
        yield from (rows for _, rows in sample)
        taken += sample.rows


def _thinned(
    batches: Iterable[Any], remaining: int, limit: int, taken: list[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Up to `limit` rows, equally many from each of the `remaining` batches, in one pass.

    Their positions are added to `taken`.
    """
    start = 0
    for batch in batches:
        inputs, labels = inputs_and_labels(batch)
        generator = torch.Generator().manual_seed(remaining)
        share = round(limit / max(remaining, 1))
        rows = torch.randperm(len(inputs), generator=generator)[:share].sort().values
        limit, remaining = limit - len(rows), max(remaining - 1, 0)
        taken += (start + rows).tolist()
        start += len(inputs)
        if len(rows):
            yield inputs[rows], labels[rows]
        if limit == 0:
            return
