"""Reading a user's loader the same way on every process, and without disturbing training."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any, get_args

import torch
from lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from lightning_atlas import compat
from lightning_atlas.contracts import Split, inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.randomness import run_seed, seeded


class SplitLoaders:
    """The loaders passed to a callback, by split. Without any, it reads the DataModule."""

    def __init__(self, *train_val_test: Iterable[Any] | None) -> None:
        by_split = zip(get_args(Split), train_val_test, strict=True)
        self.loaders = {split: loader for split, loader in by_split if loader is not None}
        for split, loader in self.loaders.items():
            check_loader(f"{split}_loader", loader)

    def lacks(self, split: Split) -> bool:
        """Whether loaders were given, but none for this split."""
        return bool(self.loaders) and split not in self.loaders


def datamodule_of(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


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


def check_loader(argument: str, loader: Any) -> None:
    """Refuse a loader that would not give every process the whole split at every pass."""
    if isinstance(loader, Iterator):
        raise InputError(f"{argument} can be read only once. Pass a DataLoader or list.")
    _refuse_shards(argument, loader)


def undisturbed(batches: Iterable[Any], split: Split) -> Iterable[Any]:
    """`batches`, made the same at every pass and safe to read while training reads it too."""
    if not isinstance(batches, DataLoader) and not hasattr(batches, "state_dict"):
        return batches
    _refuse_shards(f"The {split} split's loader", batches)
    return _Undisturbed(batches, split)


class _Undisturbed:
    def __init__(self, loader: Any, split: Split) -> None:
        self.loader, self.split = loader, split

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return one_pass(self.loader, self.split)


def one_pass(loader: Any, split: Split) -> Iterator[Any]:
    """A loader's batches, with its position and generators put back afterwards."""
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        loader = compat.with_new_workers(loader)
    generators = {getattr(owner, "generator", None) for owner in (loader, *_samplers(loader))}
    with ExitStack() as restore:
        if hasattr(loader, "state_dict"):
            restore.callback(loader.load_state_dict, loader.state_dict())
        for generator in generators:
            if isinstance(generator, torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(run_seed())
        batches = None
        for step in count():
            with seeded(hash((run_seed(), get_args(Split).index(split), step)) % 2**32):
                batches = iter(loader) if batches is None else batches
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


def _samplers(loader: Any) -> tuple[Any, Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)


def _refuse_shards(name: str, loader: Any) -> None:
    if any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in _samplers(loader)):
        raise InputError(
            f"{name} has a DistributedSampler, so a part of it would be measured twice or never. "
            "Give the callback a loader without one: it splits the work itself."
        )
