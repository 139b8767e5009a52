"""Reading `.npy` and `.npz` files, and arrays from Python."""

from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.table import Table, clean_text, unnamed
from lightning_atlas.errors import InputError


def read_arrays(path: Path, time_axis: int | None = None) -> Table:
    """Read one array, or an archive whose arrays are the columns of one recording."""
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(
            f"Cannot read {path}: it is empty, cut off or damaged, or it holds pickled objects. "
            "Save plain arrays with numpy.save or numpy.savez."
        ) from error
    return table_of(arrays, str(path), time_axis)


def table_of(arrays: Mapping[str, Any], source: str, time_axis: int | None = None) -> Table:
    """Columns from `[time]` and `[time, channels]` arrays. The name "" leaves them unnamed."""
    arrays = {name: as_array(array, name, source) for name, array in arrays.items()}
    if time_axis == 1:
        arrays = {name: array.T for name, array in arrays.items()}
    main = max(arrays.values(), key=lambda array: array.size, default=np.empty(0))
    if main.size == 0 or main.ndim == 0:
        raise InputError(f"{source} holds no recording. Give an array of [time, channels].")
    if time_axis is None and main.shape[-1] > len(main):
        raise InputError(
            f"{source} has shape {list(main.shape)}, with more channels than time steps. "
            "Set time_axis to 1 if it is [channels, time], or to 0 if it is [time, channels]."
        )
    table = Table(source, {})
    for name, array in arrays.items():
        if array.ndim > 0 and len(array) == len(main):
            for column, values in _columns(name, array).items():
                if column in table.columns:
                    raise InputError(f"{source} has two columns named {column!r}. Rename one.")
                table.columns[column] = as_column(values, column, source)
        elif array.size == 1 or array.shape == main.shape[1:]:  # Metadata, such as a sampling rate.
            table.notes.append(f"skipped, as it has no time axis: {name}")
        else:
            raise InputError(
                f"{source}: {name!r} has {len(array):,} time steps, and the largest array has "
                f"{len(main):,}. Give arrays of one length, and each recording separately."
            )
    if not table.columns:
        raise InputError(f"{source} holds no recording. Give an array of [time, channels].")
    return table


def as_array(array: Any, name: str, source: str) -> np.ndarray:
    what = f"{source}: {name!r}" if name else source
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    try:
        array = np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not an array ({error}).") from error
    if array.ndim > 2:
        raise InputError(
            f"{what} has shape {list(array.shape)}. Give [time, channels], "
            "and each recording separately."
        )
    return array


def _columns(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    if array.dtype.names:
        return {field: array[field] for field in array.dtype.names}
    if array.ndim == 1 or array.shape[1] == 1:
        return {name or unnamed(0): array.reshape(-1)}
    return {f"{name}_{i}" if name else unnamed(i): column for i, column in enumerate(array.T)}


def as_column(column: np.ndarray, name: str, source: str) -> np.ndarray:
    if column.ndim != 1 or column.dtype.kind not in "biufmMOSUT":
        raise InputError(
            f"{source}: column {name!r} holds {column.dtype} of shape {list(column.shape)}. "
            "Give one real number or one label for each time step."
        )
    if column.dtype.kind in "OSUT":
        return np.array([_cell(cell) for cell in column.tolist()], dtype=object)
    return column


def _cell(cell: object) -> float | str:
    if isinstance(cell, Real):
        return float(cell)
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    return "" if cell is None else clean_text(str(cell))
