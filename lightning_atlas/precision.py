"""Losses are computed in float32 or better, whatever precision the network runs in."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def at_least_float32(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` outside autocast, with its half-precision tensors cast to float32."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        kind = tensors[0].device.type  # Tensors without values, which size a job, have no autocast.
        with nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False):
            return function(
                *[at_least_float32(value) for value in args],
                **{name: at_least_float32(value) for name, value in kwargs.items()},
            )

    return wrapper
