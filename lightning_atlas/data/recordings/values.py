"""The values of all recordings, end to end: in memory or, when large, in a memory map."""

import os
import tempfile
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from lightning_atlas.data.scaling import USUAL_LIMIT, limited
from lightning_atlas.limits import require_disk
from lightning_atlas.storage import data_folder, writing

MOST_BYTES_IN_MEMORY = 256 * 2**20
Piece = Callable[[], np.ndarray]
"""Gives some neighbouring rows, as float64 `[channels, rows]`."""


class _Scratch:
    """An unnamed file, which the system removes however the process ends."""

    def __init__(self) -> None:
        self.folder, self.size = data_folder(None), 0
        with writing(self.folder / "recordings"):
            self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, values: np.ndarray) -> None:
        cure = "Set XDG_CACHE_HOME to a folder on a larger disk."
        require_disk(values.nbytes, self.folder, "Reading the recordings", cure)
        with writing(self.folder / "recordings"):
            self._file.seek(0, os.SEEK_END)  # On Windows, mapping a file rewinds it.
            self.size += self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()

    def mapped(self, dtype: type, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        """A new map at each call, since the pages of a lasting one count as our memory."""
        return np.asarray(np.memmap(self._file, dtype, "r", offset, shape))


class Values:
    """The rows as they were read, in pieces."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.size = 0
        self._scratch: _Scratch | None = None

    def append(self, rows: np.ndarray) -> Piece:
        piece = np.array(rows.T, np.float64, order="C")
        self.size += piece.size
        if 2 * 8 * self.size <= MOST_BYTES_IN_MEMORY:
            self.pieces.append(piece.view)
        else:
            scratch = self._scratch = self._scratch or _Scratch()
            self.pieces.append(partial(scratch.mapped, np.float64, scratch.size, piece.shape))
            scratch.append(piece)
        return self.pieces[-1]

    def channel(self, index: int) -> np.ndarray:
        return channel_of(self.pieces, index)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """`[len(indices), channels]`"""
        found, first = np.empty((len(indices), len(self.pieces[0]()))), 0
        for piece in (read() for read in self.pieces):
            is_own = (indices >= first) & (indices < first + piece.shape[1])
            found[is_own] = piece[:, indices[is_own] - first].T
            first += piece.shape[1]
        return found


def channel_of(pieces: list[Piece], index: int) -> np.ndarray:
    return np.concatenate([piece()[index] for piece in pieces])


class Signal:
    """The scaled rows in float32. The centre comes off in float64, so no digits are lost.

    Args:
        values: The rows as they were read.
        scalings: `[2, channels, scalings]`: centres and scales.
        owners: Which scaling each row takes. None if there is only one.
        clip: As `limited` takes it.
    """

    def __init__(
        self, values: Values, scalings: np.ndarray, owners: np.ndarray | None, clip: float | None
    ) -> None:
        width, first, limit = scalings.shape[1], 0, clip or USUAL_LIMIT
        self.num_rows, self.num_clipped, self.clip = values.size // width, 0, clip
        # In memory a window is a few plain copies, and on disk it is one stretch of the file.
        self._scratch = _Scratch() if 4 * values.size > MOST_BYTES_IN_MEMORY else None
        self._in_memory = np.empty((width, 0 if self._scratch else self.num_rows), np.float32)
        for piece in (read() for read in values.pieces):
            rows = slice(first, first := first + piece.shape[1])
            centres, scales = scalings if owners is None else scalings[..., owners[rows]]
            scaled = piece - centres
            scaled /= scales
            far = scaled[is_far := (scaled > limit) | (scaled < -limit)]
            scaled[is_far] = limited(torch.from_numpy(far), clip).numpy()
            self.num_clipped += len(far)
            if self._scratch:
                self._scratch.append(scaled.T.astype(np.float32, order="C"))
            else:
                self._in_memory[:, rows] = scaled

    def windows(self, length: int, starts: np.ndarray) -> Tensor:
        """`[len(starts), channels, length]`"""
        every_window = sliding_window_view(self._channels(), length, axis=1)
        if self._scratch:
            return torch.from_numpy(every_window.swapaxes(0, 1)[starts]).contiguous()
        channels = np.arange(len(every_window))
        return torch.from_numpy(every_window[channels, starts[:, None]]).contiguous()

    def rows(self, indices: np.ndarray) -> Tensor:
        """`[len(indices), channels]`"""
        return torch.from_numpy(self._channels().T[indices]).contiguous()

    def _channels(self) -> np.ndarray:
        if self._scratch is None:
            return self._in_memory
        return self._scratch.mapped(np.float32, 0, (self.num_rows, len(self._in_memory))).T
