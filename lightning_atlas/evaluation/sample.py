"""Some rows from all across a loader, which may be sorted."""

from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import loader_like, one_pass

Read = Callable[[Any], tuple[Tensor, ...]]
"""Gives the tensors that are wanted from a batch."""
_MOST_STREAMED_ROWS = 100_000


def drawn(allowed: Tensor, limit: int) -> Tensor:
    """A mask of up to `limit` of the `allowed` rows: one at random from each equal stretch."""
    rows, chosen = allowed.nonzero()[:, 0], torch.zeros_like(allowed)
    count, generator = min(limit, len(rows)), torch.Generator().manual_seed(0)
    edges = torch.arange(count + 1) * len(rows) // max(count, 1)
    offsets = torch.randint(2**62, [count], generator=generator) % edges.diff()
    return chosen.index_fill_(0, rows[edges[:-1] + offsets], True)


def batch_sizes(loader: Any, split: Split, read: Read, limit: int) -> list[int]:
    """A stream is read to its end, since its start alone would be no sample of `limit` rows."""
    if _is_plain(loader):
        size, total = loader.batch_size, len(loader.dataset)
        return [min(size, total - index * size) for index in range(len(loader))]
    most = max(10 * limit, _MOST_STREAMED_ROWS) if sized_len(loader) is None else inf
    sizes, total = [], 0
    for batch in one_pass(loader, split):
        sizes.append(len(read(batch)[0]))
        if (total := total + sizes[-1]) > most:
            raise InputError(
                f"The {split} split's loader has no length, and has not ended after {most:,} rows. "
                "If it ends, give its data set a __len__. If not, pass a list of some batches."
            )
    return sizes


def chosen_rows(
    loader: Any, split: Split, read: Read, masks: Sequence[Tensor]
) -> Iterator[tuple[Tensor, ...]]:
    """The rows that each batch's mask chooses. Where it can, it loads no others."""
    wanted = {index: mask for index, mask in enumerate(masks) if mask.any()}
    # A collate_fn may drop rows, and then masks of the rows that came do not fit the data set.
    if _is_plain(loader) and [*map(len, masks)] == batch_sizes(loader, split, read, 0):
        rows = [
            (i * loader.batch_size + mask.nonzero()[:, 0]).tolist() for i, mask in wanted.items()
        ]
        return map(read, one_pass(loader_like(loader, batch_sampler=rows), split))
    batches = zip(range(max(wanted, default=-1) + 1), one_pass(loader, split), strict=False)
    return (tuple(t[wanted[i]] for t in read(batch)) for i, batch in batches if i in wanted)


def _is_plain(loader: Any) -> bool:
    """Whether batch i is known to hold the data set's rows from i × batch_size on."""
    return (
        type(loader) is DataLoader
        and type(loader.sampler) is SequentialSampler
        and loader.batch_size is not None
    )
