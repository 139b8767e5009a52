"""CIFAR-10 (Krizhevsky, 2009)."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Benchmark
from lightning_atlas.data.history.unrecorded import require_unchanged
from lightning_atlas.data.images.augmentation import Augmentation
from lightning_atlas.data.images.base import ImageDataModule
from lightning_atlas.data.images.catalogue import Catalogue, make_catalogue, require_fractions
from lightning_atlas.data.images.cifar10_files import SIDE, CIFAR10Files, load_cifar10
from lightning_atlas.data.shape_and_size import Outline
from lightning_atlas.storage import data_folder

TRAINING_IMAGES = 50_000


class CIFAR10DataModule(ImageDataModule):
    """Two random views of each CIFAR-10 image, as uint8 `[batch, 3, 32, 32]`.

    Args:
        data_dir: Holds the official archive or batches, or `train/<class>/` and `test/<class>/`
            (there or under `cifar10/`). With neither, the archive is downloaded to it. None is
            the user's cache folder.
        batch_size: Pairs in a batch, for each process.
        val_fraction: The share of each class's training images to validate on.
        min_crop_area: The smallest crop, as a share of the image.
        flip_probability: How often a view is mirrored left to right.
        colour_strength: Brightness, contrast and saturation vary by 0.8 of this, hue by 0.2.
        greyscale_probability: How often a view loses its colour.
        max_probe_images: Fit probes on at most this many training images. None uses them all.
        seed: Decides every batch, but not the splits. None follows `seed_everything`.
    """

    image_size = source_size = SIDE

    def __init__(
        self,
        data_dir: str | Path | None = None,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        min_crop_area: float = 0.08,
        flip_probability: float = 0.5,
        colour_strength: float = 0.5,
        greyscale_probability: float = 0.2,
        max_probe_images: int | None = None,
        seed: int | None = None,
    ) -> None:
        augmentation = Augmentation(
            min_crop_area, flip_probability, colour_strength, greyscale_probability
        )
        super().__init__(batch_size, augmentation, max_probe_images, seed)
        require_fractions(val_fraction=val_fraction)
        self.data_dir = data_folder(data_dir)
        self.val_fraction = val_fraction

    @cached_property
    def _files(self) -> CIFAR10Files:
        return load_cifar10(self.data_dir)

    def outline(self) -> Outline:
        labelled = min(TRAINING_IMAGES, self.max_probe_images or TRAINING_IMAGES)
        return Outline((3, SIDE, SIDE), torch.uint8, TRAINING_IMAGES, labelled)

    def prepare_data(self) -> None:
        _ = self._files

    def list_images(self) -> Catalogue:
        _, _, names, splits, class_names = self._files
        return make_catalogue(names, splits, class_names, {"val": self.val_fraction})

    def read(self, images: np.ndarray, size: int) -> Tensor:
        return self._files.pixels.index_select(0, torch.from_numpy(images))

    def images_to_predict(self) -> np.ndarray:
        return np.sort(self.catalogue.splits["test"])

    def require_same_splits(self, facts: Mapping[str, Any]) -> None:
        if "source" in facts or ("data_dir" in facts and "val_fraction" in facts):
            settings = {"source": self._files.source, "val_fraction": self.val_fraction}
            require_unchanged(facts, settings | self._split_sizes(self.catalogue))

    def budget(self) -> dict[str, Any]:
        return {"source": self._files.source} | super().budget()

    def benchmark(self) -> Benchmark:
        return Benchmark("CIFAR-10", training_pairs=1_000 * 50_000)
