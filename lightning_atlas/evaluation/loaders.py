"""Reading a user's loader the same way on every process, and without disturbing training."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, count, islice
from typing import Any, get_args

import torch
from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from lightning_atlas import compat, distributed
from lightning_atlas.contracts import Split, inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.digests import digest_of
from lightning_atlas.randomness import seeded

_SEED = 0


def datamodule_of(trainer: Trainer) -> Any:
    """That of the present call. A Trainer that is given loaders still holds an earlier one."""
    is_leftover = compat.leftover_datamodule(trainer) is not None
    return None if is_leftover else getattr(trainer, "datamodule", None)


def as_combined(loaders: Any) -> CombinedLoader:
    """One loader or several, in any form that a Trainer takes."""
    return loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)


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


def check_loader(name: str, loader: Any) -> None:
    """Refuse a loader that would not give every process the whole split at every pass."""
    if isinstance(loader, Iterator):
        raise InputError(f"{name} can be read only once. Pass a DataLoader or list.")
    if any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in _samplers(loader)):
        raise InputError(
            f"{name} has a DistributedSampler, so a part of it would be measured twice or never. "
            "Give the callback a loader without one: it splits the work itself."
        )


def require_one_stream(loader: Any, split: Split) -> None:
    """A stream may divide itself among the processes, as a DistributedSampler would."""
    is_stream = isinstance(getattr(loader, "dataset", loader), IterableDataset)
    if is_stream and distributed.world_size() > 1:
        first = digest_of(map(inputs_of, islice(one_pass(loader, split), 1)))
        if len(set(distributed.gather_objects(first))) > 1:
            raise InputError(
                f"The {split} split's stream differs between processes, so a part of it would be "
                "measured twice or never. Give the callback one that is whole, in one order."
            )


def one_pass(loader: Any, split: Split) -> Iterator[Any]:
    """A loader's batches, the same at every pass and under any seed, so that data is recognised.

    Its position and generators are put back.
    """
    with ExitStack() as restore:
        if isinstance(loader, DataLoader):
            loader = compat.with_own_position(loader)
            restore.callback(setattr, loader, "__dict__", dict(vars(loader)))  # Counts of epochs.
        generators = {getattr(owner, "generator", None) for owner in (loader, *_samplers(loader))}
        for generator in generators:
            if isinstance(generator, torch.Generator):
                restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(_SEED)
        # Asking for the position may begin the pass. Accelerate's loaders offer one, and have none.
        with seeded(_SEED), suppress(AttributeError):
            restore.callback(loader.load_state_dict, loader.state_dict())
        batches = None
        try:
            for step in count():
                with seeded(hash((_SEED, get_args(Split).index(split), step)) % 2**32):
                    batches = iter(loader) if batches is None else batches
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch
        finally:
            del batches  # This stops a thread that reads ahead, and so draws numbers.


def each_row_once(loader: Any) -> Any:
    """Rows drawn again would change which class is commonest, and `drop_last` would lose some."""
    if isinstance(loader, DataLoader) and compat.iterates_plainly(loader):
        order = _samplers(loader)[0]
        if isinstance(loader.dataset, IterableDataset):
            if loader.drop_last:
                loader = loader_like(loader, batch_size=loader.batch_size)
        elif (even := _evenly(order)) is not order:
            if loader.batch_sampler is None:  # The data set makes the batches.
                loader = loader_like(loader, sampler=even, batch_size=None)
            else:
                loader = loader_like(loader, sampler=even.sampler, batch_size=even.batch_size)
    if _may_repeat_rows(loader):
        raise InputError(
            f"The sampler of this {type(loader).__name__} would give some labelled rows twice and "
            "others never. Give the callback a loader without that sampler."
        )
    return loader


def _evenly(sampler: Any) -> Any:
    """The sampler without its weights and its `drop_last`."""
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero()[:, 0].tolist()
    if type(sampler) is BatchSampler:  # A subclass may batch in another way.
        rows = _evenly(sampler.sampler)
        if sampler.drop_last or rows is not sampler.sampler:
            return BatchSampler(rows, sampler.batch_size, drop_last=False)
    return sampler


def _may_repeat_rows(loader: Any) -> bool:
    order, *inner = _samplers(loader)
    if any(isinstance(sampler, WeightedRandomSampler) for sampler in (order, *inner)):
        return True
    if _is_plain_order(order):
        return False
    drawn = islice(one_pass(order, "train"), sized_len(order) or 0)
    is_batched = order is getattr(loader, "batch_sampler", None) or isinstance(order, BatchSampler)
    rows = list(map(str, chain(*drawn) if is_batched else drawn))  # A key may be of any type.
    return len(set(rows)) < len(rows)


def _is_plain_order(sampler: Any) -> bool:
    """Whether it is known to repeat no row, so that its rows need not be listed."""
    if type(sampler) is BatchSampler:
        return _is_plain_order(sampler.sampler)
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) <= len(sampler.data_source)
    return type(sampler) is SequentialSampler


def loader_like(loader: DataLoader, **sampling: Any) -> DataLoader:
    """One that loads the same data set in the same way, but other rows of it."""
    kept = "dataset", "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context"
    return DataLoader(**sampling, **{name: getattr(loader, name) for name in kept})


def _samplers(loader: Any) -> tuple[Any, Any, Any]:
    """The one that a loader iterates over, the one inside that, and its `sampler`."""
    sampler, order = (getattr(loader, name, None) for name in ("sampler", "batch_sampler"))
    order = sampler if order is None else order
    return order, getattr(order, "sampler", None), sampler
