"""Labelled splits for a callback, from its own loaders or from the DataModule."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor

from lightning_atlas.contracts import (
    EpisodicData,
    GroupedData,
    HasUnits,
    LabelledData,
    Split,
    Variable,
)
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.loaders import (
    SplitLoaders,
    datamodule_of,
    inputs_and_labels,
    undisturbed,
)
from lightning_atlas.probing.jackknife import Units
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.randomness import run_seed, seeded

Task = Literal["classification", "regression"]


class LabelledSplits(SplitLoaders):
    """The loaders that a callback was given or, without any, the DataModule's labelled splits."""

    def __init__(self, *train_val_test: Iterable[Any] | None, task: Task) -> None:
        require_choice("task", task, get_args(Task))
        super().__init__(*train_val_test)
        self.task = task
        self.data: Any = None
        """A DataModule to read in place of the trainer's."""
        if self.loaders and not {"train", "val"} <= set(self.loaders):
            raise InputError("Pass both train_loader and val_loader, or no loader at all.")

    def batches(self, trainer: Trainer, split: Split) -> Iterable[Any]:
        data = self.data or datamodule_of(trainer)
        batches = self.loaders[split] if self.loaders else data.labelled_batches(split)
        return undisturbed(batches, split)

    def first_batch(self, trainer: Trainer, split: Split) -> tuple[Tensor, Tensor]:
        with seeded(run_seed()):
            for batch in self.batches(trainer, split):
                return inputs_and_labels(batch)
        raise InputError(f"The labelled {split} split is empty. Give it at least one sample.")

    def groups(self, trainer: Trainer, split: Split) -> dict[str, list[int]]:
        """The rows of each group, such as a subject. Empty for data without groups."""
        data = self.data or datamodule_of(trainer)
        rows: dict[str, list[int]] = {}
        if isinstance(data, GroupedData) and not self.loaders:
            for row, group in enumerate(data.label_groups(split)):
                rows.setdefault(str(group), []).append(row)
        return rows

    def episodes(self, trainer: Trainer, split: Split) -> list[int]:
        """The episode of each row. Empty for data without episodes."""
        data = self.data or datamodule_of(trainer)
        if isinstance(data, EpisodicData) and not self.loaders:
            return list(map(int, data.label_episodes(split)))
        return []

    def units(
        self, trainer: Trainer, split: Split, rows: Sequence[int], total: int | None
    ) -> Units | None:
        """The independent parts of these `rows` of a split that has `total`, if that is known.

        Rows of unknown origin may be a recording, so they are cut into contiguous blocks.
        """
        data = None if self.loaders else self.data or datamodule_of(trainer)
        names: Sequence[Any]
        if isinstance(data, HasUnits):
            kind, names = data.label_units(split)
        elif isinstance(data, GroupedData) and len(names := data.label_groups(split)):
            kind = "groups"
        elif names := self.episodes(trainer, split):
            kind = "episodes"
        elif getattr(data, "independent_rows", False):
            return Units.of("rows", rows)
        else:
            return Units.blocks(len(rows))
        # A subclass may have replaced `labelled_batches` alone.
        fits = len(names) > rows[-1] if total is None else len(names) == total
        return Units.of(kind, np.asarray(names)[rows]) if fits else None

    def variables(self, trainer: Trainer) -> list[Variable]:
        """One for each label column. Empty without labels."""
        if not self.loaders:
            data = datamodule_of(trainer)
            return list(data.label_variables()) if isinstance(data, LabelledData) else []
        _, labels = self.first_batch(trainer, "train")
        variables = [Variable(f"label_{i}", task=self.task) for i in range(labels.shape[1])]
        _check_labels(labels, variables)
        return variables


def encode(subject: Subject, batches: Iterable[Any], variables: list[Variable]) -> Labelled:
    """Checked features and labels on the subject's device. The processes split the work."""
    with seeded(run_seed()):  # A loader that shuffles gives the same order every time.
        features, labels = subject.encode_labelled(batches)
    labels = labels[:, None] if labels.ndim == 1 else labels
    _check_labels(labels, variables)
    if not all(extreme.isfinite() for extreme in features.aminmax()):
        raise InputError(
            "The features are not all finite, so they cannot be measured. Check the inputs for "
            "NaN, or lower the learning rate."
        )
    labels = labels if labels.is_floating_point() else labels.long()
    return Labelled(features.to(subject.device), labels.to(subject.device))


def _check_labels(labels: Tensor, variables: list[Variable]) -> None:
    if labels.shape[1] != len(variables):
        raise InputError(
            f"A split has {labels.shape[1]} label columns for {len(variables)} variables. "
            "Give every split one column for each variable."
        )
    if not labels.is_floating_point():
        return
    for column, variable in zip(labels.T, variables, strict=True):
        if not column.isfinite().all():
            raise InputError(f"The labels of {variable.name} are not all finite. Drop those rows.")
        if variable.task == "classification" and not torch.equal(column, column.round()):
            raise InputError(
                f"The labels of {variable.name} are not whole numbers, so they are not classes. "
                'Use task="regression".'
            )
