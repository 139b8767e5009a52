"""Images that come as arrays, in memory or in one NumPy file with MedMNIST's keys."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_atlas.data.files import load_numpy
from lightning_atlas.data.images.levels import Pixels
from lightning_atlas.data.images.splits import Listing
from lightning_atlas.data.names import SPLIT_WORDS, split_named_in
from lightning_atlas.data.splits import SPLITS
from lightning_atlas.errors import InputError
from lightning_atlas.playing.observations import without_alpha
from lightning_atlas.raw_inputs import as_numbers

_BANDS = ((1, 3), (4,), (2,))
"""How many values a pixel can have. A side of 3 is likelier to be the channels than one of 4."""
_ROLES = {"x": "images", "arr_0": "images", "y": "labels"}
_KEYS = "train_images, train_labels, val_images, val_labels, test_images and test_labels"


def images_in(array: Any, name: str) -> list[Pixels]:
    """The images of `[images, height, width]`, with a channel axis first, last or absent."""
    array = as_numbers(array, name)
    found = f"{name} has shape {list(array.shape)}"
    array, ends = (array[..., None], [3]) if array.ndim == 3 else (array, [1, 3])
    choices = ([axis for axis in ends if array.shape[axis] in bands] for bands in _BANDS)
    if array.ndim != 4 or not (axes := next(filter(None, choices), None)):
        raise InputError(
            f"{found}. Give [images, height, width], with or without an axis of grey or RGB "
            "channels. 3D volumes and other bands are not supported."
        )
    if len(axes) > 1:
        raise InputError(f"{found}, so its channels could be first or last. Give image files.")
    array = np.moveaxis(array, axes[0], 3)
    mode = "L" if array.shape[3] < 3 else "RGB"
    array = without_alpha(array, len(mode), name)
    return [Pixels(f"{name}/{row}", values, mode) for row, values in enumerate(array)]


def is_archive(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and not path.is_dir()


def list_archive(path: Path, use_labels: bool) -> Listing:
    """In the order train, val, test. Other arrays with a value for each image are its owners."""
    images, units, labels, owners, unused = [], [], [], [], []
    for split, arrays in _by_split(path).items():
        unused += [key for role, (key, _) in arrays.items() if role not in ("images", "labels")]
        key, array = arrays.pop("images", ("", np.empty(0)))
        if not array.size:
            continue
        images += images_in(array, f"{path}: {key}")
        count, names = len(array), [f"{key}/{row}" for row in range(len(array))]
        units.append(pd.DataFrame({"name": names, "file": names, "split": split}))
        key, values = arrays.pop("labels", ("", None))
        values = values if use_labels and values is not None else np.empty((count, 0))
        if values.shape[:1] != (count,) or values.ndim > 2:
            raise InputError(
                f"{key} of {path} has shape {list(values.shape)}, for {count:,} images. "
                "Give [images] or [images, labels], or set use_labels to false."
            )
        table = pd.DataFrame(values.astype(float if values.dtype.kind in "biuf" else str))
        labels.append(table.mask(table.isin(["", "nan"])))
        columns = {r: a.ravel().astype(str) for r, (_, a) in arrays.items() if a.size == count}
        owners.append(pd.DataFrame(columns, range(count)))
    if not images:
        raise InputError(f"{path} has no images in {', '.join(unused)}. Name its arrays {_KEYS}.")
    if len({table.shape[1] for table in labels} - {0}) > 1:
        raise InputError(f"The splits of {path} differ in their number of labels. Make them alike.")
    tables = [pd.concat(parts, ignore_index=True) for parts in (units, labels, owners)]
    note = f"Not read as images or labels in {path}: {', '.join(unused)}. Those are {_KEYS}."
    return Listing(images, tables[0], _named(tables[1]), tables[2], note if unused else None)


def _named(table: pd.DataFrame) -> pd.DataFrame:
    """One column of text or whole numbers, or one-hot columns, are the variable "class"."""
    known = table.dropna()
    if table.shape[1] > 1 and known.isin([0, 1]).all(axis=None) and known.sum(axis=1).eq(1).all():
        return pd.DataFrame({"class": known.to_numpy().argmax(1)}, known.index).reindex(table.index)
    is_whole = (known.select_dtypes("float") % 1 == 0).all(axis=None)
    is_class = table.shape[1] == 1 and is_whole
    return table.set_axis(["class"], axis=1) if is_class else table.add_prefix("label_")


def _by_split(path: Path) -> dict[str, dict[str, tuple[str, np.ndarray]]]:
    """Each array and its key by split and role. `val_images` and `x_val` mean the same."""
    found: dict[str, dict[str, tuple[str, np.ndarray]]] = {split: {} for split in SPLITS}
    content = load_numpy(path, "Unpack it into image files, which need not fit in memory.", 1)
    for key, array in (content if isinstance(content, dict) else {"images": content}).items():
        words, split = re.split(r"[_ -]", key.lower()), split_named_in(key) or "train"
        role = "_".join(word for word in words if word not in SPLIT_WORDS)
        first, _ = found[split].setdefault(_ROLES.get(role, role), (key, array))
        if first != key:
            raise InputError(f"{first} and {key} of {path} mean the same. Keep one of them.")
    return found
