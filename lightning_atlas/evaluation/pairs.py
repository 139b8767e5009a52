"""Positive pairs for a callback, from its own loaders or from the DataModule."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
from lightning import Trainer
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.contracts import PairBatch, PairData, Split, as_pair
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import SplitLoaders, datamodule_of, undisturbed
from lightning_atlas.evaluation.rows import gather_batches
from lightning_atlas.evaluation.samples import Part, Sample
from lightning_atlas.spectral.discrepancy import NUM_BLOCKS

NUM_PARTS = 3
T = TypeVar("T")


class LazyBatch(NamedTuple):
    """A batch that is made on demand, so that only the process that encodes it pays for it."""

    make: Callable[[], PairBatch]
    part: int
    """Which of its split's disjoint parts it comes from."""


class PairSupply(SplitLoaders):
    """Streams of pairs that are the same on every process and at every call."""

    def __init__(self, *train_val_test: Iterable[Any] | None) -> None:
        super().__init__(*train_val_test)
        if self.loaders and "train" not in self.loaders:
            raise InputError("KernelPCA fits on train_loader. Pass it too, or no loader at all.")
        self.data: Any = None
        self.read: Callable[[Any], tuple[Tensor, ...]] = as_pair
        self.cut_short: set[Split] = set()
        """The splits of which only the start could be read."""

    def attach(self, trainer: Trainer) -> None:
        self.data = datamodule_of(trainer)
        if not (self.loaders or isinstance(self.data, PairData)):
            raise InputError(
                "KernelPCA found no pairs. Pass it train_loader, val_loader and test_loader, or "
                "use a DataModule with pair_batches and symmetric_pairs."
            )

    def training(self, num_pairs: int) -> Iterator[LazyBatch]:
        """Batches from three disjoint parts of the training split in turn, or a loader's first."""
        if self.loaders:
            return _in_turn(self._sample("train", num_pairs).start())
        turns = zip_longest(*self._from_datamodule("train", num_pairs, NUM_PARTS))
        return (batch for turn in turns for batch in turn if batch is not None)

    def pilot_and_rest(
        self, num_pairs: int, pilot_pairs: int, batch_size: int
    ) -> tuple[Iterator[LazyBatch], Iterator[LazyBatch]]:
        """A fair sample with about `pilot_pairs` for each part, and then the other pairs."""
        num_batches = NUM_PARTS * math.ceil(pilot_pairs / batch_size)
        if self.loaders and not (sample := self._sample("train", num_pairs)).reads_start:
            cut = num_batches * batch_size
            return _in_turn(sample.drawn(0, cut)), _in_turn(sample.drawn(cut, num_pairs))
        batches = self.training(num_pairs)
        return islice(batches, num_batches), batches

    def held_out(self, split: Split, num_pairs: int) -> Iterator[LazyBatch]:
        """Batches in an order that keeps neighbours together, as the block jackknife needs."""
        if self.loaders:
            return _in_turn(self._sample(split, num_pairs))
        return chain.from_iterable(self._from_datamodule(split, num_pairs, NUM_BLOCKS))

    def _from_datamodule(self, split: Split, total: int, parts: int) -> list[Iterator[LazyBatch]]:
        sizes = [(total + parts - 1 - part) // parts for part in range(parts)]
        return [
            _lazily(undisturbed(self.data.pair_batches(split, size, (part, parts)), split), part)
            for part, size in enumerate(sizes)
            if size
        ]

    def _sample(self, split: Split, num_pairs: int) -> Sample:
        on_cut = partial(self.cut_short.add, split)
        return Sample(self.loaders[split], split, num_pairs, self.read, on_cut)


def _in_turn(sample: Iterable[Part]) -> Iterator[LazyBatch]:
    return (LazyBatch(partial(PairBatch, *views), i % NUM_PARTS) for i, views in sample)


def local_share(stream: Iterator[T]) -> Iterator[T]:
    """This process's items of a stream that is dealt out in turn. It may get none."""
    while one_each := list(islice(stream, distributed.world_size())):
        yield from distributed.share(one_each)


def collect(
    batches: Iterator[LazyBatch], compute: Callable[[LazyBatch], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """The rows that `compute` gives for each batch, in the stream's order, on the CPU.

    The processes split the work, and each gets the whole result.
    """
    rows: dict[str, list[Tensor]] = defaultdict(list)
    positions: dict[str, list[Tensor]] = defaultdict(list)
    for position, batch in local_share(enumerate(batches)):
        for name, values in compute(batch).items():
            rows[name].append(values.cpu())
            positions[name].append(torch.full([len(values)], position))
    names = sorted(set(chain.from_iterable(distributed.gather_objects(list(rows)))))
    return {
        name: gather_batches(rows[name])[gather_batches(positions[name]).argsort(stable=True)]
        for name in names
    }


def _lazily(batches: Iterable[Any], part: int) -> Iterator[LazyBatch]:
    if isinstance(batches, Sequence):
        makers = (partial(lambda i: as_pair(batches[i]), index) for index in range(len(batches)))
        return (LazyBatch(make, part) for make in makers)
    return (LazyBatch(partial(as_pair, batch), part) for batch in batches)
