"""The cache file of one rollout: the episodes that one copy of an environment played.

In order: one line of JSON with the format number and the settings; each frame as a zstd frame; one
record for each frame; the number of frames; and the CRC-32 of all that came before.
"""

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
_USUAL_NOTES_SIZE = 128  # An Atari console's RAM. Files from the first releases state no size.
_COUNT, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_TRAILER_SIZE = _COUNT.size + _CHECKSUM.size
_CHUNK_SIZE = 2**20


class DamagedRollout(InputError):
    """A cache file that is not what was written."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged or gone. Run again, and it will be collected again.")


def write_rollout(
    path: Path, settings: dict[str, Any], steps: Iterable[Step], min_episode_frames: int = 1
) -> None:
    """Store the episodes among `steps` that are long enough, an unfinished last one included."""

    def header(notes_size: int) -> bytes:
        return json.dumps({"format": FORMAT, **settings, "notes_size": notes_size}).encode()

    with atomic_path(path) as temporary, temporary.open("w+b") as file:
        room = len(header(2**32))  # The header is written last, when the longest notes are known.
        file.seek(room + 1)
        table: list[bytes] = []
        for _, episode in groupby(steps, lambda step: step.episode):
            start, records = file.tell(), []
            for number, fingerprint, notes, packed_frame in episode:
                file.write(packed_frame)
                records.append(_RECORD_START.pack(len(packed_frame), number, fingerprint) + notes)
            if len(records) >= min_episode_frames:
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


class Rollout:
    """A verified cache file. It holds no open file, so it can be pickled and shared by threads.

    Raises:
        DamagedRollout: If the file is damaged, or was made with other `settings`.
    """

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        with self._open() as file:
            header = file.readline(_CHUNK_SIZE)
            self._check_header(header, settings)
            size = file.seek(0, os.SEEK_END)
            checksum = _checksum(file, size - _CHECKSUM.size)
            if file.read() != _CHECKSUM.pack(checksum):
                raise DamagedRollout(path)
            file.seek(size - _TRAILER_SIZE)
            (self.num_frames,) = _COUNT.unpack(file.read(_COUNT.size))
        notes = "notes", "u1", (json.loads(header).get("notes_size", _USUAL_NOTES_SIZE),)
        self._record = np.dtype(
            [("size", "<u4"), ("episode", "<u4"), ("fingerprint", "V16"), notes]
        )
        self._table_start = size - _TRAILER_SIZE - self.num_frames * self._record.itemsize
        records = self.records()
        self._offsets = np.cumsum(np.append(len(header), records["size"]), dtype=np.int64)
        self.episode_lengths = np.unique(records["episode"], return_counts=True)[1]

    def records(self) -> np.ndarray:
        """Each frame's size, episode, fingerprint and notes, which are padded with spaces."""
        with self._open() as file:
            file.seek(self._table_start)
            table = file.read(self.num_frames * self._record.itemsize)
        if len(table) < self.num_frames * self._record.itemsize:
            raise DamagedRollout(self.path)
        return np.frombuffer(table, self._record)

    def packed_frames(self, indices: np.ndarray) -> Iterator[bytes]:
        starts, stops = self._offsets[indices].tolist(), self._offsets[indices + 1].tolist()
        with self._open(buffering=0) as file:
            for start, stop in zip(starts, stops, strict=True):
                file.seek(start)
                yield file.read(stop - start)

    def _open(self, buffering: int = -1) -> IO[bytes]:
        try:
            return self.path.open("rb", buffering)
        except FileNotFoundError as error:
            raise DamagedRollout(self.path) from error
        except OSError as error:
            raise InputError(
                f"Cannot read {self.path}: {error.strerror}. Choose another data_dir."
            ) from error

    def _check_header(self, line: bytes, settings: dict[str, Any]) -> None:
        try:
            header = json.loads(line)
            is_newer = header["format"] > FORMAT
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DamagedRollout(self.path) from error
        if is_newer:
            check_format(header["format"], FORMAT, self.path)
        if any(header.get(name) != value for name, value in settings.items()):
            raise DamagedRollout(self.path)


def _checksum(file: IO[bytes], size: int) -> int:
    """The CRC-32 of the first `size` bytes. Leaves the file just after them."""
    file.seek(0)
    checksum = 0
    for start in range(0, size, _CHUNK_SIZE):
        checksum = zlib.crc32(file.read(min(_CHUNK_SIZE, size - start)), checksum)
    return checksum
