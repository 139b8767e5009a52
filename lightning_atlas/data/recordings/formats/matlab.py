"""Reading MATLAB's files. A struct's fields and a cell array's members are named by their paths."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.formats.containers import tables_of_container
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.signals import reading
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import optional_import


def read_matlab(path: Path, options: ReadOptions) -> dict[str, Table]:
    pymatreader = optional_import("pymatreader", "mat", f"Reading {path}")
    h5py = optional_import("h5py", "mat", f"Reading {path}")
    with reading(path, "a MAT file"):
        if h5py.is_hdf5(path):  # Version 7.3. pymatreader would load all of it.
            with h5py.File(path, "r") as file:
                variables = {n: _decoded(file[n], h5py) for n in file if not n.startswith("#")}
                return tables_of_container(dict(_arrays("", variables)), str(path), options)
        with warnings.catch_warnings(action="ignore"):  # About objects, which are no signals.
            variables = pymatreader.read_mat(path)
        scipy_io = optional_import("scipy.io", "mat", f"Reading {path}")
        for name, shape, _ in scipy_io.whosmat(path):
            if len(shape) == 3 and isinstance(variables.get(name), np.ndarray):
                variables[name] = variables[name].reshape(shape)  # Trials of one channel.
        variables = {n: value for n, value in variables.items() if not n.startswith("__")}
        return tables_of_container(dict(_arrays("", variables)), str(path), options)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, list) and not all(map(np.isscalar, value)):
        value = {str(number): member for number, member in enumerate(value, 1)}
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _arrays(f"{name}/{key}" if name else key, member)
    elif value is not None:
        yield name, value if isinstance(value, _Matrix) else np.asarray(value)


def _decoded(node: Any, h5py: Any) -> Any:
    """A variable of version 7.3 in the form that pymatreader gives, but with matrices unread."""
    if isinstance(node, h5py.Group):
        is_sparse = "MATLAB_sparse" in node.attrs
        return None if is_sparse else {name: _decoded(node[name], h5py) for name in node}
    if node.attrs.get("MATLAB_empty") or "MATLAB_object_decode" in node.attrs or node.dtype.names:
        return None
    if h5py.check_ref_dtype(node.dtype):
        return [_decoded(node.file[reference], h5py) for reference in node[()].flat]
    if node.attrs.get("MATLAB_class") in (b"char", "char"):
        texts = [row.astype("<u2").tobytes().decode("utf-16-le") for row in node[()].T]
        return texts[0] if len(texts) == 1 else texts
    if node.ndim == 2 and 1 in node.shape:
        return node[()].squeeze()[()]
    return _Matrix(node)


class _Matrix:
    """A dataset with its axes in MATLAB's order, which HDF5 stores in reverse."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.shape, self.dtype = dataset, dataset.shape[::-1], dataset.dtype

    def __getitem__(self, index: slice | tuple[slice, ...]) -> np.ndarray:
        slices = index if isinstance(index, tuple) else (index,)
        return self.dataset[(..., *slices[::-1])].T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]
