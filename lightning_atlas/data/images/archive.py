"""A data set of images in one NumPy file, with MedMNIST's keys."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np
from PIL import Image

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.data.images.arrays import ImageStack, image_stacks
from lightning_atlas.data.images.catalogue import (
    SPLIT_FOLDERS,
    Catalogue,
    LabelTable,
    make_catalogue,
)
from lightning_atlas.data.images.deep import IntensityRange
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.limits import require_memory
from lightning_atlas.raw_inputs import as_numbers

_ROLES = {"images": "images", "x": "images", "labels": "labels", "y": "labels"}
_KEYS = "train_images, train_labels, val_images, val_labels, test_images and test_labels"


@dataclass(frozen=True)
class Archive:
    stacks: list[ImageStack]
    """In the order train, val, test. Images are numbered through all of them."""
    names: list[str]
    splits: list[Split]
    table: LabelTable | None

    def image(self, number: int) -> Image.Image:
        for stack in self.stacks:
            if number < len(stack):
                break
            number -= len(stack)
        return stack[number]

    def catalogue(self, fractions: Mapping[Split, float]) -> Catalogue:
        classes: list[str | None] = [None] * len(self.names)
        if self.table is not None:
            is_one_class = self.table.variables == [Variable("class")]
            classes = [str(row[0]) if is_one_class else "" for row in self.table.values]
        catalogue = make_catalogue(self.names, self.splits, classes, fractions)
        return replace(catalogue, table=self.table)


def is_archive(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and not path.is_dir()


def read_archive(path: Path, given: IntensityRange | None, use_labels: bool) -> Archive:
    arrays = _read_arrays(path)
    keys = _keys_by_role(path, list(arrays))
    present = {s: k for s in get_args(Split) if (k := keys.get((s, "images"))) and arrays[k].size}
    if not present:
        raise InputError(
            f"{path} has no images in {', '.join(arrays) or 'it'}. Name its arrays {_KEYS}."
        )
    if unused := [key for key in arrays if key not in keys.values()]:
        message = f"Not used in {path}: {', '.join(unused)}. The names that are read are {_KEYS}."
        warnings.warn(message, AtlasWarning, stacklevel=1)
    sources = [f"{key} of {path}" for key in present.values()]
    images = list(map(as_numbers, (arrays[key] for key in present.values()), sources))
    stacks = image_stacks(images, sources, given)
    counts = dict(zip(present, map(len, stacks), strict=True))
    labels = {s: (key, arrays[key]) for (s, role), key in keys.items() if role == "labels"}
    return Archive(
        stacks,
        names=[f"{present[split]}/{row}" for split in counts for row in range(counts[split])],
        splits=[split for split in counts for _ in range(counts[split])],
        table=_label_table(path, labels, counts) if use_labels and labels else None,
    )


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Set path to a .npz file or a folder of images.")
    cure = "Unpack it into a folder of image files, which need not fit in memory."
    try:
        if not zipfile.is_zipfile(path):
            return {"images": np.load(path, mmap_mode="r", allow_pickle=False)}
        with zipfile.ZipFile(path) as file:
            require_memory(sum(part.file_size for part in file.infolist()), f"Reading {path}", cure)
        with np.load(path, allow_pickle=False) as content:
            return {key: np.asarray(content[key]) for key in content}
    except InputError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(
            f"Cannot read {path}: it is cut off, damaged, or holds Python objects, which are never "
            "loaded. Download it again, or save plain arrays with numpy.savez."
        ) from error


def _keys_by_role(path: Path, names: list[str]) -> dict[tuple[Split, str], str]:
    """`val_images` and `x_val` both mean the validation images. Without a split, it is train."""
    keys: dict[tuple[Split, str], str] = {}
    for name in names:
        words = re.split(r"[_ -]", name.lower()) if names != ["arr_0"] else ["images"]
        roles = [_ROLES[word] for word in words if word in _ROLES]
        splits = [SPLIT_FOLDERS[word] for word in words if word in SPLIT_FOLDERS]
        if len(roles) == 1 and len(splits) == len(words) - 1 <= 1:
            first = keys.setdefault((splits[0] if splits else "train", roles[0]), name)
            if first != name:
                raise InputError(f"{first} and {name} of {path} mean the same. Keep one of them.")
    return keys


def _label_table(
    path: Path, labels: Mapping[Split, tuple[str, np.ndarray]], counts: Mapping[Split, int]
) -> LabelTable | None:
    for split, (key, array) in labels.items():
        if array.shape[:1] != (counts.get(split, 0),) or array.ndim > 2:
            raise InputError(
                f"{key} of {path} has shape {list(array.shape)}, for {counts.get(split, 0):,} "
                "images. Give [images] or [images, labels], or set use_labels to false."
            )
    if bare := [split for split in counts if split not in labels]:
        message = (
            f"{path} has no {bare[0]}_labels, so labels are not used. Add them, leave out that "
            "split's images, or set use_labels to false."
        )
        warnings.warn(message, AtlasWarning, stacklevel=1)
        return None
    parts = [labels[split][1].reshape(count, -1) for split, count in counts.items()]
    if len({part.shape[1] for part in parts}) > 1:
        raise InputError(f"The splits of {path} differ in their number of labels. Make them alike.")
    values = np.concatenate(parts)
    classes: tuple[str, ...] = ()
    if values.dtype.kind in "US":
        names, numbers = np.unique(values, return_inverse=True)
        classes, values = tuple(names.astype(str).tolist()), numbers.reshape(values.shape)
    values = as_numbers(values, f"An array of labels in {path}").astype(np.float64)
    are_flags = values.shape[1] > 1 and not classes and np.isin(values, (0, 1)).all()
    if are_flags and (values.sum(1) == 1).all():
        values = values.argmax(1, keepdims=True)  # One-hot classes.
    variables = [
        Variable(
            "class" if values.shape[1] == 1 and is_whole else f"label_{column}",
            task="classification" if is_whole else "regression",
            classes=classes,
        )
        for column, is_whole in enumerate((values % 1 == 0).all(0))
    ]
    return LabelTable(variables, values if (values % 1).any() else values.astype(np.int64))
