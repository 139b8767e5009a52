"""Images as an inventory. They are known by their content, whatever their names."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from lightning_atlas.data.history.inventory import (
    LEFT_OUT,
    PLACES,
    Entry,
    Inventory,
    content_key,
    pack,
    unpack_array,
    unpack_list,
)
from lightning_atlas.data.images.catalogue import Catalogue
from lightning_atlas.errors import InputError

_PARTS, _PART_BYTES = 8, 2**15
_THUMBNAILS, _THUMBNAIL_SIDE = 64, 8


def file_key(path: Path) -> int:
    """Of a large file, only the size and eight evenly spaced parts are read."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size <= _PARTS * _PART_BYTES:
                return content_key(file.read())
            parts = [str(size).encode()]
            for part in range(_PARTS):
                file.seek((size - _PART_BYTES) * part // (_PARTS - 1))
                parts.append(file.read(_PART_BYTES))
            return content_key(*parts)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


class ImageInventory(Inventory):
    kind = "images"

    def __init__(
        self,
        catalogue: Catalogue,
        keys: Sequence[int],
        read: Callable[[np.ndarray], Tensor],
        require_same_splits: Callable[[Mapping[str, Any]], None],
    ) -> None:
        places = np.full(len(keys), LEFT_OUT)
        for split, images in catalogue.splits.items():
            places[images] = PLACES[split]
        super().__init__(catalogue.names, keys, places)
        self._read, self._require_same_splits = read, require_same_splits

    def sketch(self) -> dict[str, Any]:
        return {"thumbnails": self._sample_thumbnails}

    def recognise(self, entry: Entry, unknown: np.ndarray) -> np.ndarray | int:
        """A converted or resized folder: go by the names if a sample still looks as it did."""
        stems = [_stem(name) for name in unpack_list(entry["names"])]
        ours = {_stem(self.names[image]): image for image in np.flatnonzero(unknown)}
        sample = np.array([ours.get(stems[image], -1) for image in _sample(len(stems))])
        if (sample < 0).all():
            return 0
        before = unpack_array(entry["thumbnails"]).reshape(len(sample), -1).astype(float)
        now = self._thumbnails(sample[sample >= 0])
        change = np.abs(before[sample >= 0] - now).mean(1)
        between_images = np.abs(before[:, None] - before).mean(2) + np.diag([255] * len(before))
        if np.median(change) > min(np.median(between_images.min(1)) / 2, 8):
            return 0
        places = dict(zip(stems, unpack_array(entry["places"]), strict=True))
        return np.array([places.get(_stem(name), 0) for name in self.names])

    def infer(self, facts: Mapping[str, Any]) -> int:
        self._require_same_splits(facts)
        return 0

    @cached_property
    def _sample_thumbnails(self) -> Tensor:
        return pack(self._thumbnails(_sample(len(self.names))))

    def _thumbnails(self, images: np.ndarray) -> np.ndarray:
        grey = self._read(images).float().mean(1)
        return adaptive_avg_pool2d(grey, _THUMBNAIL_SIDE).round().byte().flatten(1).cpu().numpy()


def _sample(count: int) -> np.ndarray:
    return np.unique(np.arange(_THUMBNAILS) * count // _THUMBNAILS)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name
