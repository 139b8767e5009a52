"""Batches as pure functions of a seed and a step.

Indices and augmentation parameters are drawn for the global batch, and each process takes its
slice. Exact resume and equal results on any number of processes both follow from that.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol, TypeVar, overload

import numpy as np
import torch

from lightning_atlas.contracts import PairBatch, Split, require_same_global_batch

T = TypeVar("T")
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Draw:
    """The recipe for one global batch, and this process's part in it."""

    indices: np.ndarray
    """The items of the whole global batch."""
    rng: np.random.Generator
    """Draw view parameters for all of `indices` from this, then keep `share` of them."""
    share: slice
    device: torch.device
    """Where training runs. A source that augments should do it there."""


class PairSource(Protocol):
    """One split of a data set."""

    random_views: bool
    """Whether an item gives a new pair each time it is drawn."""

    def __len__(self) -> int:
        """The number of items in an epoch."""

    def pairs(self, draw: Draw) -> PairBatch:
        """The pairs of `draw.indices[draw.share]`."""


@dataclass
class Pairs:
    """A `PairSource` made from its length and a function."""

    length: int
    pairs: Callable[[Draw], PairBatch]
    random_views: bool
    pools: Sequence[int] = ()
    """The sizes of consecutive runs of items, if each batch of a loader must stay within one."""

    def __len__(self) -> int:
        return self.length


def pools_of(source: PairSource) -> Sequence[int]:
    return getattr(source, "pools", ()) or [len(source)]


def independent_pairs(split: Split, pairs: Callable[[Draw], PairBatch]) -> Pairs:
    """A split whose every pair is drawn afresh from a known p⁺, latent and views.

    Drawing latents without replacement would keep a latent's own views out of its negatives, and
    so move the losses' minimum away from K⁺. The length only sets the size of an epoch.
    """
    return Pairs(65_536 if split == "train" else 4_096, pairs, random_views=True)


class Shuffle:
    """An endless stream of `items`, in a new order at each pass, with random access."""

    def __init__(self, items: range, key: Sequence[int]) -> None:
        self.items = items
        self.key = list(key)
        self._latest: tuple[int, np.ndarray] | None = None

    def order(self, epoch: int) -> np.ndarray:
        latest = self._latest
        if latest is None or latest[0] != epoch:
            rng = np.random.default_rng([*self.key, 0, epoch])
            latest = self._latest = epoch, self._shuffled(rng)
        return latest[1]

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        order = np.arange(self.items.start, self.items.stop)
        rng.shuffle(order)  # In place, since hours of signal have millions of items.
        return order

    def take(self, start: int, stop: int) -> np.ndarray:
        epochs, positions = np.divmod(np.arange(start, stop), len(self.items))
        return np.concatenate(
            [self.order(int(epoch))[positions[epochs == epoch]] for epoch in np.unique(epochs)]
        )

    def rng(self, step: int) -> np.random.Generator:
        return np.random.default_rng([*self.key, 1, step])


class PooledShuffle(Shuffle):
    """A pass is whole batches, each from one pool. A pool's batches are spread over the pass."""

    def __init__(self, pools: Sequence[int], batch_size: int, key: Sequence[int]) -> None:
        super().__init__(range(sum(size - size % batch_size for size in pools)), key)
        self.pools, self.batch_size = pools, batch_size

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        batches, times = [], []
        for first, size in zip(accumulate(self.pools, initial=0), self.pools, strict=False):
            count = size // self.batch_size
            batches.append(first + rng.permutation(size)[: count * self.batch_size])
            # Each batch falls in its own part of the pass, so a short run sees every pool too.
            times.append((np.arange(count) + rng.random(count)) / max(count, 1))
        order = np.concatenate(times).argsort(kind="stable")
        return np.concatenate(batches).reshape(-1, self.batch_size)[order].ravel()


class Batches(Sequence[T]):
    """`num_items` items as batches that are made on demand by `make(start, stop)`."""

    def __init__(self, num_items: int, batch_size: int, make: Callable[[int, int], T]) -> None:
        self.num_items = num_items
        self._starts = range(0, num_items, batch_size)
        self._make = make

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        start = self._starts[index]
        return self._make(start, min(start + self._starts.step, self.num_items))


class PairLoader:
    """This process's slice of each global batch, for one epoch. Every pass is the same."""

    def __init__(
        self,
        source: PairSource,
        batch_size: int,
        key: Sequence[int],
        rank: int = 0,
        world_size: int = 1,
        device: torch.device = CPU,
    ) -> None:
        self.source = source
        self.batch_size, self.world_size = batch_size, world_size
        self.global_batch_size = batch_size * world_size
        self.device = device
        self.reads_ahead = device.type == "cuda"  # On a CPU, training keeps every core busy.
        self._share = slice(rank * batch_size, (rank + 1) * batch_size)
        self._shuffle = Shuffle(range(len(source)), key)
        if len(pools := pools_of(source)) > 1:
            self._shuffle = PooledShuffle(pools, self.global_batch_size, key)

    def __len__(self) -> int:
        return len(self._shuffle.items) // self.global_batch_size

    def batch(self, step: int) -> PairBatch:
        epoch, position = divmod(step, len(self))
        start = position * self.global_batch_size
        indices = self._shuffle.order(epoch)[start : start + self.global_batch_size]
        return self.source.pairs(Draw(indices, self._shuffle.rng(step), self._share, self.device))

    def __iter__(self) -> Iterator[PairBatch]:
        return self._batches(range(len(self)))

    def _batches(self, steps: range) -> Iterator[PairBatch]:
        if not self.reads_ahead:
            yield from map(self.batch, steps)
            return
        with ThreadPoolExecutor(
            1, initializer=torch.cuda.set_device, initargs=(self.device,)
        ) as pool:
            upcoming = pool.submit(self._pinned_batch, steps.start)
            for step in steps:
                ready, upcoming = upcoming, pool.submit(self._pinned_batch, step + 1)
                yield ready.result()

    def _pinned_batch(self, step: int) -> PairBatch:
        return PairBatch(*(view.pin_memory() if view.is_cpu else view for view in self.batch(step)))


class TrainingLoader(PairLoader):
    """A `PairLoader` that goes on where it stopped, in a later epoch or after a checkpoint."""

    step = 0
    _batches_seen: Callable[[], int] | None = None
    dataset: range
    """Set only for Lightning's batch size finder, which stops doubling at this length."""

    def start_at(self, batches_seen: Callable[[], int]) -> None:
        """Ask for `step` just before the first batch is made, unless a state is loaded by then."""
        self._batches_seen = batches_seen

    def __iter__(self) -> Iterator[PairBatch]:
        if self._batches_seen:
            self.step, self._batches_seen = self._batches_seen(), None
        for batch in self._batches(range(self.step, self.step + len(self))):
            self.step += 1
            yield batch

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step, "global_batch_size": self.global_batch_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        require_same_global_batch(state["global_batch_size"], self.batch_size, self.world_size)
        self.step, self._batches_seen = state["step"], None
