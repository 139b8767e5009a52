"""Joining batches of rows into one tensor."""

import torch
from torch import Tensor

from lightning_atlas import distributed


def gather_batches(batches: list[Tensor]) -> Tensor:
    """Every process's batches, joined in rank order on the CPU. Some process must have one."""
    rows = distributed.gather_rows(torch.cat(batches) if batches else None)
    assert rows is not None
    return rows


class Rows:
    """`torch.cat` of the batches that were added, on the CPU, in one buffer that doubles.

    Keeping a list of small tensors would fragment the memory that each large batch of inputs
    frees, and could cost a whole batch of inputs for each entry.
    """

    def __init__(self) -> None:
        self._buffer: Tensor | None = None
        self._count = 0

    def add(self, batch: Tensor) -> None:
        batch, kept, count = batch.cpu(), self.joined(), self._count + len(batch)
        if kept is not None and (kept.dtype, kept.shape[1:]) != (batch.dtype, batch.shape[1:]):
            self._buffer = torch.cat([kept, batch])  # Promotes dtypes, or raises on a bad shape.
        else:
            if self._buffer is None or count > len(self._buffer):
                self._buffer = batch.new_empty(2 * count, *batch.shape[1:])
                if kept is not None:
                    self._buffer[: self._count] = kept
            self._buffer[self._count : count] = batch
        self._count = count

    def joined(self) -> Tensor | None:
        return None if self._buffer is None else self._buffer[: self._count]
