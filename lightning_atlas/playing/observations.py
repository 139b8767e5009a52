"""Observations as they are stored: images `[channels, height, width]`, or float32 `[values]`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from lightning_atlas.errors import InputError

_SMALLEST_GREY_IMAGE = 16
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_BYTE_LUMA = (_LUMA * 2**16).round() / 2**16  # Pillow's weights. Their sums are exact in float32.


def looks_like_image(shape: Sequence[int]) -> bool:
    """Whether one observation of this shape is a picture, and not a small table of numbers."""
    return len(shape) > 2 or (len(shape) == 2 and min(shape) >= _SMALLEST_GREY_IMAGE)


def as_pixels(image: Any, shape: Sequence[int], where: str) -> np.ndarray:
    """An image in gymnasium's order, at any size, in `shape`. It is uint8, or float32 if its
    range is not known yet, as for floats and uint16.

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
    values = without_alpha(values, 3, where) if values.ndim == 3 else values
    channels, height, width = shape

    def resized(picture: Image.Image) -> np.ndarray:
        fits = picture.size == (width, height)
        return np.asarray(
            picture if fits else picture.resize((width, height), Image.Resampling.BOX)
        )

    if values.dtype.kind != "f" and values.dtype.type is not np.uint16:
        if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= 255:
            raise InputError(f"{where} has whole numbers outside 0 to 255. Give uint16 or floats.")
        values = (255 * values if values.dtype == bool else values).astype(np.uint8, copy=False)
        if (*values.shape, channels) == (height, width, 3, 1):  # As Pillow would, but faster.
            values = (values.reshape(-1, 3).astype(np.float32) @ _BYTE_LUMA + 0.5).astype(np.uint8)
        elif values.shape != (height, width, channels):
            values = resized(Image.fromarray(values).convert("L" if channels == 1 else "RGB"))
        # A copy, since an environment may draw its next frame into the same array.
        return values.reshape(height, width, channels).transpose(2, 0, 1).copy()
    values = values.astype(np.float32, copy=False)
    values = values @ _LUMA if values.ndim == 3 and channels == 1 else values
    planes = np.atleast_3d(values).transpose(2, 0, 1)
    return np.broadcast_to(_finite([resized(Image.fromarray(p)) for p in planes], where), shape)


def without_alpha(values: np.ndarray, colours: int, where: str) -> np.ndarray:
    """An array does not say what a further band is, so it may only be dropped if it is constant."""
    if (extra := values[..., colours:]).size and extra.min() != extra.max():
        raise InputError(
            f"{where} has {values.shape[-1]} channels, and the last could be transparency, another "
            "band or another frame. Give grey or RGB alone, and single frames, not stacks."
        )
    return values[..., :colours]


def as_vectors(values: Any, where: str) -> np.ndarray:
    """Some observations as float32 `[observations, values]`."""
    values = np.ma.filled(values.astype(float), np.nan) if np.ma.isMaskedArray(values) else values
    try:
        with np.errstate(over="ignore"):
            vectors = np.asarray(values, np.float32).reshape(len(values), -1)
    except (TypeError, ValueError):
        raise InputError(
            f"{where} must hold numbers of one shape. Use gymnasium.spaces.flatten on each "
            "observation."
        ) from None
    return _finite(vectors, where)


def _finite(values: Any, where: str) -> Any:
    if not np.isfinite(values).all():
        raise InputError(f"{where} has values that are missing, NaN or infinite. Mend or cut them.")
    return values
