"""The four MNIST files, in the folder where torchvision keeps them."""

import gzip
import math
import shutil
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.storage import exclusive

SIDE = 28

_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
_NAMES = [name for names in _FILES.values() for name in names]
_RAW = Path("MNIST", "raw")


def download_if_missing(data_dir: Path) -> None:
    """Writes nothing when all four files are there, gzipped or not."""
    folder = data_dir / _RAW
    if not _missing(folder):
        return
    with exclusive(folder):
        if not (missing := _missing(folder)):
            return
        from torchvision.datasets import MNIST

        for left_by_a_killed_run in folder.parent.glob(".download-*"):
            shutil.rmtree(left_by_a_killed_run, ignore_errors=True)
        try:
            # torchvision unpacks in place, so an interruption would leave a cut-off file.
            with TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
                MNIST(scratch, download=True)
                folder.mkdir(exist_ok=True)
                for name in missing:
                    (scratch / _RAW / name).replace(folder / name)
        except (RuntimeError, OSError, EOFError) as error:
            raise InputError(
                f"Cannot download MNIST ({' '.join(str(error).split())[:200]}).\n"
                f"Put {', '.join(missing)}, gzipped or not, in {folder}."
            ) from error


def read_mnist(data_dir: Path, part: str) -> tuple[Tensor, Tensor]:
    """uint8 images `[n, 28, 28]` and int64 digits `[n]` of the `train` or the `test` part."""
    download_if_missing(data_dir)
    image_path, label_path = (_stored(data_dir / _RAW / name) for name in _FILES[part])
    images, labels = _read_idx(image_path, (SIDE, SIDE)), _read_idx(label_path, ())
    if len(images) != len(labels):
        raise InputError(
            f"{image_path} has {len(images):,} images, and {label_path} has {len(labels):,} "
            "labels. Delete both, and they are downloaded again."
        )
    return images, labels.long()


def _stored(path: Path) -> Path:
    return path if path.is_file() else path.with_suffix(".gz")


def _missing(folder: Path) -> list[str]:
    return [name for name in _NAMES if not _stored(folder / name).is_file()]


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    header_size = 4 * (2 + len(item_shape))
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, count, *shape = np.frombuffer(data[:header_size], ">u4").tolist()
        expected = 0x801 + len(item_shape), item_shape, header_size + count * math.prod(item_shape)
        if count == 0 or (magic, tuple(shape), len(data)) != expected:
            raise ValueError("its header does not match its content")
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(
            f"{path} is cut off or damaged. Delete it, and it is downloaded again."
        ) from error
    values = np.frombuffer(data, np.uint8, offset=header_size)
    return torch.tensor(values).reshape(count, *item_shape)
