"""Finding image files, and decoding whatever form they are in to 8-bit squares."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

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

IntensityRange = tuple[float, float]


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
    path: Path, size: int, channels: int = 3, intensity_range: IntensityRange | None = None
) -> np.ndarray:
    """The whole image, upright and stretched to a square: uint8 `[channels, size, size]`."""
    image = _decode(path, size)
    if _is_deep(image):
        image = _to_8_bits(image, path, intensity_range)
    elif image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    image = image.convert("RGB") if channels == 3 or image.mode != "L" else image
    image = image.convert("L") if channels == 1 else image
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))
    return pixels.reshape(size, size, channels).transpose(2, 0, 1)


def check_image(path: Path, intensity_range: IntensityRange | None = None) -> int | None:
    """Raise what `read_image` would. Returns the brightest value of a 16-bit file, else None."""
    image = _decode(path, size=1)
    if not _is_deep(image):
        return None
    _to_8_bits(image, path, intensity_range)
    return None if image.mode == "F" else int(np.asarray(image).max())


def _decode(path: Path, size: int) -> Image.Image:
    try:
        with Image.open(path, formats=list(SUFFIXES_BY_FORMAT)) as image:
            image.draft(None, (size, size))  # A large JPEG decodes far faster at a reduced scale.
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} has too many pixels. Shrink it or cut it into tiles.") from error
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    except Exception as error:  # A damaged file can raise nearly anything.
        raise InputError(
            f"Cannot read {path}: it is empty, cut off, damaged or not an image. "
            "Replace it or remove it."
        ) from error


def _is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a pixel, which Pillow's own conversion would clip."""
    return image.mode.startswith(("I", "F"))


def _to_8_bits(image: Image.Image, path: Path, given: IntensityRange | None) -> Image.Image:
    values = np.asarray(image, dtype=np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{path} has pixels that are NaN or infinite. Fill them in or remove it.")
    black, white = given or (0, 1 if image.mode == "F" else 2**16 - 1)
    if given is None and (values.min() < black or values.max() > white):
        raise InputError(
            f"{path} has values from {values.min():g} to {values.max():g}, outside "
            f"[{black}, {white}]. Set intensity_range to the values of black and white."
        )
    scaled = (values - black) * (255 / (white - black))
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))
