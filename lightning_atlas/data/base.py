"""What all our DataModules share: loaders and measuring pairs, made from a `PairSource`."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from statistics import median_low
from typing import Any, Self, TypeVar, get_args

import torch
from lightning import LightningDataModule, Trainer

from lightning_atlas import distributed
from lightning_atlas.contracts import LabelledData, PairBatch, Split, is_ours, require_global_batch
from lightning_atlas.data.sampling import (
    CPU,
    Batches,
    Draw,
    PairLoader,
    PairSource,
    Shuffle,
    TrainingLoader,
    pools_of,
)
from lightning_atlas.errors import InputError, require_at_least, require_counts, warn
from lightning_atlas.gpu.fast_path import fast_path_of
from lightning_atlas.gpu.resident import Reader, ResidentTables
from lightning_atlas.plain_values import PlainArguments, constructor_arguments
from lightning_atlas.randomness import run_seed

Loader = TypeVar("Loader", bound=PairLoader)

_LOADING, _MEASURING = range(2)
_CHANGEABLE = ("batch_size", "num_workers")


class PairDataModule(LightningDataModule, PlainArguments, ABC):
    """A source of positive pairs. A subclass supplies `pair_source`.

    Args:
        batch_size: Pairs in a batch, for each process.
        seed: Decides every batch. None follows `seed_everything`.
    """

    symmetric_pairs = True
    measuring_batch_size = 256
    """The batch size for callbacks. It is fixed, so their numbers don't depend on `batch_size`."""

    def __init__(self, batch_size: int, seed: int | None) -> None:
        super().__init__()
        # A run from Python has no config, so its record keeps these, for `load_run` and `report`.
        self.init_args = constructor_arguments(self)
        self.batch_size = batch_size
        self.seed = run_seed(seed)
        require_counts(1, batch_size=batch_size)
        require_at_least(0, seed=self.seed)

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """As in Lightning, but it warns when the checkpoint does not hold the settings."""
        data = super().load_from_checkpoint(*args, **kwargs)
        if not data.hparams:
            warn(
                data,
                f"A checkpoint does not hold the settings of {cls.__name__}, so those that you "
                f"did not pass are the defaults. Call {cls.__name__}(...) with the run's settings.",
            )
        return data

    def __setattr__(self, name: str, value: Any) -> None:
        """Splits and windows follow from the arguments once, so a later change would be ignored."""
        is_fixed = name in vars(self).get("init_args", ()) and name not in _CHANGEABLE
        caller = (frame := inspect.currentframe()) and frame.f_back
        if is_fixed and is_ours(type(self)) and caller and caller.f_locals.get("self") is not self:
            kind = type(self).__name__
            raise InputError(f"{name} cannot be changed. Make a new {kind}({name}=...).")
        super().__setattr__(name, value)

    def __str__(self) -> str:
        """The plain settings. Lightning's version would load the data, and expects DataLoaders."""
        plain = (f"{k}={v}" for k, v in self.init_args.items() if isinstance(v, str | Real | Path))
        return f"{type(self).__name__}({', '.join(plain)})"

    @abstractmethod
    def pair_source(self, split: Split) -> PairSource:
        """The pairs of one split. Called often, so keep what is costly to make."""

    def loader_source(self, split: Split) -> PairSource:
        """The pairs of one split's loader, where they differ from those that callbacks measure."""
        return self.pair_source(split)

    @property
    def device(self) -> torch.device:
        return CPU if self.trainer is None else self.trainer.strategy.root_device

    def resident(self, owner: object, name: str, num_rows: int, read: Reader) -> Reader:
        """`read`, or under `FastPath` the same rows from a copy that is kept on the device.

        Args:
            owner: The object whose rows these are. It and `name` identify the copy.
            name: What the rows are, such as "frames".
            num_rows: How many rows there are.
            read: Gives the rows with some numbers, stacked into a tensor.
        """
        tables = self._resident_tables()
        return read if tables is None else tables.reader(owner, name, num_rows, read)

    def _resident_tables(self) -> ResidentTables | None:
        fast_path = fast_path_of(self.trainer)
        return fast_path.resident_tables(self.trainer) if fast_path and self.trainer else None

    def train_dataloader(self) -> PairLoader:
        trainer = self.trainer
        if self._trainer_fn() == "fit":
            self.record_training()
        if trainer is not None and trainer.overfit_batches:  # type: ignore[attr-defined]
            return self._loader(PairLoader, "train", self.batch_size)  # The same at every epoch.
        loader = self._loader(TrainingLoader, "train", self.batch_size)
        if trainer is not None:
            # Lightning restores no loader from the end of an epoch, and may ask for a new one.
            loader.step = _batches_seen(trainer)
            if self._trainer_fn() == "fit":
                # `estimated_stepping_batches` asks for the loader before the count is restored.
                loader.start_at(partial(_batches_seen, trainer))
            if not trainer.callbacks:  # type: ignore[attr-defined]
                # The batch size finder has taken them out. A batch above half can't be doubled.
                loader.dataset = range(max(pools_of(loader.source)) // loader.world_size // 2 + 1)
        return loader

    def val_dataloader(self) -> PairLoader:
        return self._held_out_loader("val")

    def test_dataloader(self) -> PairLoader:
        return self._held_out_loader("test")

    def pair_batches(
        self, split: Split, num_pairs: int, part: tuple[int, int] = (0, 1)
    ) -> Batches[PairBatch]:
        """Up to `num_pairs` pairs from the i-th of n contiguous parts of a split."""
        source = self.pair_source(split)
        shuffle, num_pairs = self._measured(source, split, num_pairs, part)

        def make(start: int, stop: int) -> PairBatch:
            indices = shuffle.take(start, stop)
            return source.pairs(Draw(indices, shuffle.rng(start), slice(None), self.device))

        return Batches(num_pairs, self.measuring_batch_size, make)

    def budget(self) -> dict[str, Any]:
        """How much data the run used, for `summary.json`. Subclasses add their own settings."""
        return {"training_items": len(self.loader_source("train"))}

    def prediction_batches(self) -> Iterable[tuple[Any, ...]]:
        """`(inputs,)` for `predict`: the test split's labelled inputs, or else its anchors."""
        if isinstance(self, LabelledData) and self.label_variables():
            return [(inputs,) for inputs, _ in self.labelled_batches("test")]
        pairs = self.pair_batches("test", len(self.pair_source("test")))
        return Batches(len(pairs), 1, lambda index, _: (pairs[index].anchor,))

    def record_training(self) -> None:
        """Note that the model learns from the training split. Stored data keeps such a record."""

    def _own_trainer(self) -> Trainer | None:
        """A DataModule keeps its Trainer after that has moved on to other data."""
        return self.trainer if getattr(self.trainer, "datamodule", None) is self else None

    def _trainer_fn(self) -> str | None:
        trainer = self._own_trainer()
        return trainer.state.fn if trainer else None

    def _measured(
        self, source: PairSource, split: Split, num_pairs: int, part: tuple[int, int]
    ) -> tuple[Shuffle, int]:
        """The order of the items that `pair_batches` takes, and how many it takes."""
        index, num_parts = part
        items = range(len(source) * index // num_parts, len(source) * (index + 1) // num_parts)
        count = num_pairs if source.random_views and items else min(num_pairs, len(items))
        return Shuffle(items, [*self._key(_MEASURING, split), *part]), count

    def _key(self, purpose: int, split: Split) -> list[int]:
        return [self.seed, purpose, get_args(Split).index(split)]

    def _held_out_loader(self, split: Split) -> PairLoader:
        # The batch shrinks to fit the split or, where there are pools, to fit half of them.
        available = median_low(pools_of(self.loader_source(split))) // distributed.world_size()
        least = 2 if distributed.world_size() == 1 else 1
        return self._loader(PairLoader, split, max(min(self.batch_size, available), least))

    def _loader(self, kind: type[Loader], split: Split, batch_size: int) -> Loader:
        source = self.loader_source(split)
        processes = distributed.world_size()
        require_global_batch(batch_size * processes, len(source), split)
        self._check_pools(pools_of(source), batch_size * processes, split)
        key = self._key(_LOADING, split)
        loader = kind(source, batch_size, key, distributed.rank(), processes, self.device)
        if (kept := self._resident_tables()) and kept.tables and not kept.streams_some:
            loader.reads_ahead = False  # A thread would only compete with the step for Python.
        return loader

    def _check_pools(self, pools: Sequence[int], global_batch: int, split: Split) -> None:
        small = [size for size in pools if size < global_batch]
        cause = (
            f"negatives_from keeps each batch within one recording or group, and {len(small):,} of "
            f"the {len(pools):,} in the {split} loader have fewer pairs than a global batch of "
            f"{global_batch:,} (at most {max(small, default=0):,})."
        )
        cure = "Lower batch_size, or take negatives from a larger group."
        if len(small) == len(pools):
            raise InputError(f"{cause} {cure}")
        if small:
            share = sum(small) / sum(pools)
            warn(self, f"{cause} It leaves them out, with {share:.1%} of its pairs. {cure}")


def _batches_seen(trainer: Trainer) -> int:
    return trainer.fit_loop.total_batch_idx + 1
