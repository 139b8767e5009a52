"""MNIST as an inventory: the images of the chain, and those that probes are scored on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_atlas.data.history.inventory import TEST, TRAIN, VAL, Inventory, content_key


class DigitInventory(Inventory):
    """The splits are fixed, so `num_images` can only make the chain reach the validation images."""

    kind = "MNIST images"

    def __init__(
        self, train: np.ndarray, test: np.ndarray, num_images: int, first_val: int
    ) -> None:
        self._val_numbers = np.arange(first_val, len(train))
        parts = {TRAIN: train[:num_images], VAL: train[first_val:], TEST: test}
        names = [f"train/{number}" for number in (*range(num_images), *self._val_numbers)]
        names += [f"test/{number}" for number in range(len(test))]
        keys = [content_key(image) for part in parts.values() for image in part]
        super().__init__(names, keys, np.repeat(list(parts), list(map(len, parts.values()))))

    def infer(self, facts: Mapping[str, Any]) -> np.ndarray:
        places = np.zeros_like(self.places)
        was_trained_on = self._val_numbers < facts.get("num_images", 0)
        places[self.places == VAL] = VAL | TRAIN * was_trained_on
        return places

    def can_use(self, places: np.ndarray) -> bool:
        return False  # No image can change its split.
