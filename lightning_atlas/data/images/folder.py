"""The user's own images, in a folder or in one NumPy file."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from lightning_atlas.data.history.preparing import require_as_trained
from lightning_atlas.data.images.arrays import is_archive, list_archive
from lightning_atlas.data.images.augmentation import Augmentation
from lightning_atlas.data.images.base import ImageDataModule, sample_extents
from lightning_atlas.data.images.files import decode, find_images
from lightning_atlas.data.images.levels import Pixels
from lightning_atlas.data.images.splits import (
    Listing,
    folders_are_groups,
    read_layout,
    refuse_folders_beside_images,
    refuse_parts_as_classes,
)
from lightning_atlas.data.images.squares import inspect, key_of, raw_images
from lightning_atlas.data.labels import MOST_CLASSES, Labels, Task, encode_labels
from lightning_atlas.data.listings import listed_owners
from lightning_atlas.data.names import as_unicode, composed
from lightning_atlas.data.source import Source
from lightning_atlas.data.splits import SplitRule
from lightning_atlas.errors import InputError, require_at_least, require_choice, warn
from lightning_atlas.gpu.resident import Reader
from lightning_atlas.limits import require_memory

USUAL_SIZE = 32
_FILES_AT_ONCE = 256
_BYTES_PER_VALUE = 20
"""What augmentation holds for each value of a square: two views, in float32, with weights."""


class ImageFolderDataModule(ImageDataModule):
    """Two random views of each image in a folder. Images are decoded when a batch needs them.

    The folder holds images, or one folder for each class, or `train/`, `val/` and `test/` with
    either inside. Each image is turned upright and, by default, stretched to a square. "As in
    training" applies when a trained model is scored or resumed, and not in a new fit.

    Args:
        path: The folder, a pattern such as "scans/**/*_left.png", or a `.npz` file with
            `train_images`, `train_labels`, `val_images`, ...
        image_size: The side of the square that the encoder sees, in pixels. None is as in
            training, or else 32.
        batch_size: Pairs in a batch, for each process.
        channels: 3 for colour, 1 to read every image as greyscale.
        intensity_range: The values of black and white in images with more than 8 bits. None fits
            them on the training images.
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
        num_workers: Threads that decode images. 0 decodes in the calling thread, as tiny files are.
        seed: Decides every batch, but not the splits. None follows `seed_everything`.
        square: "crop" keeps the central square of each image. "stretch" keeps all. None is as in
            training, or else "stretch".
        group_by: What the images of one patient or scene share, which keeps them in one split:
            "folder", an array of the `.npz` file, a column of a text table in `path` that
            lists the images, or a regular expression that is searched in the path below the class
            folder. None looks for a column such as `patient_id`, or names such as `sub-01`.
        split_by: "image" holds out single images, whatever their groups. None keeps groups whole.
        label_tasks: "classification" or "regression", by label. None classifies whole numbers.
    """

    def __init__(
        self,
        path: str | Path,
        image_size: int | None = None,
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
        group_by: str | None = None,
        split_by: Literal["group", "image"] | None = None,
        label_tasks: dict[str, Task] | None = None,
    ) -> None:
        views = Augmentation(
            min_crop_area, flip_probability, colour_strength, greyscale_probability
        )
        require_choice("split_by", split_by or "group", ("group", "image"))
        rule = SplitRule("image", group_by, split_by, val_fraction, test_fraction)
        super().__init__(rule, label_tasks, views, max_probe_images, batch_size, seed)
        require_at_least(1, image_size=USUAL_SIZE if image_size is None else image_size)
        require_at_least(0, num_workers=num_workers)
        require_choice("square", square or "stretch", ("stretch", "crop"))
        if path == "":
            raise InputError("path is empty. Set it to a folder of images or a .npz file.")
        if channels not in (1, 3):
            raise InputError(f"channels must be 1 or 3, but it is {channels}.")
        if intensity_range and not 0 < intensity_range[1] - intensity_range[0] < float("inf"):
            raise InputError(f"intensity_range must be [black, white], rising: {intensity_range}.")
        self.path, self.use_labels = Path(path).expanduser(), use_labels
        self.image_size, self.channels, self.square = image_size or USUAL_SIZE, channels, square
        self._asked = image_size, square
        self.intensity_range = intensity_range
        self.check_files, self.num_workers = check_files, num_workers
        self._require_room_to_augment(2)

    def open_own(self) -> Source:
        images, units, labels, owners, warning = self._list()
        self._require_room_to_augment(min(max(self.batch_size, _FILES_AT_ONCE), len(images)))
        if warning:
            warn(self, warning)
        is_labelled = labels.notna().any(axis=1).groupby(units["split"]).any()
        if is_labelled.any() and not is_labelled.all():
            cause = f"The {is_labelled.idxmin()} split of {self.path} has no labels"
            warn(self, f"{cause}, so labels are not used. Add some, or set use_labels to false.")
        labels = labels if is_labelled.all() else labels[[]]
        hashes, extents = self._survey(images)
        title, units = self.path.resolve().name, units.assign(length=1, **hashes)
        return self.source_of(title, units, images, extents, labels=labels, owners=owners)

    def settings_to_keep(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("image_size", "channels", "square")}

    def prepare_as(self, state: dict[str, Any]) -> None:
        if self.channels == 3:  # It is the default, and so may not have been chosen.
            require_as_trained(state, "channels", 3)
        super().prepare_as(state)

    def _use(self, trained: dict[str, Any]) -> None:
        super()._use(trained)
        size, square = self._asked
        framing = size or trained.get("image_size", USUAL_SIZE), square or trained.get("square")
        if framing != (self.image_size, self.square):
            (self.image_size, self.square), self._own = framing, None
            self._forget()

    def view_reader(self) -> Reader:
        source, size = self.source, 2 * self.image_size  # So that a small crop still has detail.
        read = partial(source.facts["read"], size)
        return self.resident(source, f"images of {size}×{size}", source.num_rows, read)

    def read_labels(self) -> Labels:
        """Whole numbers are classes, however many."""
        table = self.source.labels
        whole = (table.select_dtypes("float").fillna(0) % 1 == 0).all()
        tasks: dict[str, Task] = {str(c): "classification" for c in table if whole.get(c, True)}
        return encode_labels(table, self.source.num_rows, tasks | self.label_tasks)

    def describe(self) -> Iterable[str]:
        return [f"{self.path}: {self.source.num_rows:,} images"]

    def budget(self) -> dict[str, Any]:
        return {"path": str(self.path)} | super().budget()

    def image_sides(self, enough: int) -> Iterator[tuple[int, ...]]:
        """The width and height of some images. A large JPEG may count as only `enough`."""
        images = list(raw_images(self.path))
        for image in images[:: len(images) // _FILES_AT_ONCE + 1]:
            with suppress(InputError):  # Opening the data reports it.
                image = decode(image, enough) if isinstance(image, Path) else image
                yield image.values.shape[1::-1] if isinstance(image, Pixels) else image.size

    def _list(self) -> Listing:
        if is_archive(self.path):
            return list_archive(self.path, self.use_labels)
        if self.path.is_file():
            raise InputError(f"{self.path} is one file. Set path to a folder, or a .npz file.")
        folder, names = find_images(self.path)
        if self.use_labels:
            refuse_folders_beside_images(folder, names)
        spelt = list(map(as_unicode, names))
        units = read_layout(list(map(composed, spelt))).assign(on_disk=spelt)
        classes, group_by = units["folder"], self.rule.group_by
        if not self.use_labels or (group_by and folders_are_groups(units, group_by)):
            classes = units["file"].str.extract("(.*?)/", expand=False)
            units["file"] = (units["folder"] + "/").fillna("") + units["file"]
        if (count := classes.nunique() if self.use_labels else 0) > MOST_CLASSES:
            raise InputError(
                f"{self.path} has {count:,} class folders, and a probe takes at most "
                f"{MOST_CLASSES:,} classes. If they are no classes, set use_labels to false."
            )
        if count > 1 and "class" not in self.label_tasks:
            refuse_parts_as_classes(folder, classes.dropna().unique().tolist())
        labels = pd.DataFrame({"class": classes} if count > 1 else {}, units.index)
        owners = listed_owners(folder, units["name"], group_by)
        return Listing(list(map(folder.joinpath, names)), units, labels, owners)

    def _survey(self, images: Sequence[Any]) -> tuple[dict[str, list[int]], dict[int, Any]]:
        """Each image's hashes, and the extents of the deep ones."""
        keys = list(map(key_of, images))
        if not self.check_files:
            return {"key": keys, "content": keys}, sample_extents(images)
        found = []
        with tqdm(desc="Checking images", total=len(images), delay=2, disable=None) as progress:
            for start in range(0, len(images), _FILES_AT_ONCE):
                found += self.for_each(inspect, images[start : start + _FILES_AT_ONCE])
                progress.update(len(found) - start)
        decoded = [key for key, _ in found]
        contents = pd.factorize(np.array(decoded))[0].tolist()
        extents = {row: extent for row, (_, extent) in enumerate(found) if extent}
        return {"key": keys, "decoded_key": decoded, "content": contents}, extents

    def _require_room_to_augment(self, count: int) -> None:
        size = count * self.channels * (2 * self.image_size) ** 2 * _BYTES_PER_VALUE
        job = f"Augmenting {count} images at image_size={self.image_size}"
        require_memory(size, job, "Lower image_size or batch_size.")
