"""An episode from Python, as the frames that would be stored."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.playing.observations import as_pixels, as_vectors


def is_list(value: Any) -> bool:
    """Whether it is a list, an array or anything else with rows."""
    is_sized = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | Mapping)


def raw_frames(raw: Any, shape: Sequence[int]) -> np.ndarray:
    """`[len(raw), *shape]` from a sequence of images, or of vectors if `shape` has one side."""
    if not is_list(raw):
        raise InputError(f"Give one episode as an array or a list, not a {type(raw).__name__}.")
    if isinstance(raw, Tensor):
        raw = raw.numpy(force=True)
    if not len(raw):
        raise InputError("The episode has no frames. Give at least one.")
    if len(shape) == 1:
        vectors = as_vectors(raw, "The episode")
        if vectors.shape[1] != shape[0]:
            raise InputError(
                f"The model takes observations of {shape[0]} values, and the episode has shape "
                f"{list(np.shape(raw))}. Give [steps, {shape[0]}], flattened as by "
                "gymnasium.spaces.flatten."
            )
        return vectors
    first = np.shape(raw[0])
    if len(first) < 2 or (len(first) == 2 and first[1] <= 4):
        raise InputError(
            f"The model takes images, and the episode has shape {[len(raw), *first]}. Give "
            "[steps, height, width, channels], as in [env.render()] for one step."
        )
    return np.stack([as_pixels(image, shape, f"Frame {i}") for i, image in enumerate(raw)])
