"""Working out layer sizes from the data and from an encoder's output."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning import Trainer
from torch import Tensor

from lightning_atlas.compat import upcoming_loader
from lightning_atlas.contracts import inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.methods.base.training_inputs import rewound


def peek_input_shape(trainer: Trainer) -> tuple[int, ...] | None:
    """The shape of one input of the loader that is about to run, without disturbing it."""
    loader = upcoming_loader(trainer)
    if loader is None:
        return None
    if isinstance(loader, Iterator):  # Reading a batch would take it from training.
        if getattr(trainer.lightning_module, "input_shape", None) is None:
            raise InputError(
                "The loader can be read only once, so pass `input_shape`, or a DataLoader."
            )
        return None
    with rewound(loader):
        batch = next(iter(loader), None)
    with suppress(InputError):  # A subclass may read batches of another form in its own steps.
        return tuple(inputs_of(batch).shape[1:])
    return None


def feature_width(encoded: Any) -> int:
    """The width of an encoder's `[batch, features]` output."""
    if not isinstance(encoded, Tensor) or encoded.ndim != 2:
        found = list(encoded.shape) if isinstance(encoded, Tensor) else type(encoded).__name__
        raise InputError(
            f"The encoder must return [batch, features], but it returned {found}. "
            "End it with nn.Flatten() or a pooling layer."
        )
    return encoded.shape[1]
