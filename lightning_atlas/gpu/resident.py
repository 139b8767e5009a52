"""Data that is decoded once and kept in a device's memory, so that a batch is one gather."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.limits import free_memory, size_texts

Reader = Callable[[np.ndarray], Tensor]
"""Row numbers to those rows, stacked."""

_BYTES_AT_ONCE = 2**25


def take_rows(table: Tensor, rows: np.ndarray) -> Tensor:
    return table.index_select(0, torch.from_numpy(rows).to(table.device, non_blocking=True))


def free_bytes(device: torch.device, local_processes: int) -> int:
    """Each process has a GPU to itself, while those on the CPU share the machine's memory."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return free_memory() // local_processes


class ResidentTables:
    """Keeps tables on `device`, in the order they are asked for, as long as all fit in `room`."""

    def __init__(self, device: torch.device, room: float, warn: Callable[[str], None]) -> None:
        self.device, self.room, self.warn = device, room, warn
        self.tables: dict[int, Tensor] = {}
        self.streams_some = False
        # The owner is held so that no other object can get its id.
        self._readers: dict[tuple[int, str], tuple[object, Reader]] = {}

    def reader(self, owner: object, name: str, num_rows: int, read: Reader) -> Reader:
        """Gives the rows that `read` gives. `owner` and `name` identify the table."""
        key = id(owner), name
        if key not in self._readers:
            number = len(self._readers)
            self._keep(number, name, num_rows, read)
            self._readers[key] = owner, partial(self._rows, number, read)
        return self._readers[key][1]

    def _rows(self, number: int, read: Reader, rows: np.ndarray) -> Tensor:
        """A Trainer keeps its loaders, so they must work after `tables` is cleared."""
        return take_rows(self.tables[number], rows) if number in self.tables else read(rows)

    def _keep(self, number: int, name: str, num_rows: int, read: Reader) -> None:
        first = read(np.zeros(1, np.int64))
        size = num_rows * first.nbytes
        if size > self.room:
            self.streams_some = True
            needed, room = size_texts(size, self.room)
            self.warn(
                f"FastPath streams {num_rows:,} {name} batch by batch, because they take "
                f"{needed} and memory_share leaves {room}."
            )
            return
        table = torch.empty(num_rows, *first.shape[1:], dtype=first.dtype, device=self.device)
        step = max(_BYTES_AT_ONCE // first.nbytes, 1)
        for start in range(0, num_rows, step):
            rows = np.arange(start, min(start + step, num_rows))
            table.narrow(0, start, len(rows)).copy_(read(rows))
        self.tables[number], self.room = table, self.room - size
