"""Finding image files, and decoding them at their full depth."""

import math
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import ChunkStream

from lightning_atlas.data.files import find_files
from lightning_atlas.data.images.levels import Pixels
from lightning_atlas.errors import InputError, cannot_open

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "PPM")
_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|tiff?|bmp|gif|webp|p[bgpn]m)$", re.IGNORECASE)
_TIFF_MODES = {0: "L", 1: "L", 2: "RGB", 5: "CMYK"}
_PREMULTIPLIED = 1
_PNG_SIGNATURE_BYTES = 8


def find_images(path: Path) -> tuple[Path, list[str]]:
    """Those of `find_files` that are images."""
    folder, names = find_files(path)
    if not (names := list(filter(_SUFFIX.search, names))):
        raise InputError(f"There are no images in {path}. Give files such as JPEG, PNG or TIFF.")
    return folder, names


def decode(path: Path, enough: int) -> Image.Image | Pixels:
    """The upright image. A large JPEG is reduced, which is far faster, but not under `enough`."""
    try:
        with path.open("rb") as file:
            start = file.peek(2)[:2]
            if not start:
                raise EOFError
            return (_read_tiff if start in (b"II", b"MM") else _read_other)(file, str(path), enough)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} has too many pixels. Shrink it or cut it into tiles.") from error
    except (FileNotFoundError, PermissionError) as error:
        raise cannot_open(error) from error
    except UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read {path}: its content is in no supported format. If other programs open "
            "it, convert it to PNG. If not, remove it."
        ) from error
    except Exception as error:  # A damaged file can raise nearly anything.
        raise InputError(
            f"Cannot read {path}: it is empty, cut off or damaged. Replace it or remove it."
        ) from error


def _read_other(file: BinaryIO, name: str, enough: int, page: int = 0) -> Image.Image | Pixels:
    image: Any = Image.open(file, formats=_FORMATS)
    image.seek(page)
    decoder, _, offset, arguments = (image.tile or [("",) * 4])[0]
    if image.format == "PNG" and ";16" in arguments:  # Pillow would keep 8 bits of each colour.
        from imagecodecs import png_decode

        turn = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
        file.seek(0)
        values = _upright(np.atleast_3d(png_decode(file.read())), turn)
        return Pixels(name, values, "L" if values.shape[2] < 3 else "RGB", opaque=2**16 - 1)
    is_scaled = decoder in ("ppm", "ppm_plain") and image.mode != "1" and arguments[-1] > 255
    if is_scaled:  # Pillow would rescale the values by the largest that the file allows.
        file.seek(offset)
        mode, text = "L" if image.mode == "I" else "RGB", decoder == "ppm_plain"
        count = image.height * image.width * len(mode)
        values = np.fromfile(file, int, count, " ") if text else np.fromfile(file, ">u2", count)
        values = values.reshape(image.height, image.width, len(mode)).astype(np.uint16)
        return Pixels(name, values, mode, arguments[-1] if arguments[-1] < 2**16 - 1 else None)
    image.draft(None, (enough, enough))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.format == "PNG":  # Decoding does not look at the checksums.
        file.seek(_PNG_SIGNATURE_BYTES)
        ChunkStream(file).verify()
    return of_pillow(image, name)


def of_pillow(image: Image.Image, name: str) -> Image.Image | Pixels:
    """Pillow's own conversions would clip grey images of more than 8 bits."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)[..., None]
    is_widened = (image.format, image.mode) == ("PPM", "I")
    return Pixels(name, values.astype(np.uint16) if is_widened else values, "L")


def _read_tiff(file: BinaryIO, name: str, enough: int) -> Image.Image | Pixels:
    """Its first page that is no thumbnail. Pillow reads palettes, YCbCr and under 8 bits."""
    with tifffile.TiffFile(file) as tiff:
        page = next((p.aspage() for p in tiff.pages if not p.aspage().is_reduced), tiff.pages.first)
        if page.is_reduced and page.subifds:
            raise InputError(f"{name} has only a thumbnail as its page. Convert it to PNG.")
        end = max(np.add(page.dataoffsets, page.databytecounts))
        if end > tiff.filehandle.size or len(page.dataoffsets) < math.prod(page.chunked):
            raise EOFError  # The missing strips would be filled with black.
        if page.size > 8 * (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError
        if (tiff.is_imagej or tiff.is_ome) and "C" in tiff.series[0].axes:
            raise InputError(f"{name} has a page for each channel. Convert it to grey or RGB.")
        if page.photometric not in _TIFF_MODES or page.bitspersample < 8:
            return _read_other(file, name, enough, page.index)
        mode, alpha = _TIFF_MODES[page.photometric], next(iter(page.extrasamples), 0)
        is_plain = page.dtype is not None and page.dtype.kind in "iuf" and page.imagedepth == 1
        if not is_plain or page.samplesperpixel != len(mode) + bool(alpha):
            raise InputError(
                f"{name} has {page.samplesperpixel} bands of {page.dtype}, which is not supported. "
                "Convert it to grey, RGB or CMYK, with or without alpha."
            )
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, bands]
        values = _upright(np.concatenate(planes, axis=2), page.tags.valueof("Orientation", 1))
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    if alpha == _PREMULTIPLIED:
        restored = values[..., :-1] / np.maximum(values[..., -1:] / opaque, 1e-9)
        values[..., :-1] = np.minimum(restored, opaque)
    return Pixels(name, values, mode, opaque=opaque, is_negative=page.photometric == 0)


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation > 4 else values
    return np.flip(values, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])
