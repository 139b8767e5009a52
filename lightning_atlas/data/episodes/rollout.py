"""A rollout: the episodes that one copy of an environment played, in a cache file or in memory.

In order: one line of JSON with the format number and the settings; each frame as a zstd frame; one
record for each frame; the number of frames; and the CRC-32 of all that came before.
"""

import io
import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from lightning_atlas.errors import InputError
from lightning_atlas.playing.steps import Step
from lightning_atlas.storage import atomic_path, check_format

FORMAT = 1

_RECORD_START = struct.Struct("<II16s")
_RECORD_FIELDS = [("size", "<u4"), ("episode", "<u4"), ("fingerprint", "V16")]
_USUAL_NOTES_SIZE = 128  # An Atari console's RAM, for files that state no size.
_COUNT, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_CHUNK_SIZE = 2**20


class DamagedRollout(InputError):
    """A cache file that is not what was written."""

    def __init__(self, path: object) -> None:
        super().__init__(f"{path} is damaged or gone. Run again, and it will be collected again.")


class Rollout:
    """A verified file, or its bytes. It holds no open file, so threads and processes can share it.

    Raises:
        DamagedRollout: If the file is damaged, or was made with other `settings`.
    """

    def __init__(self, store: Path | bytes, settings: dict[str, Any]) -> None:
        self.store = store
        with self._open() as file:
            line = file.readline(_CHUNK_SIZE)
            header = self._checked_header(line, settings)
            end = file.seek(0, os.SEEK_END) - _CHECKSUM.size
            if _CHECKSUM.pack(_checksum(file, end)) != file.read():
                raise DamagedRollout(store)
            end = file.seek(end - _COUNT.size)
            (count,) = _COUNT.unpack(file.read(_COUNT.size))
            notes_size = header.get("notes_size", _USUAL_NOTES_SIZE)
            record = np.dtype([*_RECORD_FIELDS, ("notes", "u1", (notes_size,))])
            file.seek(end - count * record.itemsize)
            self.records = np.frombuffer(file.read(count * record.itemsize), record)
            """Each frame's size, episode, fingerprint and notes, which are padded with spaces."""
        self._offsets = np.cumsum(np.append(len(line), self.records["size"]), dtype=np.int64)
        self.episode_lengths = np.unique(self.records["episode"], return_counts=True)[1]

    def packed_frames(self, indices: np.ndarray) -> Iterator[bytes]:
        starts, stops = self._offsets[indices].tolist(), self._offsets[indices + 1].tolist()
        with self._open(buffering=0) as file:
            for start, stop in zip(starts, stops, strict=True):
                file.seek(start)
                yield file.read(stop - start)

    def _open(self, buffering: int = -1) -> IO[bytes]:
        if isinstance(self.store, bytes):
            return io.BytesIO(self.store)
        try:
            return self.store.open("rb", buffering)
        except FileNotFoundError as error:
            raise DamagedRollout(self.store) from error
        except OSError as error:
            cause = f"Cannot read {self.store}: {error.strerror}."
            raise InputError(f"{cause} Choose another data_dir.") from error

    def _checked_header(self, line: bytes, settings: dict[str, Any]) -> dict[str, Any]:
        try:
            header = json.loads(line)
            is_newer = header["format"] > FORMAT
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DamagedRollout(self.store) from error
        if is_newer:
            check_format(header["format"], FORMAT, str(self.store))
        if any(header.get(name) != value for name, value in settings.items()):
            raise DamagedRollout(self.store)
        return header


def write_rollout(
    path: Path | None, settings: dict[str, Any], steps: Iterable[Step], min_episode_frames: int = 1
) -> Rollout:
    """Store the episodes that are long enough, finished or not. No `path` keeps them in memory."""
    if path is None:
        _write(content := io.BytesIO(), settings, steps, min_episode_frames)
        return Rollout(content.getvalue(), settings)
    with atomic_path(path) as temporary, temporary.open("w+b") as file:
        _write(file, settings, steps, min_episode_frames)
    return Rollout(path, settings)


def _write(file: IO[bytes], settings: dict[str, Any], steps: Iterable[Step], least: int) -> None:
    def header(notes_size: int) -> bytes:
        return json.dumps({"format": FORMAT, **settings, "notes_size": notes_size}).encode()

    room = len(header(2**32))  # The header is written last, when the longest notes are known.
    file.seek(room + 1)
    table: list[bytes] = []
    for _, episode in groupby(steps, lambda step: step.episode):
        start, records = file.tell(), []
        for number, fingerprint, notes, packed_frame in episode:
            file.write(packed_frame)
            records.append(_RECORD_START.pack(len(packed_frame), number, fingerprint) + notes)
        if len(records) >= least:
            table += records
        else:
            file.seek(start)
    record_size = max(map(len, table), default=_RECORD_START.size)
    file.writelines(record.ljust(record_size) for record in table)
    file.write(_COUNT.pack(len(table)))
    size = file.truncate()
    file.seek(0)
    file.write(header(record_size - _RECORD_START.size).ljust(room) + b"\n")
    file.write(_CHECKSUM.pack(_checksum(file, size)))


def _checksum(file: IO[bytes], size: int) -> int:
    """The CRC-32 of the first `size` bytes. Leaves the file just after them."""
    file.seek(0)
    checksum = 0
    for start in range(0, size, _CHUNK_SIZE):
        checksum = zlib.crc32(file.read(min(_CHUNK_SIZE, size - start)), checksum)
    return checksum
