"""Python's numbers in place of NumPy's, such as those of a sweep over `np.logspace`.

A checkpoint that holds one of NumPy's needs pickle to load, and JSON and parts of torch take none.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np


def without_numpy(value: Any) -> Any:
    """It goes into plain dicts, lists and tuples, and leaves arrays and all else as they are."""
    if isinstance(value, np.number | np.bool_ | np.str_):
        return value.item()
    if type(value) is dict:
        return {without_numpy(key): without_numpy(entry) for key, entry in value.items()}
    return type(value)(map(without_numpy, value)) if type(value) in (list, tuple) else value


class PlainArguments:
    """The constructors of its subclasses in this package get plain values, and lists for arrays."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}.") and "__init__" in vars(cls):
            cls.__init__ = _with_plain_arguments(cls.__init__)  # type: ignore[method-assign]


def _with_plain_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    @wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        constructor(*map(_plain, args), **{name: _plain(own) for name, own in kwargs.items()})

    return construct


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple) and not all(map(np.isscalar, argument)):
        return argument  # Callbacks know that they share a list of batches by its identity.
    is_array = hasattr(argument, "tolist") and np.ndim(argument) == 1  # Or pandas' index.
    return without_numpy(argument.tolist() if is_array else argument)
