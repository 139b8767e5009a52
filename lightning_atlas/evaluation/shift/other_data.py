"""The labelled inputs and the pairs of a second data set, from its loaders or its DataModule."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from lightning import LightningDataModule, Trainer
from torch import Tensor

from lightning_atlas.contracts import LabelledData, PairData, Split, Variable, as_pair, inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.labelled_splits import LabelledSplits
from lightning_atlas.evaluation.loaders import (
    SplitLoaders,
    datamodule_of,
    inputs_and_labels,
    one_pass,
)
from lightning_atlas.evaluation.pairs import PairSupply


class OtherData(SplitLoaders):
    """A loader's batches are `x`, `(x, labels)`, `(x1, x2)` or `((x1, x2), labels)`."""

    def __init__(self, data: LightningDataModule | None, *train_val_test: Any) -> None:
        super().__init__(*train_val_test)
        has_held_out = bool(self.loaders.keys() - {"train"})
        if not (has_held_out if data is None else not self.loaders):
            raise InputError(
                "DistributionShift needs the other data: either `data`, or a test_loader with a "
                "train_loader and a val_loader if you have them."
            )
        self.data: Any = data

    def set_up(self, trainer: Trainer) -> None:
        """Read the data, and see what it offers."""
        if self.data is None:
            kinds = {_kind(loader, split) for split, loader in self.loaders.items()}
            if len(kinds) > 1:
                raise InputError(
                    "DistributionShift's loaders yield different kinds of batch. Make them all "
                    "yield (x, labels), (x1, x2) or ((x1, x2), labels), or use two callbacks."
                )
            self.has_pairs, self.has_labels = kinds.pop()
            return
        if trainer.local_rank == 0:
            self.data.prepare_data()
        trainer.strategy.barrier()
        self.data.setup("test")
        self.has_pairs = isinstance(self.data, PairData)
        self.has_labels = isinstance(self.data, LabelledData) and bool(self.data.label_variables())
        if not (self.has_pairs or self.has_labels):
            raise InputError(
                f"DistributionShift found no pairs or labels in {type(self.data).__name__}. Pass "
                "its loaders as train_loader, val_loader and test_loader."
            )

    def follow(self, trainer: Trainer) -> None:
        """Take over the training data's scaling, and its record of what may not be held out."""
        original = datamodule_of(trainer)
        if self.data is not None and type(original) is type(self.data):
            self.data.load_state_dict(original.state_dict())

    def has(self, *splits: Split) -> bool:
        return not any(map(self.lacks, splits))

    def labelled(self, original: list[Variable]) -> tuple[LabelledSplits, list[Variable]]:
        """Loaders have the original data's variables, and number the classes as it does."""
        splits = LabelledSplits(None, None, None, task="classification")
        splits.loaders, splits.data = self.loaders, self.data
        return splits, original if self.data is None else list(self.data.label_variables())

    def pairs(self, scored: Split) -> PairSupply:
        """Without a training split, the scored one stands in. A lone input is its own positive."""
        supply = PairSupply(None, None, None)
        supply.data = self.data
        if self.loaders:
            supply.loaders = {"train": self.loaders[scored]} | self.loaders
            supply.read = as_pair if self.has_pairs else _twice
        return supply


def _twice(batch: Any) -> tuple[Tensor, Tensor]:
    return inputs_of(batch), inputs_of(batch)


def _kind(loader: Iterable[Any], split: Split) -> tuple[bool, bool]:
    """Whether the batches hold pairs, and whether they hold labels."""
    batch = next(one_pass(loader, split), None)
    if batch is None:
        raise InputError(f"DistributionShift's {split}_loader is empty. Give it some batches.")
    inputs_of(batch)  # Refuses any other kind.
    has_pairs = _is_pair(batch)
    is_unlabelled = isinstance(batch, Tensor) or len(batch) == 1
    if is_unlabelled or (has_pairs and isinstance(batch[0], Tensor)):
        return has_pairs, False
    inputs_and_labels(batch)
    return has_pairs, True


def _is_pair(batch: Any) -> bool:
    with suppress(InputError):
        as_pair(batch)
        return True
    return False
