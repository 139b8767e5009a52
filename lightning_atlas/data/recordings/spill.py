"""Columns that wait on disk, so that long recordings and many short ones take little memory."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from lightning_atlas.limits import require_disk
from lightning_atlas.storage import data_folder, writing

MEMORY_BYTES = 64 * 2**20
"""Columns stay in memory until they add up to this, so small data never touches the disk."""
_FILE_BYTES = 2**30  # Columns share files, to spare descriptors. A file goes with its last column.

Rows = range | np.ndarray


class _File:
    """An unnamed file, which the system removes however the process ends."""

    def __init__(self) -> None:
        self.folder = data_folder(None)
        with writing(self.folder / "recordings"):
            self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size, self.process, self._lock = 0, os.getpid(), threading.Lock()

    def write(self, offset: int, values: np.ndarray) -> None:
        with self._lock, writing(self.folder / "recordings"):
            self._file.seek(offset)
            self._file.write(values.view(np.uint8).data)
            self._file.flush()

    def read(self, offset: int, count: int, dtype: np.dtype) -> np.ndarray:
        """Through a brief map, which needs no seek: forked processes share the file's position."""
        if not count:
            return np.empty(0, dtype)
        skip = offset % mmap.ALLOCATIONGRANULARITY
        size = skip + count * dtype.itemsize
        with mmap.mmap(
            self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset - skip
        ) as m:
            return np.frombuffer(m, dtype, count, skip).copy()


class DiskColumn:
    """A column of numbers in a file. Indexing it reads a new array."""

    def __init__(self, file: _File, dtype: np.dtype, length: int) -> None:
        self._file, self._offset, self.dtype, self._length = file, file.size, dtype, length
        file.size += length * dtype.itemsize

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, np.ndarray):
            first, last = (rows.min(), rows.max()) if rows.size else (0, -1)
            return self[first : last + 1][rows - first]
        span = range(self._length)[rows]
        return self._file.read(self._place(span.start), len(span), self.dtype)

    def __setitem__(self, rows: slice, values: np.ndarray) -> None:
        self._file.write(self._place(rows.start or 0), np.ascontiguousarray(values, self.dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return kept, (self[:],)

    def _place(self, row: int) -> int:
        return self._offset + row * self.dtype.itemsize


Column = np.ndarray | DiskColumn


class _Room:
    """Hands out memory while there is some, and then parts of a file."""

    def __init__(self) -> None:
        self._bytes_in_memory = 0
        self._newest: weakref.ref[_File] | None = None
        self._lock = threading.RLock()

    def columns(self, count: int, length: int, dtype: np.dtype) -> list[Column]:
        size = count * length * dtype.itemsize
        with self._lock:
            if dtype.hasobject or self._bytes_in_memory + size <= MEMORY_BYTES:
                block = np.empty((count, length), dtype)
                self._count(size)
                weakref.finalize(block, self._count, -size)
                return list(block)
            file = self._newest() if self._newest else None
            if file is None or file.size > _FILE_BYTES or file.process != os.getpid():
                file = _File()
                self._newest = weakref.ref(file)
            cure = "Set XDG_CACHE_HOME to a folder on a larger disk."
            require_disk(size, file.folder, "Reading the recordings", cure)
            return [DiskColumn(file, dtype, length) for _ in range(count)]

    def _count(self, size: int) -> None:
        self._bytes_in_memory += size


empty_columns = _Room().columns


def kept(values: np.ndarray) -> Column:
    """A copy of a column, in memory or on disk. Text, and one value repeated, stay as they are."""
    if values.dtype.hasobject or values.strides == (0,):
        return values
    (column,) = empty_columns(1, len(values), values.dtype)
    column[:] = values
    return column


class Columns(MutableMapping[str, np.ndarray]):
    """Columns by name, wherever they are. Each look-up may read a whole column from disk."""

    def __init__(self, stored: Mapping[str, Column], rows: Rows | None = None) -> None:
        # Cuts of one table share `_stored`, so that thousands of trials cost little.
        self._stored, self._rows = stored, rows
        self._added: dict[str, Column] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._added:
            return self._added[name][:]
        return self._stored[name][as_index(self._rows)]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self._added[name] = kept(values)

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self._stored = {other: c for other, c in self._stored.items() if other != name}
        self._added.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._stored or name in self._added

    def __iter__(self) -> Iterator[str]:
        yield from self._stored
        yield from (name for name in self._added if name not in self._stored)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @property
    def num_rows(self) -> int:
        if self._rows is not None:
            return len(self._rows)
        return len(next(iter((self._stored or self._added).values())))

    def cut(self, rows: Rows) -> "Columns":
        """These rows of every column, without reading any."""
        if self._rows is None and self._added:
            self._stored, self._added = {**self._stored, **self._added}, {}
        part = Columns(self._stored, within(self._rows, rows))
        part.update({name: values[as_index(rows)] for name, values in self._added.items()})
        return part


def as_index(rows: Rows | None) -> slice | np.ndarray:
    if rows is None:
        return slice(None)
    return slice(rows.start, rows.stop) if isinstance(rows, range) else rows


def within(outer: Rows | None, inner: Rows) -> Rows:
    """`outer[inner]`. Ranges have a step of 1, and None stands for all rows."""
    if outer is None:
        return inner
    if isinstance(outer, np.ndarray):
        return outer[as_index(inner)]
    if isinstance(inner, range):
        return outer[inner.start : inner.stop]
    return inner + outer.start
