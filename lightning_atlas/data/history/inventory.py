"""A data set as content fingerprints and splits, and the form in which a checkpoint holds that."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Split

FORMAT = 1
HISTORY_KEY = "data_history"
"""Where a DataModule's state lists its entries."""
ON_ALL_KEY = "pretrained_on_all"
"""Marks an entry whose run was asked to train, without labels, on its held-out splits too."""
TRAIN, VAL, TEST, LEFT_OUT = 1, 2, 4, 8
"""One bit for each place that an item can have, so that an item with copies can have several."""
PLACES: dict[Split, int] = {"train": TRAIN, "val": VAL, "test": TEST}

Entry = dict[str, Any]
"""One data set that a model was trained on, as plain values and tensors."""


def content_key(*parts: bytes | np.ndarray) -> int:
    """A fingerprint of 63 bits."""
    return key_of_all(parts)


def key_of_all(parts: Iterable[bytes | np.ndarray]) -> int:
    """The same, for parts that are too large to hold at once."""
    digest = sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.tobytes())
    return int.from_bytes(digest.digest()[:8]) >> 1


def fingerprint(*parts: bytes | np.ndarray) -> str:
    return f"{content_key(*parts):016x}"[-12:]


def pack(values: Any) -> Tensor:
    """Compress a uint8 array, or anything that JSON can hold."""
    content = values.tobytes() if isinstance(values, np.ndarray) else json.dumps(values).encode()
    return torch.frombuffer(bytearray(zlib.compress(content)), dtype=torch.uint8)


def unpack_array(packed: Tensor) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed.cpu().numpy().tobytes()), np.uint8)


def unpack_list(packed: Tensor) -> list[Any]:
    return json.loads(unpack_array(packed).tobytes())


class Inventory:
    """Named units, such as files, that each hold one or more items, such as rows.

    Args:
        names: What messages call each unit.
        keys: For each unit, a number that only units with the same content share.
        places: For each item, the split that the DataModule's settings give it, or `LEFT_OUT`.
        lengths: The number of items in each unit. None is one each.
    """

    kind = "items"
    """What the items are called. Only entries of the same kind are compared."""

    def __init__(
        self,
        names: Sequence[str],
        keys: Sequence[int] | np.ndarray,
        places: np.ndarray,
        lengths: Sequence[int] | None = None,
    ) -> None:
        self.names, self.keys = list(names), np.array(keys, np.int64)
        self.places = places.astype(np.uint8)
        self.lengths = np.array([1] * len(names) if lengths is None else lengths, np.int64)

    # What a kind of data may add

    def sketch(self) -> dict[str, Any]:
        """What `recognise` needs in an entry."""
        return {}

    def recognise(self, entry: Entry, unknown: np.ndarray) -> np.ndarray | int:
        """The places in `entry` of the `unknown` items that are altered copies. 0 for the rest."""
        return 0

    def infer(self, facts: Mapping[str, Any]) -> np.ndarray | int:
        """Each item's place in a run that left only settings and counts. 0 where it is unknown.

        Raises:
            InputError: If the facts show that the splits have moved, but not how.
        """
        return 0

    def doubts(self, entry: Entry, places: np.ndarray) -> list[str]:
        """What else in `entry` speaks against scoring the items that `places` holds out."""
        return []

    def can_use(self, places: np.ndarray) -> bool:
        """Whether these places leave enough in every split."""
        return all((places == place).any() for place in PLACES.values())

    # What all kinds share

    def entry(self, places: np.ndarray) -> Entry:
        return {
            "format": FORMAT,
            "kind": self.kind,
            "id": fingerprint(self.keys, places),
            "names": pack(self.names),
            "keys": torch.from_numpy(self.keys),
            "lengths": pack(self.lengths.tolist()),
            "places": pack(places),
            **self.sketch(),
        }

    def places_in(self, entry: Entry) -> np.ndarray:
        """For each item, all the places that it and its copies had in `entry`. 0 if it is new."""
        if "facts" in entry:
            return np.zeros_like(self.places) | self.infer(entry["facts"])
        if entry["kind"] != self.kind:
            return np.zeros_like(self.places)
        keys, lengths = entry["keys"].cpu().numpy(), np.array(unpack_list(entry["lengths"]))
        places = unpack_array(entry["places"]).copy()
        if np.array_equal(keys, self.keys) and np.array_equal(lengths, self.lengths):
            found = self.places_of_copies(places)  # Spares a key for each of millions of rows.
        else:
            found = self._look_up(_item_keys(keys, lengths), places)
        if not found.all():
            found |= np.where(found, 0, self.recognise(entry, found == 0)).astype(np.uint8)
        return found

    def places_of_copies(self, places: np.ndarray) -> np.ndarray:
        """For each item, its own place and those of its exact copies in this data."""
        if len(np.unique(self.keys)) == len(self.keys):
            return places
        return self._look_up(_item_keys(self.keys, self.lengths), places)

    def describe(self, chosen: np.ndarray) -> str:
        """Count the chosen items, and name the first few of their units."""
        items, ends = np.flatnonzero(chosen), np.cumsum(self.lengths)
        units = np.unique(np.searchsorted(ends, items, side="right"))
        more = f" and {len(units) - 3:,} more" if len(units) > 3 else ""
        names = ", ".join(self.names[unit] for unit in units[:3])
        return f"{len(items):,} of the {self.kind} ({names}{more})"

    def _look_up(self, keys: np.ndarray, places: np.ndarray) -> np.ndarray:
        order = keys.argsort(kind="stable")
        keys = keys[order]
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        keys, places = keys[firsts], np.bitwise_or.reduceat(places[order], firsts)
        ours = _item_keys(self.keys, self.lengths)
        nearest = np.searchsorted(keys, ours).clip(max=len(keys) - 1)
        return places[nearest] * (keys[nearest] == ours)


def _item_keys(keys: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """A unit's key plus each item's position in it."""
    return (keys - (np.cumsum(lengths) - lengths)).repeat(lengths) + np.arange(lengths.sum())
