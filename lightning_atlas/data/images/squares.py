"""Any image, as a file, a Pillow image or an array, made into a square of 8 bits."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lightning_atlas.data.files import reading
from lightning_atlas.data.history.hashes import content_key
from lightning_atlas.data.images.arrays import images_in, is_archive, list_archive
from lightning_atlas.data.images.files import decode, find_images, of_pillow
from lightning_atlas.data.images.levels import Extent, Levels, Pixels
from lightning_atlas.errors import InputError
from lightning_atlas.raw_inputs import as_numbers

AnyImage = Path | Image.Image | Pixels

_PARTS, _PART_BYTES = 8, 2**15
_COMPARED_SIDE = 32


def as_square(image: AnyImage, size: int, channels: int, levels: Levels, crop: bool) -> np.ndarray:
    """Laid over white, and stretched or cropped: uint8 `[channels, size, size]`."""
    image = decode(image, size) if isinstance(image, Path) else image
    image = levels.to_8_bits(image) if isinstance(image, Pixels) else image
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = image if image.mode in ("L", "RGB") else image.convert("RGB")
    image = image.convert("L") if channels == 1 else image
    to_square = ImageOps.fit if crop else Image.Image.resize
    pixels = np.asarray(to_square(image, (size, size), Image.Resampling.BICUBIC))
    return np.broadcast_to(np.atleast_3d(pixels).transpose(2, 0, 1), (channels, size, size))


def inspect(image: AnyImage) -> tuple[int, Extent | None]:
    """A hash of the pixels, and their extent unless the file states one."""
    image = decode(image, _COMPARED_SIDE) if isinstance(image, Path) else image
    if isinstance(image, Pixels):
        is_known = image.white or image.values.dtype in (np.uint8, np.bool_)
        return content_key(image.values), None if is_known else image.extent()
    return content_key((image.convert("RGB") if image.mode == "P" else image).tobytes()), None


def key_of(image: Path | Pixels) -> int:
    """A hash without decoding. Of a large file, the size and eight evenly spaced parts count."""
    if isinstance(image, Pixels):
        return content_key(image.values)
    with reading(image), image.open("rb", buffering=0) as file:
        if (size := os.fstat(file.fileno()).st_size) <= _PARTS * _PART_BYTES:
            return content_key(file.read())
        parts = [str(size).encode()]
        for part in range(_PARTS):
            file.seek((size - _PART_BYTES) * part // (_PARTS - 1))
            parts.append(file.read(_PART_BYTES))
        return content_key(*parts)


def raw_images(raw: Any, is_listed: bool = False) -> Iterator[AnyImage]:
    """The images of a file, a folder, a Pillow image, an array, a tensor, or a list of them."""
    is_names = isinstance(raw, np.ndarray) and raw.ndim == 1 and raw.dtype.kind in "UO"
    if isinstance(raw, str | os.PathLike):
        if is_archive(path := Path(raw).expanduser()):
            yield from list_archive(path, use_labels=False).images
        elif path.is_dir() or "*" in str(path):
            folder, names = find_images(path)
            yield from map(folder.joinpath, names)
        else:
            yield path
    elif isinstance(raw, Image.Image):
        if getattr(raw, "filename", "") and getattr(raw, "tile", None) and not raw.tell():
            yield Path(raw.filename)  # type: ignore[attr-defined]  # Not loaded, so not edited.
        else:
            yield of_pillow(ImageOps.exif_transpose(raw) or raw, "The image")
    elif isinstance(raw, list | tuple | Iterator) or is_names:
        for item in raw:
            item = as_numbers(item) if isinstance(item, list | tuple) else item
            yield from raw_images(item, is_listed=True)
    else:
        shape = (values := as_numbers(raw)).shape
        is_one = len(shape) == 2 or (len(shape) == 3 and (is_listed or shape[2] in (1, 3, 4)))
        if len(shape) == 3 and shape[0] == 3 and not is_one:
            raise InputError(
                f"The input has shape {list(shape)}, which is one colour image or three grey ones. "
                "Give images[None] for one image, or images[:, None] for three."
            )
        yield from images_in(values[None] if is_one else values, "The input")
