"""Undoing the defaults under which Lightning calls `configure_model`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def plain_defaults() -> Iterator[None]:
    """Make new tensors on the CPU and in float32, whatever the Trainer's device and precision.

    A loader that shuffles or augments fails under other defaults, and layers would start from
    other weights than their untrained control. Lightning moves and casts the model afterwards.
    """
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)
