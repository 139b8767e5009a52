"""Finding image files, and decoding whatever form they are in to 8-bit squares."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lightning_atlas.data.images.deep import DeepImage, IntensityRange, read_deep, read_tiff
from lightning_atlas.errors import InputError

SUFFIXES_BY_FORMAT = {
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "PNG": (".png",),
    "TIFF": (".tif", ".tiff"),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "WEBP": (".webp",),
    "PPM": (".pbm", ".pgm", ".ppm", ".pnm"),
}
SUFFIXES = tuple(suffix for suffixes in SUFFIXES_BY_FORMAT.values() for suffix in suffixes)


def find_images(folder: Path) -> list[str]:
    """The sorted, relative names of the images under `folder`. Hidden files are passed over."""
    return sorted(_walk(folder, "", frozenset()))


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if folder.resolve() in ancestors:  # A symbolic link to a parent folder.
        return
    ancestors |= {folder.resolve()}
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", ancestors)
        elif entry.name.lower().endswith(SUFFIXES):
            yield prefix + entry.name


def read_image(
    path: Path,
    size: int,
    channels: int = 3,
    intensity_range: IntensityRange | None = None,
    crop: bool = False,
) -> np.ndarray:
    """The image, upright and stretched or cropped to a square: uint8 `[channels, size, size]`."""
    image = _decode(path, size, intensity_range is not None)
    if isinstance(image, DeepImage):
        image = image.to_8_bits(path, intensity_range)
    return as_square(image, size, channels, crop)


def as_square(image: Image.Image, size: int, channels: int, crop: bool) -> np.ndarray:
    """An image of 8 bits, laid over white and made square: uint8 `[channels, size, size]`."""
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = image.convert("RGB") if channels == 3 or image.mode != "L" else image
    image = image.convert("L") if channels == 1 else image
    to_square = ImageOps.fit if crop else Image.Image.resize
    pixels = np.asarray(to_square(image, (size, size), Image.Resampling.BICUBIC))
    return pixels.reshape(size, size, channels).transpose(2, 0, 1)


def image_sides(path: Path, enough: int) -> tuple[int, ...]:
    """The lengths of both sides. A large JPEG may count as smaller, but not as under `enough`."""
    image = _decode(path, enough, has_range=False)
    return image.values.shape[:2] if isinstance(image, DeepImage) else image.size


def check_image(path: Path, intensity_range: IntensityRange | None = None) -> int | None:
    """Raise what `read_image` would. Returns the brightest value of a 16-bit file, else None."""
    image = _decode(path, 1, intensity_range is not None)
    if not isinstance(image, DeepImage):
        return None
    image.to_8_bits(path, intensity_range)
    return int(image.values.max()) if image.white == 2**16 - 1 else None


def _decode(path: Path, size: int, has_range: bool) -> Image.Image | DeepImage:
    try:
        return _open(path, size, has_range)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} has too many pixels. Shrink it or cut it into tiles.") from error
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    except Exception as error:  # A damaged file can raise nearly anything.
        raise InputError(
            f"Cannot read {path}: it is empty, cut off, damaged or not an image. "
            "Replace it or remove it."
        ) from error


def _open(path: Path, size: int, has_range: bool) -> Image.Image | DeepImage:
    try:
        with Image.open(path, formats=list(SUFFIXES_BY_FORMAT)) as image:
            if image.format == "TIFF" and _stored_pixels(image) < image.width * image.height:
                raise EOFError  # Pillow would fill the missing strips with black.
            if deep := read_deep(path, image, has_range):
                return deep
            image.draft(None, (size, size))  # A large JPEG decodes far faster at a reduced scale.
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except UnidentifiedImageError as error:
        with path.open("rb") as file:
            start = file.read(2)
        if start in (b"II", b"MM"):
            return read_tiff(path)
        if not start:
            raise
        raise InputError(
            f"Cannot read {path}: its content is in no supported format, or in a rare form of one, "
            "such as 12-bit JPEG. If other programs open it, convert it to PNG. If not, remove it."
        ) from error


def _stored_pixels(image: Any) -> int:
    return sum((right - left) * (bottom - top) for _, (left, top, right, bottom), *_ in image.tile)
