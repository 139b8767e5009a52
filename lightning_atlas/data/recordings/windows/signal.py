"""The scaled recordings, end to end in float32: in memory or, when large, in a file."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lightning_atlas.data.recordings.collection import Recordings, Scaling
from lightning_atlas.data.recordings.spill import empty_columns

MOST_BYTES_IN_MEMORY = 256 * 2**20
_VALUES_A_BLOCK = 2**22


class _Store(Protocol):
    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`[len(starts), channels, length]`"""

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """`[len(indices), channels]`"""


class Signal:
    def __init__(self, recordings: Recordings, scaling: Scaling, clip: float) -> None:
        self.num_rows, width = recordings.rows[-1].stop, len(scaling.features)
        self.size, self.num_clipped, self.clip = self.num_rows * width, 0, clip
        channels = map(self._counted, recordings.scaled_channels(scaling, clip))
        kind = _InMemory if 4 * self.size <= MOST_BYTES_IN_MEMORY else _OnDisk
        self._store: _Store = kind(channels, self.num_rows, width)

    def windows(self, starts: np.ndarray, length: int) -> Tensor:
        """`[len(starts), channels, length]`"""
        return torch.from_numpy(self._store.windows(starts, length)).contiguous()

    def rows(self, indices: np.ndarray) -> Tensor:
        """`[len(indices), channels]`"""
        return torch.from_numpy(self._store.rows(indices)).contiguous()

    def _counted(self, channel: np.ndarray) -> np.ndarray:
        self.num_clipped += int(np.count_nonzero(np.abs(channel) == np.float32(self.clip)))
        return channel


class _InMemory:
    """Channel after channel, so that a window is a few plain copies."""

    def __init__(self, channels: Iterable[np.ndarray], num_rows: int, width: int) -> None:
        self.values = np.empty((width, num_rows), np.float32)
        for index, channel in enumerate(channels):
            self.values[index] = channel

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        channels = np.arange(len(self.values))
        return sliding_window_view(self.values, length, axis=1)[channels, starts[:, None]]

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return self.values.T[indices]


class _OnDisk:
    """Row after row, so that a window is one read. A memory map's pages would count as ours."""

    def __init__(self, channels: Iterable[np.ndarray], num_rows: int, width: int) -> None:
        (self.values,) = empty_columns(1, num_rows * width, np.dtype(np.float32))
        self.width, step = width, max(_VALUES_A_BLOCK // width, 1)
        blocks = [range(num_rows)[start : start + step] for start in range(0, num_rows, step)]
        # Channels come one at a time, so each block is filled by channel and then transposed.
        for index, channel in enumerate(channels):
            for rows in blocks:
                start = rows.start * width + index * len(rows)
                self.values[start : start + len(rows)] = channel[rows.start : rows.stop]
        for rows in blocks:
            block = slice(rows.start * width, rows.stop * width)
            self.values[block] = self.values[block].reshape(width, -1).T.ravel()

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        return np.stack([self._read(start, length) for start in starts]).swapaxes(1, 2)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        return np.concatenate([self._read(run[0], len(run)) for run in runs])

    def _read(self, start: int, length: int) -> np.ndarray:
        return self.values[start * self.width : (start + length) * self.width].reshape(length, -1)
