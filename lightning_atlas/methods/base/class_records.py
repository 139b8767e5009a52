"""Encoders, optimizers and schedulers as plain data, so that checkpoints hold no pickles.

Only our own networks and schedules, and torch's optimizers, are rebuilt: a checkpoint that could
name any class could run any code.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_atlas.errors import InputError
from lightning_atlas.plain_values import without_numpy
from lightning_atlas.randomness import seeded

_TRUSTED = {
    "lightning_atlas.networks.": nn.Module,
    "lightning_atlas.schedules.": LRScheduler,
    "torch.optim.": (Optimizer, LRScheduler),
}
_SUPPLIED_LATER = ("params", "optimizer", "last_epoch")
_NEW_LAYOUTS: dict[str, list[tuple[str, str]]] = {}  # A large encoder takes seconds to build.


def class_path(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def describe(value: object) -> dict[str, Any] | None:
    """`{class_path, init_args}` for `value`, or None if it cannot be rebuilt from them."""
    if not class_path(value).startswith(tuple(_TRUSTED)):
        return None
    known = without_numpy(value.defaults if isinstance(value, Optimizer) else vars(value))
    names = [n for n in inspect.signature(type(value)).parameters if n not in _SUPPLIED_LATER]
    if not all(name in known and is_plain(known[name]) for name in names):
        return None
    record = {"class_path": class_path(value), "init_args": {name: known[name] for name in names}}
    is_edited = isinstance(value, nn.Module) and layout(value) != _new_layout(record)
    return None if is_edited else record


def constructor(description: Mapping[str, Any]) -> partial[Any]:
    """The class of a description, with its arguments bound."""
    path = description["class_path"]
    for prefix, base in _TRUSTED.items():
        if path.startswith(prefix):
            module, _, name = path.rpartition(".")
            kind = getattr(import_module(module), name, None)
            if isinstance(kind, type) and issubclass(kind, base):  # type: ignore[arg-type]
                return partial(kind, **description.get("init_args", {}))
    raise InputError(f"{path} is not rebuilt from a checkpoint. Build it yourself and pass it.")


def layout(module: nn.Module) -> list[tuple[str, str]]:
    """The layers' names, and what those without weights are. The others may have been converted."""
    return [(n, "" if layer.state_dict() else repr(layer)) for n, layer in module.named_modules()]


def _new_layout(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    if (key := repr(record)) not in _NEW_LAYOUTS:
        with seeded(0):
            _NEW_LAYOUTS[key] = layout(constructor(record)())
    return _NEW_LAYOUTS[key]


def is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)
