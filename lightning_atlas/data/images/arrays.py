"""Images that come as arrays: the order of their axes, and their values of black and white."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_atlas.data.images.deep import IntensityRange, with_alpha
from lightning_atlas.errors import AtlasWarning, InputError

_BANDS = ((1, 3), (4,), (2,))
"""How many values a pixel can have. A side of 3 is likelier to be the channels than one of 4."""
_DIMMEST = 16
"""Values that end between 1 and this are neither fractions nor bytes."""


@dataclass(frozen=True)
class ImageStack:
    """Images of one size, each converted to 8 bits when it is asked for."""

    values: np.ndarray
    """`[images, height, width, bands]`"""
    levels: IntensityRange
    name: str

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[Image.Image]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Image.Image:
        pixels = self.values[index]
        if pixels.dtype == np.uint8:
            return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        deep = with_alpha(pixels, "L" if pixels.shape[2] < 3 else "RGB", 1, False)
        if deep.alpha is not None:
            opaque = 2**16 - 1 if pixels.dtype == np.uint16 else self.levels[1]
            deep.alpha = (pixels[..., -1:] / np.float32(opaque)).clip(0, 1)
        return deep.to_8_bits(Path(self.name), self.levels)


def image_stacks(
    arrays: Sequence[np.ndarray], names: Sequence[str], given: IntensityRange | None
) -> list[ImageStack]:
    """Arrays of `[images, height, width]`, with channels first, last or absent.

    Those of one type share their black and white, so that a dark one is not read as fractions.
    """
    shaped = [_channels_last(array, name) for array, name in zip(arrays, names, strict=True)]
    levels = {}
    for dtype in {array.dtype for array in arrays}:
        alike = [index for index, array in enumerate(arrays) if array.dtype == dtype]
        levels[dtype] = _levels([arrays[index] for index in alike], names[alike[0]], given)
    return [ImageStack(a, levels[a.dtype], name) for a, name in zip(shaped, names, strict=True)]


def _channels_last(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim == 3:
        return array[..., None]
    shape = list(array.shape)
    for bands in _BANDS if array.ndim == 4 else ():
        is_first, is_last = shape[1] in bands, shape[3] in bands
        if is_first and is_last:
            raise InputError(
                f"{name} has shape {shape}, so its channels could be first or last. Enlarge the "
                "images, or give them as files."
            )
        if is_first or is_last:
            return array if is_last else array.transpose(0, 2, 3, 1)
    if array.ndim >= 4:
        raise InputError(
            f"{name} has shape {shape}: 3D volumes, or images of many bands, which are not "
            "supported. Give grey or RGB images, such as one slice of each volume."
        )
    raise InputError(
        f"{name} has shape {shape}. Give [images, height, width], with or without a channel axis."
    )


def _levels(
    arrays: Sequence[np.ndarray], name: str, given: IntensityRange | None
) -> IntensityRange:
    dtype = arrays[0].dtype
    if dtype in (np.uint8, np.bool_):  # As for files, a range applies only beyond 8 bits.
        return 0, 255 if dtype == np.uint8 else 1
    low, high = min(float(a.min()) for a in arrays), max(float(a.max()) for a in arrays)
    found = f"{name} is {dtype} with values from {low:g} to {high:g}"
    if given is not None:
        black, white = given
        is_rescaled = dtype.kind == "f" and low >= 0 and 0 < high <= 1 and white - black > _DIMMEST
        if is_rescaled or (low < high and (high <= black or low >= white)):
            raise InputError(
                f"{found}, and intensity_range is [{black:g}, {white:g}]. Give values in those "
                "units, or uint8 images."
            )
        return given
    if dtype.kind == "u" and dtype.itemsize == 2:
        if 0 < high < 2**14:
            message = (
                f"{found} of 65535, so its images will be nearly black. Convert them to uint8, or "
                "train with intensity_range."
            )
            warnings.warn(message, AtlasWarning, stacklevel=1)
        return 0, 2**16 - 1
    if dtype.kind == "f" and low >= -0.002 and high <= 1.002:  # To within half a level.
        return 0, 1
    if low >= 0 and high <= 255 and (dtype.kind != "f" or high >= _DIMMEST):
        return 0, 255
    raise InputError(
        f"{found}, so black and white are unknown. Give values from 0 to 255, or floats from 0 "
        "to 1, without any normalisation. For other units, train with intensity_range."
    )
