"""Observations as they are stored: uint8 `[channels, height, width]`, or float32 `[values]`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from lightning_atlas.errors import InputError

_SMALLEST_GREY_IMAGE = 16
_LARGEST_FRACTION = 4


def looks_like_image(shape: Sequence[int]) -> bool:
    """Whether one observation of this shape is a picture, and not a small table of numbers."""
    return len(shape) > 2 or (len(shape) == 2 and min(shape) >= _SMALLEST_GREY_IMAGE)


def as_pixels(image: Any, shape: Sequence[int], where: str) -> np.ndarray:
    """An image in gymnasium's order, at any size, as uint8 of `shape`.

    Each new pixel is the mean of the area that it covers, so a thin rod fades but stays in place.
    """
    values = np.asarray(image)
    values = values[..., 0] if values.shape[2:] == (1,) else values
    is_image = values.ndim == 2 or values.shape[2:] in ((3,), (4,))
    if not (is_image and values.size and values.dtype.kind in "buif"):
        raise InputError(
            f"{where} has shape {list(values.shape)}, and an image is numbers in the shape "
            "[height, width] or [height, width, 1, 3 or 4]. Put the channels last, and give "
            "single frames, not stacks."
        )
    channels, height, width = shape
    picture = Image.fromarray(_as_bytes(values, where)).convert("L" if channels == 1 else "RGB")
    resized = np.asarray(picture.resize((width, height), Image.Resampling.BOX))
    return resized.reshape(height, width, channels).transpose(2, 0, 1)


def as_vectors(values: Any, where: str) -> np.ndarray:
    """Some observations as float32 `[observations, values]`."""
    try:
        with np.errstate(over="ignore"):
            vectors = np.asarray(values, np.float32).reshape(len(values), -1)
    except (TypeError, ValueError):
        raise InputError(
            f"{where} must hold numbers of one shape. Use gymnasium.spaces.flatten on each "
            "observation."
        ) from None
    if not np.isfinite(vectors).all():
        raise InputError(f"{where} has an observation that is NaN or infinite. Mend or remove it.")
    return vectors


def _as_bytes(values: np.ndarray, where: str) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if not 0 <= values.min() <= values.max() <= 255:
        raise InputError(
            f"{where} has pixels from {values.min():.4g} to {values.max():.4g}. "
            "Give them from 0 to 255, or as floats from 0 to 1."
        )
    is_fraction = values.dtype.kind in "bf" and values.max() < _LARGEST_FRACTION
    if is_fraction and values.max() > 1.001:
        raise InputError(
            f"{where} has floats up to {values.max():.4g}, which as bytes would be black. "
            "Clip them to 1, or give uint8 from 0 to 255."
        )
    return (values * (255.0 if is_fraction else 1.0)).round().astype(np.uint8)
