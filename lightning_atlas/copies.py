"""Copying any module and giving it new random weights, to make its untrained control."""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_atlas import compat
from lightning_atlas.errors import InputError

Module = TypeVar("Module", bound=nn.Module)


def copy_of(module: Module) -> Module:
    """A deep copy, even of a module that keeps an activation or LightningCLI's factories."""
    copies: dict[int, Any] = {}
    for value in (value for layer in module.modules() for value in vars(layer).values()):
        if isinstance(value, Tensor) and not value.is_leaf:
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, partial) and _is_from_jsonargparse(value.func):
            copies[id(value)] = value  # Share it: a copy would include the running Trainer.
    try:
        return copy.deepcopy(module, copies)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{type(module).__name__} cannot be copied to make its untrained control ({error}). "
            "Give it a method `untrained_copy()` that returns a new one."
        ) from error


def _is_from_jsonargparse(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("jsonargparse")


@torch.no_grad()
def forget_training(module: nn.Module) -> None:
    """Give any module new random weights, in place, so that nothing it has learned remains."""
    # This covers parameters that no layer resets, such as a transformer's class token.
    for parameter in module.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            parameter.normal_(std=0.02)
    # Children go first, so that a parent's initialiser overrides theirs.
    for layer in reversed(list(module.modules())):
        for reset in compat.weight_resets(layer):
            reset()
