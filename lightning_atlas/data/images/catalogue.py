"""Which images there are, with their classes and their splits."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple, get_args

import numpy as np

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.errors import InputError

UNLABELLED = -1
SPLIT_FOLDERS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class LabelTable(NamedTuple):
    variables: list[Variable]
    values: np.ndarray
    """`[images, variables]`"""


@dataclass(frozen=True)
class Catalogue:
    names: Sequence[str]
    classes: list[str]
    labels: np.ndarray
    """For each image, its index in `classes`, or `UNLABELLED`."""
    splits: dict[Split, np.ndarray]
    """Each split's images, shuffled so that any stretch of it has the split's mix of classes."""
    table: LabelTable | None = None
    """The labels to probe, where they come as numbers and not as the names of classes."""

    def label_table(self) -> LabelTable:
        variables = (
            [Variable("class", classes=tuple(self.classes))] if len(self.classes) > 1 else []
        )
        return self.table or LabelTable(variables, self.labels[:, None])

    def labelled(self, split: Split) -> np.ndarray:
        return self.splits[split][self.labels[self.splits[split]] != UNLABELLED]


def require_fractions(**fractions: float) -> None:
    if not (all(value > 0 for value in fractions.values()) and sum(fractions.values()) < 1):
        given = " and ".join(f"{name}={value}" for name, value in fractions.items())
        raise InputError(f"With {given} a split is empty. Hold out more than 0 and less than 1.")


def read_layout(names: Sequence[str]) -> tuple[list[Split], list[str | None]]:
    """Each image's split and class, from a name of the form `[split/][class/]file`."""
    paths = [name.split("/") for name in names]
    splits = [SPLIT_FOLDERS.get(path[0].lower()) for path in paths]
    # "train" can be a class name, like "car" and "ship".
    if all(splits) and "train" in splits:
        paths = [path[1:] for path in paths]
    elif "train" in splits and len(set(splits) - {None}) > 1:
        raise InputError(
            f"{names[splits.index(None)]} lies beside the folders of the splits. "
            "Move it into one of them, or out of the data's folder."
        )
    else:
        splits = [None] * len(names)
    return [split or "train" for split in splits], [p[0] if len(p) > 1 else None for p in paths]


def make_catalogue(
    names: Sequence[str],
    given_splits: Sequence[Split],
    class_names: Sequence[str | None],
    fractions: Mapping[Split, float],
) -> Catalogue:
    """A split that has no images of its own takes its fraction of each class's training images.

    The choice depends on the names alone, so runs with different seeds share their splits.
    """
    classes = sorted({name for name in class_names if name is not None})
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers.get(name, UNLABELLED) for name in class_names], dtype=np.int64)
    digests = b"".join(blake2b(os.fsencode(name), digest_size=8).digest() for name in names)
    lots = np.frombuffer(digests, dtype="<u4").reshape(-1, 2) / 2**32

    given = np.array(given_splits)
    splits = {s: _interleaved(np.flatnonzero(given == s), labels, lots) for s in get_args(Split)}
    num_training = len(splits["train"])
    for split, fraction in fractions.items():
        if not len(splits[split]):
            count = round(fraction * num_training)
            splits[split], splits["train"] = np.split(splits["train"], [count])
    return Catalogue(names, classes, labels, splits)


def _interleaved(images: np.ndarray, labels: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """`images` in the order of their lots, with each class spread evenly from first to last."""
    images = images[np.lexsort((lots[images, 0], labels[images]))]
    _, starts, counts = np.unique(labels[images], return_index=True, return_counts=True)
    place_in_class = np.arange(len(images)) - starts.repeat(counts)
    position = (place_in_class + lots[images, 1]) / counts.repeat(counts)
    return images[position.argsort(kind="stable")]
