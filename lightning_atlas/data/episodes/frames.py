"""Episodes of compressed frames, numbered from 0 across all episodes and read on demand."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
import zstandard
from torch import Tensor

from lightning_atlas.data.episodes.rollout import DamagedRollout, Rollout
from lightning_atlas.errors import InputError
from lightning_atlas.playing.steps import FramePacker


class Frames(Protocol):
    episode_lengths: np.ndarray
    shape: tuple[int, ...]

    def read(self, indices: np.ndarray) -> Tensor:
        """`[len(indices), *shape]`"""

    def fingerprints(self) -> np.ndarray:
        """16 bytes for each frame, equal for equal frames."""


class CachedFrames:
    """The frames of several cache files, one file after another. One side of `shape` may be -1."""

    def __init__(self, rollouts: Sequence[Rollout], shape: Sequence[int], dtype: type) -> None:
        self._rollouts = [rollout for rollout in rollouts if rollout.num_frames]
        self._starts = np.cumsum([0, *(rollout.num_frames for rollout in self._rollouts)])
        self.episode_lengths = np.concatenate([rollout.episode_lengths for rollout in rollouts])
        self.episode_origins = [
            (number, episode)
            for number, rollout in enumerate(rollouts)
            for episode in range(len(rollout.episode_lengths))
        ]
        """They stay the same when more steps are played, because a rollout only grows."""
        (first,) = self._rollouts[0].packed_frames(np.array([0]))
        blank = bytes(zstandard.frame_content_size(first))
        example: np.ndarray = np.frombuffer(blank, dtype).reshape(shape)
        self.shape: tuple[int, ...] = example.shape
        self._dtype = example.dtype

    def read(self, indices: np.ndarray) -> Tensor:
        frames = np.empty((len(indices), *self.shape), self._dtype)
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        for owner in np.unique(owners):
            rollout, rows = self._rollouts[owner], np.flatnonzero(owners == owner)
            try:
                _unpack(rollout.packed_frames(indices[rows] - self._starts[owner]), frames, rows)
            except zstandard.ZstdError as error:
                raise DamagedRollout(rollout.path) from error
        return torch.from_numpy(frames)

    def fingerprints(self) -> np.ndarray:
        return np.concatenate([part.records()["fingerprint"].copy() for part in self._rollouts])

    def notes(self) -> Iterator[np.ndarray]:
        """uint8 `[frames, bytes]` for each file."""
        return (part.records()["notes"] for part in self._rollouts)


class GivenFrames:
    """A compressed copy of some episodes, in memory."""

    shape: tuple[int, ...]
    _dtype: np.dtype

    def __init__(self, episodes: Iterable[tuple[str, Iterable[np.ndarray]]]) -> None:
        """`episodes` has each one's name for messages, and its frames, which are of one dtype."""
        pack, lengths = FramePacker(), []
        self._fingerprints = bytearray()
        self._packed_frames: list[bytes] = []
        for name, frames in episodes:
            start = len(self._packed_frames)
            for position, frame in enumerate(frames):
                if not self._packed_frames:
                    self.shape, self._dtype = frame.shape, frame.dtype
                if frame.shape != self.shape:
                    raise InputError(
                        f"Frame {position} of {name} has shape {frame.shape}, and the first has "
                        f"{self.shape}. Give frames of one shape."
                    )
                fingerprint, packed_frame = pack(frame)
                self._fingerprints += fingerprint
                self._packed_frames.append(packed_frame)
            lengths.append(len(self._packed_frames) - start)
            if not lengths[-1]:
                raise InputError(f"There are no frames in {name}. Remove it.")
        self.episode_lengths = np.array(lengths, np.int64)

    def read(self, indices: np.ndarray) -> Tensor:
        frames = np.empty((len(indices), *self.shape), self._dtype)
        _unpack((self._packed_frames[index] for index in indices), frames, range(len(indices)))
        return torch.from_numpy(frames)

    def fingerprints(self) -> np.ndarray:
        return np.frombuffer(self._fingerprints, "V16")


def _unpack(packed_frames: Iterable[bytes], frames: np.ndarray, rows: Iterable[int]) -> None:
    """Decompress each of `packed_frames` into its row of `frames`."""
    decompress = zstandard.ZstdDecompressor().decompress
    for packed_frame, row in zip(packed_frames, rows, strict=True):
        values = np.frombuffer(decompress(packed_frame), frames.dtype)
        frames[row] = values.reshape(frames.shape[1:])
