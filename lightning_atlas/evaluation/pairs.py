"""Positive pairs for a callback, from its own loaders or from the DataModule."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.contracts import PairBatch, PairData, Split, as_pair
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import check_loader, one_pass, undisturbed
from lightning_atlas.spectral.discrepancy import NUM_BLOCKS

NUM_PARTS = 3


class Slot(NamedTuple):
    """A batch's place in a stream. Only the process that encodes the batch need make it."""

    position: int
    part: int
    make: Callable[[], PairBatch]


class PairSupply:
    """Streams that are the same on every process and at every call."""

    def __init__(self, loaders: Mapping[Split, Iterable[Any] | None]) -> None:
        self.loaders = {split: own for split, own in loaders.items() if own is not None}
        if self.loaders and "train" not in self.loaders:
            raise InputError("KernelPCA fits on train_loader. Pass it too, or no loader at all.")
        for split, loader in self.loaders.items():
            check_loader(f"{split}_loader", loader)
        self.data: Any = None

    def attach(self, trainer: Trainer) -> None:
        self.data = getattr(trainer, "datamodule", None)
        if not (self.loaders or isinstance(self.data, PairData)):
            raise InputError(
                "KernelPCA found no pairs. Pass it train_loader, val_loader and test_loader, or "
                "use a DataModule with pair_batches and symmetric_pairs."
            )

    @property
    def symmetric(self) -> bool:
        return getattr(self.data, "symmetric_pairs", True)

    def lacks(self, split: Split) -> bool:
        """Whether loaders were given, but none for this split."""
        return bool(self.loaders) and split not in self.loaders

    def training(self, num_pairs: int) -> Iterator[Slot]:
        """Batches from three disjoint parts of the training split, in turn."""
        if self.loaders:
            batches = enumerate(self._read("train", num_pairs))
            return (Slot(position, position % NUM_PARTS, make) for position, make in batches)
        turns = zip_longest(*self._parts("train", num_pairs, NUM_PARTS))
        made = ((part, make) for turn in turns for part, make in enumerate(turn) if make)
        return (Slot(position, part, make) for position, (part, make) in enumerate(made))

    def held_out(self, split: Split, num_pairs: int) -> Iterator[Slot]:
        """Batches in an order that keeps neighbours in the data together."""
        if self.loaders:
            batches = self._read(split, num_pairs)
        else:
            batches = chain.from_iterable(self._parts(split, num_pairs, NUM_BLOCKS))
        return (Slot(position, 0, make) for position, make in enumerate(batches))

    def _parts(
        self, split: Split, num_pairs: int, num_parts: int
    ) -> list[Iterator[Callable[[], PairBatch]]]:
        sizes = [(num_pairs + num_parts - 1 - part) // num_parts for part in range(num_parts)]
        return [
            _on_demand(undisturbed(self.data.pair_batches(split, size, (part, num_parts)), split))
            for part, size in enumerate(sizes)
            if size
        ]

    def _read(self, split: Split, num_pairs: int) -> Iterator[Callable[[], PairBatch]]:
        for batch in one_pass(self.loaders[split], split):
            anchor, positive = as_pair(batch)
            yield partial(PairBatch, anchor[:num_pairs], positive[:num_pairs])
            num_pairs -= len(anchor)
            if num_pairs <= 0:
                return


def own_slots(slots: Iterator[Slot]) -> Iterator[Slot]:
    """This process's share of a stream, which may be empty."""
    while one_each := list(islice(slots, distributed.world_size())):
        yield from distributed.share(one_each)


def collect(
    slots: Iterator[Slot], compute: Callable[[Slot], Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """The rows that `compute` gives for each slot, in the stream's order, on the CPU.

    The processes split the work, and each gets the whole result.
    """
    rows: dict[str, list[Tensor]] = defaultdict(list)
    positions: dict[str, list[Tensor]] = defaultdict(list)
    for slot in own_slots(slots):
        for name, values in compute(slot).items():
            rows[name].append(values.cpu())
            positions[name].append(torch.full([len(values)], slot.position))
    names = sorted(set(chain.from_iterable(distributed.gather_objects(list(rows)))))
    return {
        name: _joined(rows[name])[_joined(positions[name]).argsort(stable=True)] for name in names
    }


def _joined(parts: list[Tensor]) -> Tensor:
    joined = distributed.gather_rows(torch.cat(parts) if parts else None)
    assert joined is not None
    return joined


def _on_demand(batches: Iterable[Any]) -> Iterator[Callable[[], PairBatch]]:
    if isinstance(batches, Sequence):
        return (partial(lambda i: as_pair(batches[i]), index) for index in range(len(batches)))
    return (partial(as_pair, batch) for batch in batches)
