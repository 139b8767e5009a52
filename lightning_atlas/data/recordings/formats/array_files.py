"""Opening NumPy and HDF5 files as named arrays, and leaving the large ones unread."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.files import load_numpy
from lightning_atlas.data.recordings.formats import containers
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError, optional_import
from lightning_atlas.limits import require_memory

SIZE_CURE = "Save it as HDF5 or .npy, which are read in pieces."
_MOST_VALUES_READ_WHOLE = 2**20
_names_labels = re.compile("y|labels?|targets?", re.I).fullmatch


@dataclass
class Unread:
    """An array that is read from its file when it is indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[tuple[Any, ...]], np.ndarray]

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.read(index if isinstance(index, tuple) else (index,))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        job = f"Reading an array of shape {list(self.shape)}"
        require_memory(8 * prod(self.shape), job, "Store it as [time, channels], or shorten it.")
        return np.asarray(self.read(()))


def read_numpy(path: Path, options: ReadOptions) -> Iterator[Table]:
    if isinstance(arrays := load_numpy(path, SIZE_CURE), np.ndarray):
        # A large one is mapped anew for each piece, since the pages of a map count as memory.
        unread = Unread(arrays.shape, arrays.dtype, lambda at: np.array(np.load(path, "r")[at]))
        array = unread if arrays.size > _MOST_VALUES_READ_WHOLE else np.array(arrays)
        yield containers.table_of_array(array, {}, str(path), options.time_axis)
        return
    if options.dataset or any(array.ndim > 2 for array in arrays.values()):
        yield from containers.tables_of_container(arrays, str(path), options)
        return
    metadata = arrays
    arrays = {n: a.T if options.time_axis else a for n, a in arrays.items() if a.size > 1}
    if not arrays:
        raise InputError(f"{path} holds no recording. Give an array of [time, channels].")
    shape = max(arrays.values(), key=np.size).shape
    if options.time_axis is None:
        containers.require_time_longest(shape, shape[0], shape[-1], str(path))
    for name in (n for n, a in arrays.items() if len(a) != shape[0] and a.shape != shape[1:]):
        raise InputError(
            f"{path}: {name!r} has {len(arrays[name]):,} time steps, and the largest array has "
            f"{shape[0]:,}. Give arrays of one length, or name the signal in `dataset`."
        )
    columns = {name: array for name, array in arrays.items() if len(array) == shape[0]}
    table = Table(str(path), containers.frame_of(columns, str(path)))
    labels = {n: a for n, a in columns.items() if _names_labels(n) and a.shape != shape}
    table.roles = dict.fromkeys(map(str, containers.frame_of(labels, str(path))), "other")
    yield containers.described(table, metadata)


def read_hdf5(path: Path, options: ReadOptions) -> Iterator[Table]:
    h5py = optional_import("h5py", "hdf5", f"Reading {path}")
    with h5py.File(path, "r") as file:
        arrays: dict[str, Any] = {name: np.asarray(value) for name, value in file.attrs.items()}

        def collect(name: str, node: Any) -> None:
            if isinstance(node, h5py.Dataset) and node.shape is not None:
                arrays[name] = as_stated(node) if node.dtype.kind in "iuf" else node
            arrays.update({f"{name}/{key}": np.asarray(own) for key, own in node.attrs.items()})

        file.visititems(collect)
        yield from containers.tables_of_container(arrays, str(path), options)


def as_stated(dataset: Any) -> Unread:
    """HDF5's numbers with NaN for fill values, and scaled as netCDF's attributes say."""
    attributes = dataset.attrs
    stated = [np.ravel(attributes.get(name, [])) for name in ("_FillValue", "missing_value")]
    stated.append(np.ravel(dataset.fillvalue or []))
    fills = np.concatenate([own[own == own] for own in stated]).astype(dataset.dtype)  # No NaN.
    scale, *scales = np.unique(attributes.get("scale_factor", 1))
    offset, *offsets = np.unique(attributes.get("add_offset", 0))
    is_unsigned = np.ravel(attributes.get("_Unsigned", "")).astype(str).tolist() == ["true"]
    meant = dataset.dtype.str.replace("i", "u") if is_unsigned else dataset.dtype
    is_plain = not (len(fills) or is_unsigned) and (scale, offset) == (1, 0)
    floats = np.dtype(float, metadata=dict(dataset.dtype.metadata or {}))  # With an enum's names.
    is_whole = dataset.external or dataset.id.get_storage_size()
    if dataset.is_virtual:
        folder = Path(dataset.file.filename).parent
        parts = (Path(part.file_name) for part in dataset.virtual_sources())
        # These are the places where HDF5 looks.
        is_whole = all(any(map(Path.exists, (folder / p, folder / p.name, p))) for p in parts)
    elif dataset.chunks:
        chunks = np.ceil(np.divide(dataset.shape, dataset.chunks))
        is_whole = dataset.id.get_num_chunks() == chunks.prod()

    def read(index: tuple[Any, ...]) -> np.ndarray:
        if not (is_whole or dataset.fillvalue):
            raise ValueError(f"parts of {dataset.name} were never written or are missing")
        if scales or offsets:
            raise ValueError(f"{dataset.name} has several scales or offsets, so apply them first")
        values = dataset[index]
        if is_plain:
            return values
        scaled = np.asarray(values.view(meant) * float(scale) + offset, float)
        return np.where(np.isin(values, fills), np.nan, scaled).view(floats)

    return Unread(dataset.shape, dataset.dtype if is_plain else floats, read)
