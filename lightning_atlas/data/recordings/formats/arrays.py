"""Arrays in memory as the columns of a table."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from lightning_atlas.data.recordings.table import Table, clean_text, unnamed
from lightning_atlas.errors import InputError


def table_of(arrays: Mapping[str, Any], source: str, time_axis: int | None = None) -> Table:
    """Columns from `[time]` and `[time, channels]` arrays. The name "" leaves them unnamed."""
    arrays = {name: as_array(array, name, source) for name, array in arrays.items()}
    if time_axis == 1:
        arrays = {name: array.T for name, array in arrays.items()}
    main = max(arrays.values(), key=lambda array: array.size, default=np.empty(0))
    if main.size == 0 or main.ndim == 0:
        raise InputError(f"{source} holds no recording. Give an array of [time, channels].")
    require_time_first(main.shape, source, time_axis)
    table = Table(source, {})
    for name, array in arrays.items():
        if array.ndim > 0 and len(array) == len(main):
            for column, values in columns_of(name, array).items():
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


def require_time_first(shape: tuple[int, ...], source: str, time_axis: int | None) -> None:
    if time_axis is None and shape[-1] > shape[0]:
        raise InputError(
            f"{source} has shape {list(shape)}, with more channels than time steps. "
            "Set time_axis to 1 if it is [channels, time], or to 0 if it is [time, channels]."
        )


def as_array(array: Any, name: str, source: str, most_axes: int = 2) -> np.ndarray:
    what = f"{source}: {name!r}" if name else source
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    if isinstance(array, torch.Tensor):
        array = array.detach().to("cpu", torch.float32 if array.dtype == torch.bfloat16 else None)
    try:
        array = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not an array ({error}).") from error
    if array.ndim > most_axes:
        raise InputError(
            f"{what} has shape {list(array.shape)}. "
            "Give [time, channels] or [trials, channels, time]."
        )
    return array


def columns_of(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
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
