"""Some rows from all across a loader, which may be sorted."""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from torch.utils.data import DataLoader, SequentialSampler

from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import loader_like, one_pass

Columns = tuple[Tensor, ...]
Read = Callable[[Any], Columns]
"""Gives the tensors that are wanted from a batch."""
_MOST_STREAMED_ROWS = 100_000


def row_count(loader: Any, split: Split, read: Read, limit: int) -> int:
    """A stream is read to its end, since its start alone would be no sample of `limit` rows."""
    if _is_plain(loader):
        return min(len(loader.dataset), len(loader) * loader.batch_size)
    most = max(10 * limit, _MOST_STREAMED_ROWS) if sized_len(loader) is None else inf
    total = 0
    for batch in one_pass(loader, split):
        if (total := total + len(read(batch)[0])) > most:
            raise InputError(
                f"The {split} split's loader has no length, and has not ended after {most:,} rows. "
                "If it ends, give its data set a __len__. If not, pass a list of some batches."
            )
    return total


def sampled(
    loader: Any, split: Split, read: Read, kept: Tensor, limit: int
) -> tuple[Iterator[Columns], Tensor]:
    """Batches of up to `limit` rows, and the rows' positions. Where it can, it loads no others.

    `kept` is a mask of the rows that `read` does not drop.
    """
    chosen = torch.zeros_like(kept).index_fill_(0, positions := drawn(kept, limit), True)
    # A collate_fn may drop rows, and then a mask of the rows that came does not fit the data set.
    if _is_plain(loader) and len(kept) == row_count(loader, split, read, limit):
        sizes = (positions // loader.batch_size).unique(return_counts=True)[1]
        rows = [batch.tolist() for batch in positions.split(sizes.tolist())]
        return map(read, one_pass(loader_like(loader, batch_sampler=rows), split)), positions
    return _as_they_come(map(read, one_pass(loader, split)), chosen[kept]), positions


def drawn(kept: Tensor, limit: int) -> Tensor:
    """Up to `limit` of the mask's positions: one at random from each equal stretch."""
    rows = kept.nonzero()[:, 0]
    count, generator = min(limit, len(rows)), torch.Generator().manual_seed(0)
    edges = torch.arange(count + 1) * len(rows) // max(count, 1)
    offsets = torch.randint(2**62, [count], generator=generator) % edges.diff()
    return rows[edges[:-1] + offsets]


def _as_they_come(batches: Iterator[Columns], chosen: Tensor) -> Iterator[Columns]:
    """It goes by the count of rows so far, since a stream may shuffle itself at each pass."""
    for columns in batches:
        rows, chosen = chosen[: len(columns[0])].nonzero()[:, 0], chosen[len(columns[0]) :]
        if len(rows):
            yield tuple(column[rows] for column in columns)
        if not len(chosen):
            return


def _is_plain(loader: Any) -> bool:
    """Whether batch i is known to hold the data set's rows from i × batch_size on."""
    return (
        type(loader) is DataLoader
        and type(loader.sampler) is SequentialSampler
        and loader.batch_size is not None
    )
