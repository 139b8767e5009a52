"""Drawing some rows from all across a loader, which may be sorted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils import data

from lightning_atlas.contracts import Split, inputs_of
from lightning_atlas.evaluation.loaders import datamodule_of, one_pass, undisturbed
from lightning_atlas.evaluation.measurement import Measurement

Part = tuple[int, tuple[Tensor, ...]]
"""A batch's position in its loader, and the chosen rows of its tensors."""

_SHUFFLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


class Sample:
    """Up to `limit` random rows of a loader, the same at every pass and on every process.

    Args:
        read: Gives the tensors that are wanted from a batch.
        on_cut: Is told when a stream without a length had to be read from its start.
    """

    def __init__(
        self,
        loader: Any,
        split: Split,
        limit: int,
        read: Callable[[Any], tuple[Tensor, ...]],
        on_cut: Callable[[], object],
    ) -> None:
        self.loader, self.split, self.limit = loader, split, limit
        self.read, self.on_cut = read, on_cut
        self.is_stream = sized_len(loader) is None
        is_shuffled = isinstance(getattr(loader, "sampler", None), _SHUFFLERS)
        self.reads_start = self.is_stream or is_shuffled
        self.rows: Sequence[int] = ()
        """The positions in the loader of the last pass's rows."""

    def __iter__(self) -> Iterator[Part]:
        return self.start() if self.reads_start else self.drawn(0, self.limit)

    def start(self) -> Iterator[Part]:
        """The loader's first rows."""
        room = self.limit
        for position, batch in enumerate(one_pass(self.loader, self.split)):
            size = len(inputs_of(batch))
            if size > room and self.is_stream:
                self.on_cut()
            if room:
                self.rows = range(self.limit - max(room - size, 0))
                yield position, tuple(tensor[:room] for tensor in self.read(batch))
            if (room := room - size) < 0:
                return

    def drawn(self, first: int, last: int) -> Iterator[Part]:
        """The rows that were drawn `first` to `last`, in the loader's order."""
        loader, sizes = self.loader, self._batch_sizes()
        order = torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(0))
        is_chosen = torch.zeros(len(order), dtype=torch.bool)
        is_chosen[order[first : min(last, self.limit)]] = True
        self.rows = is_chosen.nonzero()[:, 0].tolist()
        chosen = {i: mask for i, mask in enumerate(is_chosen.split(sizes)) if mask.any()}
        if not chosen:
            return
        if _is_plain(loader) and not is_chosen.all():  # Load only the chosen rows.
            indices = [(i * sizes[0] + mask.nonzero()[:, 0]).tolist() for i, mask in chosen.items()]
            kept = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
            options = {name: getattr(loader, name) for name in kept}
            loader = data.DataLoader(loader.dataset, batch_sampler=indices, **options)
            yield from zip(chosen, map(self.read, one_pass(loader, self.split)), strict=True)
            return
        for i, batch in enumerate(islice(one_pass(loader, self.split), max(chosen) + 1)):
            if i in chosen:
                yield i, tuple(t if chosen[i].all() else t[chosen[i]] for t in self.read(batch))

    def _batch_sizes(self) -> list[int]:
        loader = self.loader
        if _is_plain(loader):
            size, total = loader.batch_size, len(loader.dataset)
            return [min(size, total - i * size) for i in range(len(loader))]
        batches: Iterable[Any] = islice(one_pass(loader, self.split), len(loader))
        return [len(inputs_of(batch)) for batch in batches]


def only_the_start(callback: str, argument: str, limit: int) -> str:
    """The warning for a stream that was cut short."""
    return (
        f"{callback} read only the first {limit:,} rows of a loader that has no length. If it is "
        f"sorted, the scores are wrong. Give it a length, or raise {callback}'s `{argument}`."
    )


def input_batches(
    callback: Measurement, trainer: Trainer, loader: Any, split: Split, limit: int
) -> Iterable[Any]:
    """Batches that start with `limit` inputs in all, of `loader` or else the DataModule's pairs."""
    if loader is None:
        return undisturbed(datamodule_of(trainer).pair_batches(split, limit), split)
    warn = partial(callback.warn, only_the_start(type(callback).__name__, "num_samples", limit))
    sample = Sample(loader, "val", limit, lambda batch: (inputs_of(batch),), warn)
    return (rows for _, rows in sample)


def _is_plain(loader: Any) -> bool:
    """Whether batch i is known to hold the data set's rows from i × batch_size on."""
    return (
        type(loader) is data.DataLoader
        and type(loader.sampler) is data.SequentialSampler
        and loader.batch_size is not None
    )
