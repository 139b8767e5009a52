"""Labelled splits for a callback, from its own loaders or from the DataModule."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from lightning import Trainer
from torch import Tensor

from lightning_atlas.contracts import LabelledData, Split, Variable, inputs_of
from lightning_atlas.errors import InputError, require_choice
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.loaders import check_loader, undisturbed
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.randomness import run_seed, seeded

Task = Literal["classification", "regression"]


def inputs_and_labels(batch: Any) -> tuple[Tensor, Tensor]:
    """Read `(inputs, labels, ...)`, giving the labels the shape `[batch, variables]`."""
    inputs = inputs_of(batch)
    labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    if not isinstance(labels, Tensor) or labels.ndim not in (1, 2) or len(labels) != len(inputs):
        raise InputError(
            "A labelled batch must be (inputs, labels), where labels is a tensor of shape [batch] "
            "or [batch, variables]. Make the loader yield that."
        )
    return inputs, labels[:, None] if labels.ndim == 1 else labels


def count_batches(batches: Any) -> int:
    """The number of batches, or 0 for a stream that cannot say."""
    try:
        return len(batches)
    except TypeError:
        return 0


def datamodule_of(trainer: Trainer) -> object:
    return getattr(trainer, "datamodule", None)


class LabelledSplits:
    """The loaders that a callback was given or, without any, the DataModule's labelled splits."""

    def __init__(self, loaders: Mapping[Split, Iterable[Any] | None], task: Task) -> None:
        require_choice("task", task, ("classification", "regression"))
        self.task = task
        self.loaders = {split: own for split, own in loaders.items() if own is not None}
        if self.loaders and not {"train", "val"} <= set(self.loaders):
            raise InputError("Pass both train_loader and val_loader, or no loader at all.")
        for split, loader in self.loaders.items():
            check_loader(f"{split}_loader", loader)

    def exist(self, trainer: Trainer) -> bool:
        return bool(self.loaders) or isinstance(datamodule_of(trainer), LabelledData)

    def lack(self, split: Split) -> bool:
        """Whether loaders were given, but none for this split."""
        return bool(self.loaders) and split not in self.loaders

    def batches(self, trainer: Trainer, split: Split) -> Iterable[Any]:
        data: Any = datamodule_of(trainer)
        batches = self.loaders[split] if self.loaders else data.labelled_batches(split)
        return undisturbed(batches, split)

    def first_batch(self, trainer: Trainer, split: Split) -> tuple[Tensor, Tensor]:
        with seeded(run_seed()):
            for batch in self.batches(trainer, split):
                return inputs_and_labels(batch)
        raise InputError(f"The labelled {split} split is empty. Give it at least one sample.")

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
