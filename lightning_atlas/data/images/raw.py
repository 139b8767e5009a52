"""New images for a trained model: files, Pillow images, arrays and tensors."""

from collections.abc import Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_atlas.data.images.archive import is_archive, read_archive
from lightning_atlas.data.images.arrays import image_stacks
from lightning_atlas.data.images.deep import IntensityRange
from lightning_atlas.data.images.files import as_square, find_images, read_image
from lightning_atlas.errors import InputError
from lightning_atlas.raw_inputs import as_numbers


def square_batches(
    raw: Any,
    batch_size: int,
    size: int,
    channels: int,
    given: IntensityRange | None = None,
    crop: bool = False,
) -> Iterator[Tensor]:
    """uint8 `[batch, channels, size, size]`, as training would have read these images."""
    squares = (
        read_image(image, size, channels, given, crop)
        if isinstance(image, Path)
        else as_square(image, size, channels, crop)
        for image in _images(raw, given)
    )
    while batch := list(islice(squares, batch_size)):
        yield torch.from_numpy(np.stack(batch)).contiguous()


def _images(
    raw: Any, given: IntensityRange | None, is_listed: bool = False
) -> Iterator[Path | Image.Image]:
    is_names = isinstance(raw, np.ndarray) and raw.ndim == 1 and raw.dtype.kind in "UO"
    if isinstance(raw, str | PathLike):
        yield from _images_at(Path(raw).expanduser(), given)
    elif isinstance(raw, Image.Image):
        yield _of_pillow(raw, given)
    elif isinstance(raw, list | tuple | Iterator) or is_names:
        for item in raw:
            is_nested = isinstance(item, list | tuple)
            yield from _images(as_numbers(item) if is_nested else item, given, is_listed=True)
    else:
        values = as_numbers(raw)
        stack = values[None] if _is_one_image(values.shape, is_listed) else values
        yield from image_stacks([stack], ["The input"], given)[0]


def _images_at(path: Path, given: IntensityRange | None) -> Iterator[Path | Image.Image]:
    if is_archive(path):
        for stack in read_archive(path, given, use_labels=False).stacks:
            yield from stack
    elif not path.is_dir():
        yield path
    elif names := find_images(path):
        yield from (path / name for name in names)
    else:
        raise InputError(f"There are no images in {path}. Name a folder with image files.")


def _of_pillow(image: Image.Image, given: IntensityRange | None) -> Path | Image.Image:
    if getattr(image, "filename", "") and getattr(image, "tile", None) and not image.tell():
        return Path(image.filename)  # type: ignore[attr-defined]  # Not loaded, so not edited.
    upright = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        return image_stacks([as_numbers(upright)[None]], ["The image"], given)[0][0]
    return upright


def _is_one_image(shape: tuple[int, ...], is_listed: bool) -> bool:
    if len(shape) != 3:
        return len(shape) == 2
    if is_listed or shape[2] in (1, 3, 4):
        return True
    if shape[0] == 3:
        raise InputError(
            f"The input has shape {list(shape)}, which is one colour image or three grey ones. "
            "Give images[None] for one image, or images[:, None] for three."
        )
    return False
