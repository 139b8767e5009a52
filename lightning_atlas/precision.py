"""The precision of losses and measurements, whatever precision the network trains in."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

HAS_FLOAT64 = {"cpu", "cuda", "meta"}
"""The kinds of device that are sure to have float64. Apple's MPS has none."""


def float64_device(device: torch.device | str) -> torch.device:
    """Where to do float64 maths on tensors from `device`. Move them there before casting them."""
    device = torch.device(device)
    return device if device.type in HAS_FLOAT64 else torch.device("cpu")


def at_least_float32(value: Any) -> Any:
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value


def without_autocast(device: torch.device | str) -> AbstractContextManager[Any]:
    """A caller's autocast rounds, and keeps its copy of a weight even after that has changed."""
    kind = torch.device(device).type  # Tensors without values, which size a job, have no autocast.
    return nullcontext() if kind == "meta" else torch.autocast(kind, enabled=False)


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` outside autocast, with its half-precision tensors cast to float32."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> R:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        with without_autocast(tensors[0].device):
            return function(
                *[at_least_float32(value) for value in args],
                **{name: at_least_float32(value) for name, value in kwargs.items()},
            )

    return wrapper


def without_tf32() -> AbstractContextManager[None]:
    """Inside the block float32 is exact. By default a GPU rounds convolutions to TF32."""
    return tf32(False)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in matrix products and convolutions, inside the block."""
    # torch has an older and a newer set of switches, and wants the two to agree.
    backends: Any = torch.backends
    newer = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn

    def switch(products: str, convolutions: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(products)
        backends.cudnn.allow_tf32 = convolutions
        for operation, precision in zip(newer, precisions, strict=True):
            operation.fp32_precision = precision

    before = (
        _older_switch(torch.get_float32_matmul_precision, default="highest"),
        _older_switch(lambda: backends.cudnn.allow_tf32, default=True),
        [operation.fp32_precision for operation in newer],
    )
    switch("high" if allowed else "highest", allowed, ["tf32" if allowed else "ieee"] * len(newer))
    try:
        yield
    finally:
        switch(*before)


def _older_switch(read: Callable[[], R], default: R) -> R:
    try:
        return read()
    except RuntimeError:  # The program has set the newer switches instead.
        return default
