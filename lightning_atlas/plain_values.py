"""Python's values in place of those of a sweep over `np.logspace`, or of a Hydra config.

A checkpoint that holds one of those needs pickle to load, and JSON and parts of torch take none.
"""

import inspect
from collections.abc import Callable, Mapping, MutableSequence, Set
from enum import Enum
from functools import wraps
from typing import Any

import numpy as np

from lightning_atlas.contracts import is_ours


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
        if is_ours(cls) and "__init__" in vars(cls):
            cls.__init__ = _with_plain_arguments(cls.__init__)  # type: ignore[method-assign]


def _with_plain_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    @wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        named = {name: plain_value(value) for name, value in kwargs.items()}
        constructor(*map(plain_value, args), **named)

    return construct


def constructor_arguments(owner: object) -> dict[str, Any]:
    """Those of the `__init__` calls under way. Lightning's version fails on a wrapped one."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is owner:
            found |= frame.f_locals
    _, *names = inspect.signature(type(owner).__init__).parameters
    return {name: found[name] for name in names if name in found}


def plain_value(value: Any) -> Any:
    """One that a user gave, with a list for an array, a set or a range."""
    if isinstance(value, Mapping) and type(value) is not dict:
        value = {key: _listed(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        return value  # Callbacks know that they share a list of batches by its identity.
    is_array = hasattr(value, "tolist") and np.ndim(value) == 1  # Or pandas' index.
    value = without_numpy(value.tolist() if is_array else _listed(value))
    return value.value if isinstance(value, Enum) else value


def _listed(value: Any) -> Any:
    """A set is sorted, since each process would give it another order."""
    if isinstance(value, MutableSequence | Set | range) and all(map(np.isscalar, value)):
        return sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
    return value
