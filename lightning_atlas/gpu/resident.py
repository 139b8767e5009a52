"""Data that is decoded once and kept in a device's memory, so that a batch is one gather."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.limits import free_memory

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
        self.kept = self.streamed = 0
        # The owner is held so that no other object can get its id.
        self._readers: dict[tuple[int, str], tuple[object, Reader]] = {}

    def reader(self, owner: object, name: str, num_rows: int, read: Reader) -> Reader:
        """Gives the rows that `read` gives. `owner` and `name` identify the table."""
        key = id(owner), name
        if key not in self._readers:
            self._readers[key] = owner, self._keep(name, num_rows, read)
        return self._readers[key][1]

    def _keep(self, name: str, num_rows: int, read: Reader) -> Reader:
        first = read(np.zeros(1, np.int64))
        size = num_rows * first.nbytes
        if size > self.room:
            self.streamed += 1
            self.warn(
                f"FastPath streams {num_rows:,} {name} batch by batch, because they take "
                f"{size / 1e6:,.0f} MB and memory_share leaves {self.room / 1e6:,.0f} MB."
            )
            return read
        table = torch.empty(num_rows, *first.shape[1:], dtype=first.dtype, device=self.device)
        step = max(_BYTES_AT_ONCE // first.nbytes, 1)
        for start in range(0, num_rows, step):
            rows = np.arange(start, min(start + step, num_rows))
            table.narrow(0, start, len(rows)).copy_(read(rows))
        self.kept, self.room = self.kept + 1, self.room - size
        return partial(take_rows, table)
