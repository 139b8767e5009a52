"""From stored frames to a model's inputs: stacked within their episode, and scaled."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.recordings.collection import centre_and_scale
from lightning_atlas.gpu.resident import Reader

_MOST_SCALING_FRAMES = 100_000
_BACKGROUND_FRAMES = 1024
_CLIP = 20.0


class Preparation(NamedTuple):
    """All that a checkpoint needs to prepare new episodes as it prepared those of training."""

    frame_shape: list[int]
    frame_stack: int
    centre: list[float]
    """For pixels, the flattened background, or nothing if that is left in."""
    scale: list[float]
    """Empty for pixels."""

    def inputs(self, read: Reader, frames: np.ndarray, first_frames: np.ndarray) -> Tensor:
        """Each of `frames` after those before it. An episode's first stands in for earlier ones."""
        earlier = frames[:, None] + np.arange(1 - self.frame_stack, 1)
        stacks = read(np.maximum(earlier, first_frames[:, None]).ravel())
        if self.scale:
            centre, scale = torch.tensor([self.centre, self.scale], device=stacks.device)
            stacks = ((stacks - centre) / scale).clamp_(-_CLIP, _CLIP)
        elif self.centre:
            background = stacks.new_tensor(self.centre).view(self.frame_shape)
            stacks = stacks.maximum(background) - stacks.minimum(background)
        return stacks.reshape(len(frames), -1, *self.frame_shape[1:])


def fit_preparation(
    frames: Frames, training: np.ndarray, frame_stack: int, subtract_background: bool
) -> Preparation:
    """The vectors' scaling and the pixels' background are those of the `training` frames."""
    if len(frames.shape) > 1:
        background = []
        if subtract_background:
            sample = frames.read(at_most(training, _BACKGROUND_FRAMES))
            background = sample.median(dim=0).values.flatten().tolist()
        return Preparation(list(frames.shape), frame_stack, background, [])
    values = frames.read(at_most(training, _MOST_SCALING_FRAMES)).numpy()
    centre, scale = zip(*map(centre_and_scale, values.T), strict=True)
    return Preparation(list(frames.shape), frame_stack, list(centre), list(scale))


def at_most(frames: np.ndarray, most: int) -> np.ndarray:
    """In order, and drawn at random: a fixed step could match a rhythm."""
    if len(frames) <= most:
        return frames
    return np.sort(np.random.default_rng(0).choice(frames, most, replace=False))
