"""Reading a user's loader the same way on every process, and without disturbing training."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import count
from typing import Any, get_args

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_atlas import compat
from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError
from lightning_atlas.randomness import run_seed, seeded


def check_loader(argument: str, loader: Any) -> None:
    """Refuse a loader that would not give every process the whole split at every pass."""
    if isinstance(loader, Iterator):
        raise InputError(f"{argument} can be read only once. Pass a DataLoader or list.")
    _refuse_shards(argument, loader)


def undisturbed(batches: Iterable[Any], split: Split) -> Iterable[Any]:
    """The same batches at every pass. Training may be reading this very loader."""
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
