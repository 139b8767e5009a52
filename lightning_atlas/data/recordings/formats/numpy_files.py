"""Reading `.npy` and `.npz` files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.formats.arrays import table_of
from lightning_atlas.data.recordings.formats.containers import tables_of_array, tables_of_container
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.signals import stated_rate
from lightning_atlas.data.recordings.spill import Columns, kept
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import InputError


def read_numpy(path: Path, options: ReadOptions) -> dict[str, Table]:
    """Read one array, or an archive whose arrays are the columns of one recording."""
    with _loading(path):
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            arrays = {"": content}
        else:
            with content:
                arrays = dict(content)
    if isinstance(content, np.ndarray) and content.ndim > 1 and content.dtype.kind in "biuf":
        return tables_of_array(_InFile(path, content), {}, str(path), options.time_axis)
    if "" not in arrays and (options.dataset or any(np.ndim(a) > 2 for a in arrays.values())):
        return tables_of_container(arrays, str(path), options)
    table = table_of(arrays, str(path), options.time_axis)
    table.columns = Columns({name: kept(values) for name, values in table.columns.items()})
    table.sampling_rate = stated_rate(arrays)
    return {"": table}


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(
            f"Cannot read {path}: it is empty, cut off or damaged, or it holds pickled objects. "
            "Save plain arrays with numpy.save or numpy.savez."
        ) from error


class _InFile:
    """An array that is mapped anew for each piece, since the pages of a map count as memory."""

    def __init__(self, path: Path, mapped: np.ndarray) -> None:
        self.path, self.shape, self.dtype = path, mapped.shape, mapped.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.array(np.load(self.path, mmap_mode="r")[index])
