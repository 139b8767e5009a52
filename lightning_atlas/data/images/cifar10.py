"""CIFAR-10 (Krizhevsky, 2009)."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.contracts import Benchmark
from lightning_atlas.data.history.hashes import content_key
from lightning_atlas.data.images.augmentation import Augmentation
from lightning_atlas.data.images.base import ImageDataModule
from lightning_atlas.data.images.cifar10_files import SIDE, load_cifar10
from lightning_atlas.data.sampling import Batches
from lightning_atlas.data.source import Source
from lightning_atlas.data.splits import SplitRule
from lightning_atlas.gpu.resident import take_rows
from lightning_atlas.storage import data_folder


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

    image_size = SIDE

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
        views = Augmentation(
            min_crop_area, flip_probability, colour_strength, greyscale_probability
        )
        # The test split is the official one, so its fraction is never used.
        rule = SplitRule("image", None, "image", val_fraction, test_fraction=1e-9)
        super().__init__(rule, None, views, max_probe_images, batch_size, seed)
        self.data_dir = data_folder(data_dir)

    def open_own(self) -> Source:
        origin, pixels, layout = load_cifar10(self.data_dir)
        keys = list(map(content_key, pixels.numpy()))
        units = layout[["name", "split"]].assign(length=1, key=keys, content=keys)
        labels = layout["folder"].to_frame("class")
        return Source("CIFAR-10", units, partial(take_rows, pixels), labels, facts={"from": origin})

    def prediction_batches(self) -> Batches[tuple[Any, ...]]:
        """The test images and their names."""
        test = np.flatnonzero(self.source.units["split"] == "test")
        return self.located_batches(self.source, self.source.blocks(test))

    def budget(self) -> dict[str, Any]:
        return {"source": self.source.facts["from"]} | super().budget()

    def benchmark(self) -> Benchmark:
        return Benchmark("CIFAR-10", training_pairs=1_000 * 50_000)
