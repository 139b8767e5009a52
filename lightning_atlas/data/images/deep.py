"""Images of more than 8 bits: reading their full values, and mapping those to 256 levels."""

import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from lightning_atlas.errors import InputError

IntensityRange = tuple[float, float]

_TAG = ExifTags.Base
_MODES_BY_PHOTOMETRIC = {0: "L", 1: "L", 2: "RGB", 5: "CMYK"}
_PREMULTIPLIED_ALPHA = 1


@dataclass
class DeepImage:
    values: np.ndarray
    """`[height, width, bands]`, upright, as the file stores them."""
    mode: str
    """Pillow's name for the bands, without alpha."""
    white: float
    """The top of the default intensity range."""
    alpha: np.ndarray | None = None
    """`[height, width, 1]`, from 0 to 1. It is no intensity, so no range applies to it."""
    is_negative: bool = False
    defaults_to_top_byte: bool = False
    """Without a range, 16-bit colour gives exactly the levels that Pillow gives."""

    def to_8_bits(self, path: Path, given: IntensityRange | None) -> Image.Image:
        values = self.values.astype(np.result_type(self.values.dtype, np.float32))
        if not np.isfinite(values).all():
            raise InputError(
                f"{path} has pixels that are NaN or infinite. Fill them in or remove it."
            )
        black, white = given or (0, self.white)
        if given is None and (values.min() < black or values.max() > white):
            raise InputError(
                f"{path} has values from {values.min():g} to {values.max():g}, outside "
                f"[{black}, {white}]. Set intensity_range to the values of black and white."
            )
        if given is None and self.defaults_to_top_byte:
            levels = values // 256
        else:
            levels = ((values - black) * (255 / (white - black))).clip(0, 255)
        levels = 255 - levels if self.is_negative else levels
        if self.alpha is not None:  # Laid over white, which in CMYK is no ink.
            levels = self.alpha * levels + (1 - self.alpha) * (0 if self.mode == "CMYK" else 255)
        size = levels.shape[1], levels.shape[0]
        return Image.frombytes(self.mode, size, levels.round().astype(np.uint8).tobytes())


def read_deep(path: Path, image: Any, has_range: bool) -> DeepImage | None:
    """The full values of a file that Pillow has opened but not loaded. None for 8 bits or fewer."""
    if image.format == "PPM" and image.mode in ("I", "RGB"):
        return _read_pnm(path, image)
    tags = getattr(image, "tag_v2", {})
    is_grey = image.mode.startswith(("I", "F"))
    if tags.get(_TAG.PlanarConfiguration) == 2 and tags.get(_TAG.SamplesPerPixel, 1) > 1:
        # Of separate planes, Pillow drops unknown bands, and garbles 16 bits unless compressed.
        is_deep = max(tags.get(_TAG.BitsPerSample, [1])) > 8
        if is_grey or image.mode == "L" or (is_deep and (has_range or _is_raw(image))):
            return read_tiff(path)
        return None
    if is_grey:
        values = _upright_values(image)[..., None]
        if image.mode == "I" and tags and tags.get(_TAG.SampleFormat, (1,))[0] == 1:
            values = values.view(np.uint32)
        deep = DeepImage(values, "L", 1 if image.mode == "F" else 2**16 - 1)
        deep.is_negative = tags.get(_TAG.PhotometricInterpretation) == 0
    elif image.format in ("PNG", "TIFF") and ";16" in _raw_mode(image.tile[0]):
        deep = _read_16_bit_colour(path, image)
    else:
        return None
    if (key := image.info.get("transparency")) is not None:
        deep.alpha = (deep.values != key).any(axis=2, keepdims=True).astype(np.float32)
    return deep


def read_tiff(path: Path) -> DeepImage:
    """A TIFF that Pillow can't read. One that is sound but not supported is refused as such."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if max(np.add(page.dataoffsets, page.databytecounts)) > path.stat().st_size:
            raise EOFError
        if len(page.dataoffsets) < math.prod(page.chunked):
            raise EOFError  # tifffile would fill the missing strips with zeros.
        if page.size > 8 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError
        mode = _MODES_BY_PHOTOMETRIC.get(page.photometric, "")
        alpha = page.extrasamples[0] if page.extrasamples else 0
        if not mode or page.dtype is None or page.dtype.kind not in "iuf" or page.imagedepth > 1:
            raise InputError(f"{path} has a pixel format that is not supported. Convert it to RGB.")
        if page.samplesperpixel != len(mode) + bool(alpha):
            raise InputError(
                f"{path} has {page.samplesperpixel} bands, and only grey, RGB and CMYK are "
                "supported, with or without alpha. Convert it to one band or to RGB."
            )
        try:
            values = page.asarray(squeeze=False)  # [planes, depth, height, width, bands]
        except (ValueError, ImportError, NotImplementedError) as error:
            if page.compression in tifffile.TIFF.DECOMPRESSORS and "imagecodecs" not in str(error):
                raise
            raise InputError(
                f"{path} is compressed in a way that is not supported for its pixel format. "
                "Install the package imagecodecs, or save it without compression."
            ) from error
        orientation = page.tags.valueof("Orientation", 1)
    values = np.concatenate(list(values[:, 0]), axis=2)
    values = values.swapaxes(0, 1) if orientation > 4 else values
    values = np.flip(values, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])
    white = 1 if values.dtype.kind == "f" else 255 if values.itemsize == 1 else 2**16 - 1
    deep = with_alpha(values, mode, white, alpha == _PREMULTIPLIED_ALPHA)
    deep.is_negative = page.photometric == 0
    return deep


def with_alpha(values: np.ndarray, mode: str, white: int, is_premultiplied: bool) -> DeepImage:
    deep = DeepImage(values[..., : len(mode)], mode, white)
    if values.shape[2] > len(mode):
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        deep.alpha = np.nan_to_num(values[..., -1:] / np.float32(opaque)).clip(0, 1)
        if is_premultiplied:
            deep.values = np.minimum(deep.values / np.maximum(deep.alpha, 1e-9), opaque)
    return deep


def _is_raw(image: Any) -> bool:
    return image.info.get("compression") == "raw"


def _raw_mode(tile: Any) -> str:
    """How Pillow will unpack a part of the file, such as "RGB;16B"."""
    return tile[3] if isinstance(tile[3], str) else tile[3][0]


def _upright_values(image: Image.Image) -> np.ndarray:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _read_16_bit_colour(path: Path, image: Any) -> DeepImage:
    """Pillow keeps the top byte of each value. Told the opposite byte order, it keeps the other."""

    def unpack(raw_mode: str) -> np.ndarray:
        again: Any
        with Image.open(path, formats=[image.format]) as again:
            for index, tile in enumerate(again.tile):
                parts = *tile[:3], raw_mode if image.format == "PNG" else (raw_mode, *tile[3][1:])
                again.tile[index] = parts if type(tile) is tuple else type(tile)(*parts)
            return _upright_values(again)

    bands, order = _raw_mode(image.tile[0]).split(";16")
    if bands == "LA":  # Its four bytes a pixel come through whole as RGBA.
        values, mode = unpack("RGBA").view(">u2"), "L"
    else:
        is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
        top, low = (unpack(f"{bands.upper()};16{end}") for end in ("BL" if is_big_endian else "LB"))
        values, mode = top.astype(np.uint16) << 8 | low, "CMYK" if bands == "CMYK" else "RGB"
        values = values[..., :3] if bands == "RGBX" else values
    deep = with_alpha(values, mode, 2**16 - 1, is_premultiplied=bands == "RGBa")
    deep.defaults_to_top_byte = True
    return deep


def _read_pnm(path: Path, image: Any) -> DeepImage | None:
    """Pillow would rescale the values by the file's stated maximum, and colour to 8 bits."""
    decoder, _, offset, arguments = image.tile[0]
    white = arguments[-1] if decoder != "raw" else 2**16 - 1 if image.mode == "I" else 255
    if white <= 255:
        return None
    mode, content = "L" if image.mode == "I" else "RGB", path.read_bytes()[offset:]
    count = image.height * image.width * len(mode)
    if decoder == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", content).split()[:count]).astype(np.int32)
    else:
        values = np.frombuffer(content, ">u2", count)
    return DeepImage(values.reshape(image.height, image.width, len(mode)), mode, white)
