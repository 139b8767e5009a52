"""Reading plain HDF5 files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.formats.containers import tables_of_container
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.signals import reading
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import optional_import


def read_hdf5(path: Path, options: ReadOptions) -> dict[str, Table]:
    h5py = optional_import("h5py", "hdf5", f"Reading {path}")
    with reading(path, "HDF5"), h5py.File(path, "r") as file:
        arrays = dict(_attributes("", file))

        def collect(name: str, node: Any) -> None:
            if isinstance(node, h5py.Dataset) and node.shape is not None:
                arrays[name] = node
            arrays.update(_attributes(f"{name}/", node))

        file.visititems(collect)
        return tables_of_container(arrays, str(path), options)


def _attributes(prefix: str, node: Any) -> Iterator[tuple[str, Any]]:
    """A node's attributes, as if they were small arrays inside it."""
    for name, value in node.attrs.items():
        yield prefix + name, np.asarray(value)
