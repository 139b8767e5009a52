"""The four MNIST files, in the folder where torchvision keeps them."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.data.download import download
from lightning_atlas.errors import InputError
from lightning_atlas.storage import atomic_path, exclusive

SIDE = 28

_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


def download_if_missing(data_dir: Path) -> Path:
    """The folder of the files. Nothing is written when all four are there, gzipped or not."""
    folder = data_dir / "MNIST" / "raw"
    if _missing(folder):
        from torchvision.datasets import MNIST

        with exclusive(folder):
            for name in _missing(folder):
                urls = [f"{mirror}{name}.gz" for mirror in MNIST.mirrors]
                cure = f"Put {', '.join(_missing(folder))}, gzipped or not, in {folder}."
                packed = download(urls, dict(MNIST.resources)[f"{name}.gz"], cure)
                with atomic_path(folder / name) as temporary:
                    temporary.write_bytes(gzip.decompress(packed))
    return folder


def read_mnist(data_dir: Path, part: str) -> tuple[Tensor, Tensor]:
    """uint8 images `[n, 28, 28]` and int64 digits `[n]` of the `train` or the `test` part."""
    folder = download_if_missing(data_dir)
    image_path, label_path = (_stored(folder / name) for name in _FILES[part])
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
    return [
        name for pair in _FILES.values() for name in pair if not _stored(folder / name).exists()
    ]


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
