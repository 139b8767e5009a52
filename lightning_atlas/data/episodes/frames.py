"""Episodes of compressed frames, numbered from 0 across all episodes and read on demand."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import zstandard
from torch import Tensor

from lightning_atlas.data.episodes.rollout import DamagedRollout, Rollout, write_rollout
from lightning_atlas.data.history.hashes import content_key
from lightning_atlas.errors import InputError
from lightning_atlas.playing.steps import packed


class Frames:
    """The frames of several rollouts, one after another. One side of `shape` may be -1."""

    def __init__(self, rollouts: Sequence[Rollout], shape: Sequence[int], dtype: Any) -> None:
        self.rollouts = rollouts
        self.episode_lengths = np.concatenate([rollout.episode_lengths for rollout in rollouts])
        self.fingerprints = np.concatenate([part.records["fingerprint"] for part in rollouts])
        self._starts = np.cumsum([0, *(len(rollout.records) for rollout in rollouts)])
        (first,) = next(r for r in rollouts if len(r.records)).packed_frames(np.array([0]))
        example = np.frombuffer(bytes(zstandard.frame_content_size(first)), dtype).reshape(shape)
        self.shape, self.dtype = example.shape, example.dtype

    def read(self, indices: np.ndarray) -> Tensor:
        frames = np.empty((len(indices), *self.shape), self.dtype)
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        decompress = zstandard.ZstdDecompressor().decompress
        target, size = frames.reshape(-1).view(np.uint8).data, frames[:1].nbytes
        for owner in np.unique(owners):
            rollout, rows = self.rollouts[owner], np.flatnonzero(owners == owner)
            contents = rollout.packed_frames(indices[rows] - self._starts[owner])
            try:
                for start, content in zip((rows * size).tolist(), contents, strict=True):
                    target[start : start + size] = decompress(content)
            except zstandard.ZstdError as error:
                raise DamagedRollout(rollout.store) from error
        return torch.from_numpy(frames)

    def row_hashes(self) -> np.ndarray:
        return self.fingerprints.view(np.uint64)[::2]

    def content_keys(self, lengths: np.ndarray) -> list[int]:
        """For stretches of these lengths, a number that only those with equal frames share."""
        return list(map(content_key, np.split(self.fingerprints, np.cumsum(lengths)[:-1])))


def played_keys(rollouts: Sequence[Rollout], play: dict[str, Any], purpose: str) -> list[int]:
    """Played episodes are known by their place, which stays when more steps lengthen them."""
    return [
        content_key(f"{sorted(play.items())} {purpose} {number, episode}".encode())
        for number, rollout in enumerate(rollouts)
        for episode in range(len(rollout.episode_lengths))
    ]


def frames_in_memory(episodes: Iterable[tuple[str, Iterable[np.ndarray]]]) -> Frames:
    """A compressed copy of each episode's frames. Its name is for messages."""
    kinds: list[tuple[tuple[int, ...], np.dtype]] = []

    def checked() -> Iterator[tuple[int, np.ndarray, bytes]]:
        for number, (name, frames) in enumerate(episodes):
            position = -1
            for position, frame in enumerate(frames):
                if not kinds:
                    kinds.append((frame.shape, frame.dtype))
                if (frame.shape, frame.dtype) != kinds[0]:
                    raise InputError(
                        f"Frame {position} of {name} is {frame.dtype} {frame.shape}, and the first "
                        f"is {kinds[0][1]} {kinds[0][0]}. Give frames of one shape and type."
                    )
                yield number, frame, b""
            if position < 0:
                raise InputError(f"There are no frames in {name}. Remove it.")
        if not kinds:
            raise InputError("There are no episodes. Give at least one.")

    rollout = write_rollout(None, {}, packed(checked()))
    return Frames([rollout], *kinds[0])
