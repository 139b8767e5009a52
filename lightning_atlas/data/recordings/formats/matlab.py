"""Opening MATLAB files of any version as named arrays, with their structs and cells."""

import warnings
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.sparse import csc_array, issparse

from lightning_atlas.data.names import find_column
from lightning_atlas.data.recordings.formats import containers
from lightning_atlas.data.recordings.formats.array_files import SIZE_CURE, Unread
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Table
from lightning_atlas.errors import InputError, optional_import
from lightning_atlas.limits import require_memory


def read_matlab(path: Path, options: ReadOptions) -> Iterator[Table]:
    for table in _matlab_tables(path, options):
        # A label that the user names, with a value for each of the first axis, shows the trials.
        labels = (find_column(name, table.frame) for name in as_list(options.label_columns))
        is_shown = any(table.frame[name].nunique() > 1 for name in filter(None, labels))
        if table.trial_length and options.time_axis is None and not is_shown:
            raise InputError(
                f"{table.source} does not show which axis holds the trials, and MATLAB often has "
                "them last. If so, save them first, with `permute`. Then set time_axis to 1 if "
                "time is the last axis, or to 0 if the channels are."
            )
        yield table


def _matlab_tables(path: Path, options: ReadOptions) -> Iterator[Table]:
    h5py = optional_import("h5py", "mat", f"Reading {path}")
    if h5py.is_hdf5(path):  # Version 7.3.
        with h5py.File(path, "r") as file:
            variables = {name: _decoded(file[name], h5py) for name in file if name[0] != "#"}
            arrays = dict(_arrays("", variables))
            yield from containers.tables_of_container(arrays, str(path), options)
        return
    require_memory(2 * path.stat().st_size, f"Reading {path}", SIZE_CURE)
    with warnings.catch_warnings(action="ignore"):  # About objects, which are no signals.
        variables = {name: _loaded(own) for name, own in loadmat(path).items() if name[0] != "_"}
    yield from containers.tables_of_container(dict(_arrays("", variables)), str(path), options)


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A struct's fields and a cell array's members, by their paths."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _arrays(f"{name}/{key}" if name else key, member)
    elif value is not None:
        is_vector = len(value.shape) == 2 and 1 in value.shape
        yield name, np.asarray(value).squeeze() if is_vector else value


def _cells(members: list[Any], shape: tuple[int, ...]) -> Any:
    """One array if each cell has a single value, or else the cells by MATLAB's linear index."""
    if all(own is not None and prod(getattr(own, "shape", [0])) == 1 for own in members):
        return np.array([np.asarray(own).item() for own in members]).reshape(shape, order="F")
    return {str(number): member for number, member in enumerate(members, 1)}


def _dense(matrix: Any) -> Unread:
    return Unread(matrix.shape, matrix.dtype, lambda at: matrix[at or slice(None)].toarray())


def _loaded(value: Any) -> Any:
    """A variable of SciPy's. Its objects and functions are subclasses of arrays."""
    if type(value) is not np.ndarray or not value.size:
        return _dense(csc_array(value)) if issparse(value) else None
    if value.dtype.names:
        return {name: _loaded(value[name]) for name in value.dtype.names}
    if value.dtype != object:
        return value.squeeze() if value.dtype.kind == "U" else value
    members = list(map(_loaded, value.T.flat))
    return members[0] if value.size == 1 else _cells(members, value.shape)


def _decoded(node: Any, h5py: Any) -> Any:
    """A variable of version 7.3. HDF5 has its axes reversed."""
    if "MATLAB_sparse" in node.attrs and "data" in node and not node["data"].dtype.names:
        parts = tuple(node[part][()] for part in ("data", "ir", "jc"))
        return _dense(csc_array(parts, (int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1)))
    if isinstance(node, h5py.Group):
        return None if "MATLAB_sparse" in node.attrs else {n: _decoded(node[n], h5py) for n in node}
    if node.attrs.get("MATLAB_empty") or "MATLAB_object_decode" in node.attrs:
        return None
    if h5py.check_ref_dtype(node.dtype):
        return _cells([_decoded(node.file[own], h5py) for own in node[()].flat], node.shape[::-1])
    if node.attrs.get("MATLAB_class") in (b"char", "char"):
        return np.squeeze([row.astype("<u2").tobytes().decode("utf-16-le") for row in node[()].T])
    if node.dtype.names:  # Complex numbers are refused, so their values are never needed.
        return np.broadcast_to(0j, node.shape[::-1])
    return Unread(node.shape[::-1], node.dtype, lambda index: node[(..., *index[::-1])].T)
