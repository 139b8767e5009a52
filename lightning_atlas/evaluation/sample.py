"""Some rows from all across a loader, which may be sorted."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from lightning_atlas.contracts import Split
from lightning_atlas.evaluation.loaders import one_pass

Read = Callable[[Any], tuple[Tensor, ...]]
"""Gives the tensors that are wanted from a batch."""


def drawn(allowed: Tensor, limit: int) -> Tensor:
    """A mask of up to `limit` of the `allowed` rows: one at random from each equal stretch."""
    rows, chosen = allowed.nonzero()[:, 0], torch.zeros_like(allowed)
    count, generator = min(limit, len(rows)), torch.Generator().manual_seed(0)
    edges = torch.arange(count + 1) * len(rows) // max(count, 1)
    offsets = torch.randint(2**62, [count], generator=generator) % edges.diff()
    return chosen.index_fill_(0, rows[edges[:-1] + offsets], True)


def batch_sizes(loader: Any, split: Split, read: Read) -> list[int]:
    if _is_plain(loader):
        size, total = loader.batch_size, len(loader.dataset)
        return [min(size, total - index * size) for index in range(len(loader))]
    return [len(read(batch)[0]) for batch in one_pass(loader, split)]


def chosen_rows(
    loader: Any, split: Split, read: Read, masks: Sequence[Tensor]
) -> Iterator[tuple[Tensor, ...]]:
    """The rows that each batch's mask chooses. Where it can, it loads no others."""
    wanted = {index: mask for index, mask in enumerate(masks) if mask.any()}
    if _is_plain(loader) and not all(mask.all() for mask in masks):
        rows = [
            (i * loader.batch_size + mask.nonzero()[:, 0]).tolist() for i, mask in wanted.items()
        ]
        kept = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(loader, name) for name in kept}
        return map(read, one_pass(DataLoader(loader.dataset, batch_sampler=rows, **options), split))
    batches = zip(range(max(wanted, default=-1) + 1), one_pass(loader, split), strict=False)
    return (tuple(t[wanted[i]] for t in read(batch)) for i, batch in batches if i in wanted)


def sizes_of_start(loader: Any, split: Split, read: Read, limit: int) -> list[int]:
    """The sizes of a stream's first batches, until they pass `limit` rows or it ends."""
    sizes, total = [], 0
    for batch in one_pass(loader, split):
        sizes.append(len(read(batch)[0]))
        if (total := total + sizes[-1]) > limit:
            break
    return sizes


def _is_plain(loader: Any) -> bool:
    """Whether batch i is known to hold the data set's rows from i × batch_size on."""
    return (
        type(loader) is DataLoader
        and type(loader.sampler) is SequentialSampler
        and loader.batch_size is not None
    )
