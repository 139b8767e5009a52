"""Turning a failure to build the model, the data or the Trainer into a short error."""

import re
import traceback
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_atlas.errors import InputError, causes, our_error_behind
from lightning_atlas.limits import BYTES_PER_WEIGHT, require_memory
from lightning_atlas.recipes.walker import walk

_LIBRARY_ERRORS = (MisconfigurationException, ArgumentError)


@contextmanager
def refusing_bad_arguments() -> Iterator[None]:
    """Raise InputError for the many kinds of error with which constructors refuse an argument."""
    try:
        yield
    except (*_LIBRARY_ERRORS, ValueError, TypeError, RuntimeError, ImportError) as error:
        if our_error_behind(error):
            raise
        *_, cause = causes(error)
        raise InputError(f"Cannot set up {_class_being_made(cause)}: {cause}") from error


@contextmanager
def refusing_huge_layers(model_settings: Any) -> Iterator[None]:
    """Check each weight's size when it is registered: it takes no memory until it is initialised.

    The error blames the model's largest whole-number setting.
    """
    settings = walk(model_settings, path=("model",))
    sizes = [(setting.value, setting.key) for setting in settings if type(setting.value) is int]
    size, key = max(sizes, default=(None, None))
    job, cure = (f"A model with {key}={size}", "Lower it.") if key else ("The model", "")

    def check(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and not nn.parameter.is_lazy(weight):
            require_memory(BYTES_PER_WEIGHT * weight.numel(), job, cure)

    try:
        with register_module_parameter_registration_hook(check):
            yield
    except (RuntimeError, ValueError) as error:
        if asked := re.search(r"tried to allocate (\d+) bytes", str(error)):
            require_memory(BYTES_PER_WEIGHT // 4 * int(asked[1]), job, cure)
        raise


def _class_being_made(error: BaseException) -> str:
    """The class of the outermost object whose constructor was running."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "__init__" and "self" in frame.f_locals:
            return type(frame.f_locals["self"]).__name__
    return "the run"
