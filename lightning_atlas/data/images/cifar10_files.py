"""CIFAR-10 from the official batches or from class folders, whichever is at hand."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_atlas.data.cache import cached
from lightning_atlas.data.download import download
from lightning_atlas.data.files import reading
from lightning_atlas.data.images.files import find_images
from lightning_atlas.data.images.levels import Levels
from lightning_atlas.data.images.splits import read_layout
from lightning_atlas.data.images.squares import as_square
from lightning_atlas.errors import InputError
from lightning_atlas.storage import atomic_path, exclusive, writing

SIDE = 32
CACHE_NAME = "cifar10-decoded.pt"


class CIFAR10Files(NamedTuple):
    origin: str
    pixels: Tensor
    """uint8 `[images, 3, 32, 32]`"""
    layout: pd.DataFrame
    """Each image's `name`, its `split`, and its class as `folder`."""


def load_cifar10(data_dir: Path) -> CIFAR10Files:
    """The official batches if they are there, else class folders, else a download."""
    if official := _read_official(data_dir):
        return official
    for folder in (data_dir / "cifar10", data_dir):
        if (folder / "train").is_dir() and (folder / "test").is_dir():
            return _read_class_folders(folder, data_dir / CACHE_NAME)
    return _download(data_dir)


def _read_official(data_dir: Path) -> CIFAR10Files | None:
    from torchvision.datasets import CIFAR10

    try:  # torchvision unpickles a batch only after its checksum has matched.
        train, test = CIFAR10(data_dir, train=True), CIFAR10(data_dir, train=False)
    except RuntimeError:
        return None
    pixels = torch.from_numpy(np.concatenate([train.data, test.data])).permute(0, 3, 1, 2)
    rows = [
        (f"{split}/{row}", split, part.classes[label])
        for split, part in (("train", train), ("test", test))
        for row, label in enumerate(part.targets)
    ]
    layout = pd.DataFrame(rows, columns=["name", "split", "folder"])
    return CIFAR10Files("official batches", pixels.contiguous(), layout)


def _download(data_dir: Path) -> CIFAR10Files:
    from torchvision.datasets import CIFAR10, utils

    archive = data_dir / CIFAR10.filename
    with exclusive(archive):
        if official := _read_official(data_dir):  # Another run got it while we waited.
            return official
        if not utils.check_integrity(archive, CIFAR10.tgz_md5):
            cure = f"Save it in {data_dir} by hand, or set data_dir to where CIFAR-10 is."
            with atomic_path(archive) as temporary:
                temporary.write_bytes(download([CIFAR10.url], CIFAR10.tgz_md5, cure))
        with writing(archive):
            utils.extract_archive(archive)
        if official := _read_official(data_dir):
            return official
    raise InputError(f"{data_dir / CIFAR10.base_folder} is damaged. Delete it and run again.")


def _read_class_folders(folder: Path, cache: Path) -> CIFAR10Files:
    names = [f"{s}/{name}" for s in ("train", "test") for name in find_images(folder / s)[1]]
    if (layout := read_layout(names))["folder"].isna().any():
        raise InputError(
            f"{folder} must hold CIFAR-10 as train/<class>/<image> and test/<class>/<image>. "
            "For other images, use ImageFolderDataModule."
        )
    has_jpeg = any(name.lower().endswith((".jpg", ".jpeg")) for name in names)
    origin = "class folders (JPEG, lossy)" if has_jpeg else "class folders"
    files = _fingerprint(folder, names)
    pixels = cached([cache], lambda: {"pixels": _decode(folder, names)}, files=files)["pixels"]
    return CIFAR10Files(origin, pixels, layout)


def _decode(folder: Path, names: list[str]) -> Tensor:
    pixels = np.empty((len(names), 3, SIDE, SIDE), dtype=np.uint8)
    for row, name in enumerate(tqdm(names, "Decoding CIFAR-10", delay=2, disable=None)):
        pixels[row] = as_square(folder / name, SIDE, 3, Levels(), crop=False)
    return torch.from_numpy(pixels)


def _fingerprint(folder: Path, names: list[str]) -> str:
    """Changes when any file is added, removed, renamed or rewritten."""
    with reading(folder):
        found = [(name, (folder / name).stat()) for name in names]
    text = "".join(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0" for name, status in found)
    return hashlib.sha256(os.fsencode(text)).hexdigest()
