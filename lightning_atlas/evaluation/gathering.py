"""Computing something for every batch, with the work split among the processes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from torch import Tensor
from tqdm import tqdm

from lightning_atlas import distributed

_QUIET_SECONDS = 10


def dealt(batches: Iterable[Any], first_turn: int = 0) -> Iterator[tuple[int, Any]]:
    """This process's batches, with their positions. A sequence makes only those."""
    count = distributed.world_size()
    start = (distributed.rank() - first_turn) % count
    if isinstance(batches, Sequence):
        return ((position, batches[position]) for position in range(start, len(batches), count))
    return islice(enumerate(batches), start, None, count)


def gathered(
    batches: Iterable[Any], compute: Callable[[Any], Sequence[Tensor]], first_turn: int = 0
) -> tuple[Tensor, ...]:
    """The rows of each tensor that `compute` gives, in the batches' order, on the CPU.

    Every process gets the whole result. It is empty if there are no batches. `first_turn` says
    who starts, so that many short streams don't all fall to one process.
    """
    columns: dict[int, Rows] = defaultdict(Rows)
    positions: dict[int, list[int]] = defaultdict(list)
    for position, batch in _shown_if_slow(dealt(batches, first_turn), sized_len(batches)):
        for column, values in enumerate(compute(batch)):
            columns[column].add(values.cpu())
            positions[column] += [position] * len(values)
    if distributed.world_size() == 1:
        return tuple(rows.joined() for rows in columns.values())

    def in_order(column: int) -> Tensor:
        turns = torch.tensor(positions[column], dtype=torch.int64)
        own = (columns[column].joined(), turns) if columns else (None, None)
        rows, places = map(distributed.gather_rows, own)
        assert rows is not None
        assert places is not None
        return rows[places.argsort(stable=True)]

    return tuple(map(in_order, range(max(distributed.gather_objects(len(columns))))))


def _shown_if_slow(own: Iterable[Any], total: int | None) -> Iterable[Any]:
    """A large model can take minutes. The bar appears only in a terminal."""
    if distributed.rank():
        return own
    share = total and -(-total // distributed.world_size())
    pace = dict.fromkeys(("delay", "mininterval"), _QUIET_SECONDS)  # Rich keeps every redraw.
    return tqdm(own, "Measuring", share, False, unit="batch", disable=None, **pace)


class Rows:
    """`torch.cat` of the batches that were added, in one plain tensor on the CPU that doubles.

    Keeping a list of small tensors would fragment the memory that each large batch of inputs
    frees, and could cost a whole batch of inputs for each entry.
    """

    def __init__(self) -> None:
        self._buffer, self._count = torch.empty(0, device="cpu"), 0

    def add(self, batch: Tensor) -> None:
        kept, count = self.joined(), self._count + len(batch)
        if not self._count or count > len(self._buffer) or batch.dtype != kept.dtype:
            dtype = torch.result_type(kept, batch) if self._count else batch.dtype
            self._buffer = kept.new_empty(2 * count, *batch.shape[1:], dtype=dtype)
            self._buffer[: self._count] = kept.view(self._count, *batch.shape[1:])
        self._buffer[self._count : count], self._count = batch, count

    def joined(self) -> Tensor:
        return self._buffer[: self._count]
