"""Reading what users hand to a saved run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.errors import InputError


def as_numbers(raw: Any, name: str = "The input") -> np.ndarray:
    """An array, a tensor or nested lists as an array of finite numbers. It may share memory."""
    if isinstance(raw, list | tuple) and raw and isinstance(raw[0], Tensor):
        raw = [as_numbers(item, name) for item in raw]
    elif isinstance(raw, Tensor):
        raw = raw.detach().cpu()
        raw = raw.float() if raw.dtype == torch.bfloat16 else raw
    try:
        values = np.asarray(raw)
    except ValueError as error:
        raise InputError(f"{name} has parts of unequal size. Give one array.") from error
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} does not hold numbers. Give a NumPy array or a tensor.")
    if not values.size:
        raise InputError(f"{name} is empty. Give at least one sample.")
    if np.ma.is_masked(raw) or (values.dtype.kind == "f" and not np.isfinite(values).all()):
        raise InputError(f"{name} has values that are masked, NaN or infinite. Fill them in.")
    return values


def as_samples(raw: Any, shape: Sequence[int] | None, meaning: str) -> Tensor:
    """`[samples, *shape]`, from that or from one sample. `meaning` says what a sample is."""
    values = as_numbers(raw)
    if shape is not None and values.shape == tuple(shape):
        values = values[None]
    if not values.ndim or (shape is not None and values.shape[1:] != tuple(shape)):
        wanted = ", ".join(map(str, shape)) if shape else "..."
        raise InputError(
            f"The input has shape {list(values.shape)}. Give [samples, {wanted}]: {meaning}."
        )
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))
