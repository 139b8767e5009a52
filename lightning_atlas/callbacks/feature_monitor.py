"""Effective rank and k-nearest-neighbour accuracy: two measures that need no solver."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning import LightningModule, Trainer

from lightning_atlas.callbacks.base.fitted import refitted
from lightning_atlas.callbacks.base.outcome import Outcome
from lightning_atlas.callbacks.base.training_data import RememberingMeasurement
from lightning_atlas.callbacks.linear_probe import LinearProbe
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError, require_counts
from lightning_atlas.evaluation.label_notes import label_findings
from lightning_atlas.evaluation.splits import Splits, Task, labelled_loaders
from lightning_atlas.evaluation.view import View
from lightning_atlas.probing.neighbours import knn_accuracy
from lightning_atlas.probing.rank import effective_rank
from lightning_atlas.results import Score

_HALF_PRECISIONS = {"bf16": torch.bfloat16, "16": torch.float16}


class FeatureMonitor(RememberingMeasurement):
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
        baseline: Score principal components of the inputs too, as `baseline/...`.
    """

    _is_refit = False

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
        baseline: bool = True,
    ) -> None:
        loaders = labelled_loaders(task, train_loader, val_loader, test_loader)
        super().__init__(name, loaders, task, ignore_label, baseline=baseline)
        require_counts(1, num_neighbours=num_neighbours, num_samples=num_samples)
        require_counts(num_neighbours, bank_size=bank_size)
        self.num_neighbours, self.bank_size = num_neighbours, bank_size
        self.num_samples = num_samples

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        if not (self.data.variables or self.data.has_pairs):
            raise InputError(
                "FeatureMonitor found no inputs. Pass it train_loader and val_loader, or use a "
                "DataModule with labelled_batches or pair_batches."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.data.check_labels()
        super().on_fit_start(trainer, pl_module)

    def assess(self, view: View, split: Split) -> Outcome:
        data, found = view.data, Outcome()
        if data.variables:
            held_out, rows = view.sample(split, self.num_samples)
        features = held_out.features if data.variables else view.inputs(split, self.num_samples)
        meaning = "How many directions the features use."
        halves = {} if view.subject.is_baseline else _HALF_PRECISIONS
        precision = view.subject.trainer.precision.partition("-")[0]
        rank = effective_rank(features, halves.get(precision, torch.float32))
        found.scores[self._named("effective_rank")] = Score(rank, meaning, None, 65)

        if columns := [i for i, v in enumerate(data.variables) if v.task == "classification"]:
            bank = view.sample("train", self.bank_size)[0]
            labels = {"train": bank.labels, split: held_out.labels}
            found.add(label_findings("FeatureMonitor", labels, data))
            accuracy = knn_accuracy(
                bank.columns(columns),
                held_out.columns(columns),
                [data.variables[column] for column in columns],
                self.num_neighbours,
                data.ignore_label,
                data.units(split, rows),
            )
            score = Score(accuracy, "A vote of the nearest rows.", True, 25)
            votes = Outcome({self._named("knn/accuracy"): score})
            if not view.subject.is_control:
                self._is_refit = self._is_of_other_data(view)
            found.add(refitted(votes) if self._is_refit else votes)
        return found

    def identity(self, data: Splits) -> str:
        if data.variables:
            data.refuse_endless("train", self.bank_size)
            data.refuse_endless("val", self.num_samples)
        return data.labelled_identity()

    def _is_of_other_data(self, view: View) -> bool:
        """A probe of the same rows also knows what was saved without a fit, as `Pretrained` is."""
        trainer = view.subject.trainer
        for probe in callbacks_of(trainer, LinearProbe):
            if probe.data.key == view.data.key and (trainer.testing or probe.at_validation):
                return probe.fits(View(view.subject, probe.data)).is_other_data
        return self.is_other_data(view, self.training_identity(trainer))
