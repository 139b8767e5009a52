"""The user's own images, in a folder or in one NumPy file."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_atlas.contracts import Split
from lightning_atlas.data.history.inventory import content_key
from lightning_atlas.data.history.unrecorded import is_same_path, require_unchanged
from lightning_atlas.data.images.archive import Archive, is_archive, read_archive
from lightning_atlas.data.images.augmentation import Augmentation
from lightning_atlas.data.images.base import ImageDataModule
from lightning_atlas.data.images.catalogue import (
    Catalogue,
    make_catalogue,
    read_layout,
    require_fractions,
)
from lightning_atlas.data.images.files import (
    SUFFIXES,
    as_square,
    check_image,
    find_images,
    read_image,
)
from lightning_atlas.data.images.inventory import file_key
from lightning_atlas.data.shape_and_size import Outline
from lightning_atlas.errors import AtlasWarning, InputError, require_at_least, require_choice
from lightning_atlas.limits import require_memory

T = TypeVar("T")

FILES_CHECKED_AT_ONCE = 256
BYTES_PER_SOURCE_VALUE = 20
"""What augmentation holds for each value of a source image: two views, in float32, with weights."""


class ImageFolderDataModule(ImageDataModule):
    """Two random views of each image in a folder. Images are decoded when a batch needs them.

    The folder holds images, or one folder for each class, or `train/`, `val/` and `test/` with
    either inside. Each image is turned upright and stretched, whole, to a square.

    Args:
        path: The folder, or a `.npz` file with `train_images`, `train_labels`, `val_images`, ...
        image_size: The side of the square that the encoder sees, in pixels.
        batch_size: Pairs in a batch, for each process.
        channels: 3 for colour, 1 to read every image as greyscale.
        intensity_range: The values of black and white in files with more than 8 bits. None is
            0 to 65,535 for integers and 0 to 1 for floats.
        use_labels: Whether subfolders are classes, and whether a `.npz` file's labels are read.
        val_fraction: The share of the training images to validate on, if there is no `val/`.
        test_fraction: The share of the training images to test on, if there is no `test/`.
        min_crop_area: The smallest crop, as a share of the image.
        flip_probability: How often a view is mirrored left to right.
        colour_strength: Brightness, contrast and saturation vary by 0.8 of this, hue by 0.2.
        greyscale_probability: How often a view loses its colour.
        max_probe_images: Fit probes on at most this many training images. None uses them all.
        check_files: Decode every file once at the start, so that a damaged one cannot end a
            long run.
        num_workers: Threads that decode images. 0 decodes in the calling thread.
        seed: Decides every batch, but not the splits. None follows `seed_everything`.
        square: "crop" keeps the central square of each image. None is "stretch", which keeps all.
    """

    def __init__(
        self,
        path: str | Path,
        image_size: int = 32,
        batch_size: int = 128,
        channels: Literal[1, 3] = 3,
        intensity_range: tuple[float, float] | None = None,
        use_labels: bool = True,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        min_crop_area: float = 0.08,
        flip_probability: float = 0.5,
        colour_strength: float = 0.5,
        greyscale_probability: float = 0.2,
        max_probe_images: int | None = None,
        check_files: bool = True,
        num_workers: int = 4,
        seed: int | None = None,
        square: Literal["stretch", "crop"] | None = None,
    ) -> None:
        augmentation = Augmentation(
            min_crop_area, flip_probability, colour_strength, greyscale_probability
        )
        super().__init__(batch_size, augmentation, max_probe_images, seed)
        require_at_least(1, image_size=image_size)
        require_at_least(0, num_workers=num_workers)
        require_fractions(val_fraction=val_fraction, test_fraction=test_fraction)
        require_choice("square", square or "stretch", ("stretch", "crop"))
        if channels not in (1, 3):
            raise InputError(f"channels must be 1 or 3, but it is {channels}.")
        if intensity_range is not None and not intensity_range[0] < intensity_range[1]:
            raise InputError(
                f"intensity_range must be [black, white], rising, but it is {intensity_range}."
            )
        self.path = Path(path).expanduser()
        self.image_size = image_size
        self.source_size = 2 * image_size  # So that a small crop still has detail to show.
        self.channels = channels
        self.square = square
        self.intensity_range = intensity_range
        self.use_labels = use_labels
        self.fractions: dict[Split, float] = {"test": test_fraction, "val": val_fraction}
        self.num_workers = num_workers
        self._needs_check = check_files

    def outline(self) -> Outline:
        self._require_room_to_augment()
        shape = self.channels, self.image_size, self.image_size
        labelled = len(self._probe_images("train")) if self.label_variables() else 0
        return Outline(shape, torch.uint8, len(self.pair_source("train")), labelled)

    def prepare_data(self) -> None:
        self._require_room_to_augment()
        if self._needs_check and self._archive is None:
            self._check_files()
            self._needs_check = False

    def _require_room_to_augment(self) -> None:
        largest_batch = max(self.batch_size, self.measuring_batch_size)
        largest_batch = min(largest_batch, len(self.catalogue.names))
        require_memory(
            largest_batch * self.channels * self.source_size**2 * BYTES_PER_SOURCE_VALUE,
            f"Augmenting {largest_batch} images at image_size={self.image_size}",
            "Lower image_size or batch_size.",
        )

    @cached_property
    def _archive(self) -> Archive | None:
        if not is_archive(self.path):
            return None
        return read_archive(self.path, self.intensity_range, self.use_labels)

    def list_images(self) -> Catalogue:
        if self._archive is not None:
            return self._archive.catalogue(self.fractions)
        if not self.path.is_dir():
            raise InputError(
                f"There is no folder {self.path}. Set path to a folder of images or a .npz file."
            )
        names = find_images(self.path)
        if not names:
            raise InputError(
                f"There are no images in {self.path}. Set path to a folder with files that end "
                f"in one of {' '.join(SUFFIXES)}."
            )
        splits, class_names = read_layout(names)
        if self.use_labels and any(class_names):
            catalogue = make_catalogue(names, splits, class_names, self.fractions)
            filled = [split for split, images in catalogue.splits.items() if len(images)]
            bare = [split for split in filled if not len(catalogue.labelled(split))]
            if not bare:
                return catalogue
            warnings.warn(
                f"No image of the {bare[0]} split of {self.path} is in a class folder, so labels "
                "are not used. Sort some into class folders, or set use_labels to false.",
                AtlasWarning,
                stacklevel=1,
            )
        return make_catalogue(names, splits, [None] * len(names), self.fractions)

    def read(self, images: np.ndarray, size: int) -> Tensor:
        distinct, rows = np.unique(images, return_inverse=True)  # A small split repeats images.
        crop = self.square == "crop"
        if (archive := self._archive) is not None:
            squares = [as_square(archive.image(i), size, self.channels, crop) for i in distinct]
        else:
            squares = self._for_each_file(
                lambda path: read_image(path, size, self.channels, self.intensity_range, crop),
                [self.catalogue.names[image] for image in distinct],
            )
        return torch.from_numpy(np.stack(squares)[rows]).contiguous()

    def images_to_predict(self) -> np.ndarray:
        return np.arange(len(self.catalogue.names))

    def image_keys(self) -> list[int]:
        if self._archive is not None:
            return [
                content_key(image.tobytes()) for stack in self._archive.stacks for image in stack
            ]
        return [file_key(self.path / name) for name in self.catalogue.names]

    def require_same_splits(self, facts: Mapping[str, Any]) -> None:
        drawn = self.fractions.keys() - read_layout(self.catalogue.names)[0]
        if drawn and is_same_path(facts, self.path):
            sizes = self._split_sizes(self.catalogue) | {"classes": len(self.catalogue.classes)}
            if "test" not in drawn:
                del sizes["test_images"]
            require_unchanged(facts, {f"{s}_fraction": self.fractions[s] for s in drawn} | sizes)

    def budget(self) -> dict[str, Any]:
        return {"path": str(self.path)} | super().budget()

    def _for_each_file(self, job: Callable[[Path], T], names: Sequence[str]) -> list[T]:
        def run(part: Sequence[str]) -> list[T]:
            return [job(self.path / name) for name in part]

        if not self.num_workers:
            return run(names)
        share = -(-len(names) // self.num_workers)
        parts = [names[start : start + share] for start in range(0, len(names), share)]
        with ThreadPoolExecutor(self.num_workers) as pool:
            return [result for results in pool.map(run, parts) for result in results]

    def _check_files(self) -> None:
        names, peaks = self.catalogue.names, set()
        check = partial(check_image, intensity_range=self.intensity_range)
        with tqdm(desc="Checking images", total=len(names), delay=2, disable=None) as progress:
            for start in range(0, len(names), FILES_CHECKED_AT_ONCE):
                part = names[start : start + FILES_CHECKED_AT_ONCE]
                peaks.update(self._for_each_file(check, part))
                progress.update(len(part))
        brightest = max((peak for peak in peaks if peak is not None), default=None)
        if self.intensity_range is None and brightest is not None and 0 < brightest < 2**14:
            warnings.warn(
                f"The 16-bit images in {self.path} reach only {brightest} of 65535, so they will "
                f"be nearly black. Set intensity_range to [0, {brightest}].",
                AtlasWarning,
                stacklevel=1,
            )
