"""Episodes of compressed frames, numbered from 0 across all episodes and read on demand."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
import zstandard
from torch import Tensor

from lightning_atlas.data.atari.emulator import SCREEN_WIDTH
from lightning_atlas.data.atari.rollout import DamagedRollout, Rollout


class Frames(Protocol):
    episode_lengths: np.ndarray
    shape: tuple[int, ...]

    def read(self, indices: np.ndarray) -> Tensor:
        """uint8 `[len(indices), *shape]`"""

    def fingerprints(self) -> np.ndarray:
        """16 bytes for each frame, equal for equal frames."""


class CachedFrames:
    """The frames of several cache files, one file after another."""

    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        self._rollouts = [rollout for rollout in rollouts if rollout.num_frames]
        self._starts = np.cumsum([0, *(rollout.num_frames for rollout in self._rollouts)])
        self.episode_lengths = np.concatenate([rollout.episode_lengths for rollout in rollouts])
        self.episode_origins = [
            (emulator, episode)
            for emulator, rollout in enumerate(rollouts)
            for episode in range(len(rollout.episode_lengths))
        ]
        """They stay the same when more steps are played, because a rollout only grows."""
        (first,) = self._rollouts[0].packed_frames(np.array([0]))
        height = zstandard.frame_content_size(first) // SCREEN_WIDTH
        self.shape: tuple[int, ...] = (1, height, SCREEN_WIDTH)

    def read(self, indices: np.ndarray) -> Tensor:
        frames = torch.empty(len(indices), *self.shape, dtype=torch.uint8)
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        for owner in np.unique(owners):
            rollout, rows = self._rollouts[owner], np.flatnonzero(owners == owner)
            try:
                unpack(rollout.packed_frames(indices[rows] - self._starts[owner]), frames, rows)
            except zstandard.ZstdError as error:
                raise DamagedRollout(rollout.path) from error
        return frames

    def fingerprints(self) -> np.ndarray:
        return np.concatenate([part.records()["fingerprint"].copy() for part in self._rollouts])

    def ram(self, addresses: Sequence[int]) -> np.ndarray:
        """uint8 `[frames, len(addresses)]`"""
        return np.concatenate([part.records()["ram"][:, addresses] for part in self._rollouts])


def unpack(packed_frames: Iterable[bytes], frames: Tensor, rows: Iterable[int]) -> None:
    """Decompress each of `packed_frames` into its row of `frames`."""
    decompress = zstandard.ZstdDecompressor().decompress
    pixels = frames.flatten(1).numpy()
    for packed_frame, row in zip(packed_frames, rows, strict=True):
        pixels[row] = np.frombuffer(decompress(packed_frame), np.uint8)
