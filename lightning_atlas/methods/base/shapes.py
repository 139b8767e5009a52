"""Working out layer sizes from the data and from an encoder's output."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from lightning_atlas.compat import upcoming_loader
from lightning_atlas.contracts import as_pair, inputs_of
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.methods.base.training_inputs import as_steps_see, rewound
from lightning_atlas.randomness import seeded


def peek_input_shape(trainer: Trainer) -> tuple[int, ...] | None:
    """The shape of one input of the loader that is about to run, without disturbing it."""
    loader = upcoming_loader(trainer)
    if loader is None:
        return None
    loaders = (loader if isinstance(loader, CombinedLoader) else CombinedLoader(loader)).flattened
    # Reading a batch from an iterator would take it from training.
    if any(isinstance(each, Iterator) for each in loaders):
        if getattr(trainer.lightning_module, "input_shape", None) is None:
            raise InputError(
                "The loader can be read only once, so pass `input_shape`, or a DataLoader."
            )
        return None
    batches = [_first_batch(each) for each in loaders]
    if not batches:
        return None
    batch = batches[0]
    if trainer.state.fn == "fit" and len(batches) > 1:  # Training gets one batch of each at once.
        nested = loader.iterables if isinstance(loader, CombinedLoader) else loader
        batch = dict(zip(nested, batches, strict=False)) if isinstance(nested, dict) else batches
    # A hook may need what is not built yet. The shape is then that of the loader's own batch.
    with suppress(Exception), seeded(0):
        batch = as_steps_see(batch, trainer)
    if len(batches) > 1 and trainer.state.fn == "fit":
        _warn_of_unread_pairs(batch)
    with suppress(InputError):  # A subclass may read batches of another form in its own steps.
        return tuple(inputs_of(batch).shape[1:])
    return None


def _first_batch(loader: Any) -> Any:
    with rewound(loader):
        return next(iter(loader), None)


def _warn_of_unread_pairs(batch: Any) -> None:
    with suppress(InputError):
        if isinstance(batch, list) and len([as_pair(part) for part in batch]) > 1:
            warnings.warn(
                "There are several training loaders of pairs, and the stock training_step reads "
                "only the first. Join their data sets with ConcatDataset.",
                AtlasWarning,
                stacklevel=2,
            )


def feature_width(encoded: Any) -> int:
    """The width of an encoder's `[batch, features]` output."""
    if not isinstance(encoded, Tensor) or encoded.ndim != 2:
        found = list(encoded.shape) if isinstance(encoded, Tensor) else type(encoded).__name__
        raise InputError(
            f"The encoder must return [batch, features], but it returned {found}. "
            "End it with nn.Flatten() or a pooling layer."
        )
    return encoded.shape[1]
