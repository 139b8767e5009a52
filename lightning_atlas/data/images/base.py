"""What the image DataModules share: pairs of views, labelled splits and batches to predict on."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split, Variable
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.history.inventory import PLACES, content_key, fingerprint
from lightning_atlas.data.images.augmentation import Augmentation, augment
from lightning_atlas.data.images.catalogue import Catalogue
from lightning_atlas.data.images.deep import IntensityRange
from lightning_atlas.data.images.inventory import ImageInventory
from lightning_atlas.data.images.raw import square_batches
from lightning_atlas.data.sampling import Batches, Draw, Pairs
from lightning_atlas.errors import require_at_least
from lightning_atlas.gpu.resident import Reader


class ImageDataModule(PairDataModule):
    """Pairs are two random views of one image. A subclass lists the images and reads them.

    Every input that it yields is uint8 `[batch, channels, image_size, image_size]`.
    """

    independent_rows = True
    image_size: int
    source_size: int
    """The side of the square that views are cropped from."""
    channels = 3
    intensity_range: IntensityRange | None = None
    square: str | None = None
    _inventory: ImageInventory

    def __init__(
        self,
        batch_size: int,
        augmentation: Augmentation,
        max_probe_images: int | None,
        seed: int | None,
    ) -> None:
        super().__init__(batch_size, seed)
        if max_probe_images is not None:
            require_at_least(1, max_probe_images=max_probe_images)
        self.augmentation = augmentation
        self.max_probe_images = max_probe_images

    @abstractmethod
    def list_images(self) -> Catalogue: ...

    @abstractmethod
    def read(self, images: np.ndarray, size: int) -> Tensor:
        """Those images of the catalogue, whole, as uint8 `[batch, channels, size, size]`."""

    @abstractmethod
    def images_to_predict(self) -> np.ndarray: ...

    @cached_property
    def catalogue(self) -> Catalogue:
        return self.list_images()

    def image_keys(self) -> list[int]:
        """A fingerprint of each image's content."""
        count, size = len(self.catalogue.names), self.measuring_batch_size
        parts = np.split(np.arange(count), range(size, count, size))
        batches = (self.read(images, self.image_size).cpu().numpy() for images in parts)
        return [content_key(image) for batch in batches for image in batch]

    def require_same_splits(self, facts: Mapping[str, Any]) -> None:
        """Refuse settings and counts that differ from those of a run with no fuller record."""

    def take_inventory(self) -> ImageInventory:
        read = partial(self._read_at_size, self.image_size)
        return ImageInventory(self.catalogue, self.image_keys(), read, self.require_same_splits)

    def pair_source(self, split: Split) -> Pairs:
        images, read = self._kept_catalogue().splits[split], self._reader(self.source_size)
        return Pairs(len(images), partial(self._draw_pairs, images, read), random_views=True)

    def label_variables(self) -> list[Variable]:
        return self.catalogue.label_table().variables

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        """Whole images and `[batch, variables]` labels. A folder's index its sorted class names."""
        images, read = self._probe_images(split), self._reader(self.image_size)

        def make(start: int, stop: int) -> tuple[Tensor, Tensor]:
            labels = torch.from_numpy(self.catalogue.label_table().values[images[start:stop]])
            return read(images[start:stop]), labels

        return Batches(len(images), self.measuring_batch_size, make)

    def prediction_batches(self) -> Batches[tuple[Tensor, Sequence[str]]]:
        """Whole images and their names, in input order."""
        images = self.images_to_predict()

        def make(start: int, stop: int) -> tuple[Tensor, Sequence[str]]:
            names = [self.catalogue.names[image] for image in images[start:stop]]
            return self.read(images[start:stop], self.image_size), names

        return Batches(len(images), self.measuring_batch_size, make)

    def predict_dataloader(self) -> Batches[tuple[Tensor, Sequence[str]]]:
        return self.prediction_batches()

    def raw_batches(self, raw: Any) -> Iterator[Tensor]:
        """Images of any size: files, folders, Pillow images, arrays, tensors, or a list of them."""
        settings = self.image_size, self.channels, self.intensity_range, self.square == "crop"
        return square_batches(raw, self.measuring_batch_size, *settings)

    def budget(self) -> dict[str, Any]:
        return super().budget() | {
            "fingerprint": fingerprint(self._inventory.keys, self.catalogue.label_table().values),
            **self._split_sizes(self._kept_catalogue()),
            "probe_images": len(self._probe_images("train")) if self.label_variables() else 0,
            "classes": len(self.catalogue.classes),
            "image_size": self.image_size,
            **asdict(self.augmentation),
        }

    def _kept_catalogue(self) -> Catalogue:
        if (places := self.kept_places()) is None:
            return self.catalogue
        mixed = np.concatenate(list(self.catalogue.splits.values()))
        splits = {split: mixed[places[mixed] == place] for split, place in PLACES.items()}
        return replace(self.catalogue, splits=splits)

    @staticmethod
    def _split_sizes(catalogue: Catalogue) -> dict[str, int]:
        names = {"train": "training_items", "val": "validation_images", "test": "test_images"}
        return {names[split]: len(images) for split, images in catalogue.splits.items()}

    def _reader(self, size: int) -> Reader:
        name, count = f"images of {size}×{size}", len(self.catalogue.names)
        return self.resident(self, name, count, partial(self._read_at_size, size))

    def _read_at_size(self, size: int, images: np.ndarray) -> Tensor:
        return self.read(images, size)

    def _probe_images(self, split: Split) -> np.ndarray:
        most = self.max_probe_images if split == "train" else None
        return self._kept_catalogue().labelled(split)[:most]

    def _draw_pairs(self, images: np.ndarray, read: Reader, draw: Draw) -> PairBatch:
        count = len(draw.indices)
        parameters = self.augmentation.draw(draw.rng, 2 * count, self.source_size)
        our_views = np.arange(2 * count).reshape(2, count)[:, draw.share].ravel()
        sources = read(images[draw.indices[draw.share]])
        twice = sources.to(draw.device, non_blocking=True).repeat(2, 1, 1, 1)
        return PairBatch(*augment(twice, parameters.rows(our_views), self.image_size).chunk(2))
