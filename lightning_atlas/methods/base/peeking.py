"""Looking at the inputs that a Trainer is about to load, without disturbing its loaders."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.compat import upcoming_loader
from lightning_atlas.contracts import PairData, as_pair, inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import as_combined, one_pass
from lightning_atlas.evaluation.transfer_hooks import hook_owners, through_hooks
from lightning_atlas.precision import without_autocast
from lightning_atlas.randomness import seeded


def peek_input_shape(trainer: Trainer) -> tuple[int, ...] | None:
    """The shape of one input of the loader that is about to run."""
    loader, module = None, trainer.lightning_module
    try:
        loader = upcoming_loader(trainer)
    except InputError:
        # The data may not suit these weights, but suit those of a checkpoint that is loaded next.
        if trainer.state.fn == "fit" or not module.data_history:
            raise
    if loader is None:
        return None
    combined = as_combined(loader)
    # Reading a batch from an iterator would take it from training.
    if any(isinstance(each, Iterator) for each in combined.flattened):
        if module.input_shape is None:
            raise InputError(
                "The loader can be read only once, so pass `input_shape`, or a DataLoader."
            )
        return None
    with seeded(0):  # A loader's thread draws numbers between its batches too.
        batches = [next(one_pass(each, "train"), None) for each in combined.flattened]
    batch, nested = next(iter(batches), None), combined.iterables
    if trains_on_several := trainer.state.fn == "fit" and len(batches) > 1:
        batch = dict(zip(nested, batches, strict=False)) if isinstance(nested, dict) else batches
    # A hook may need what is not built yet. The shape is then that of the loader's own batch.
    with suppress(Exception), seeded(0):
        batch = _as_steps_see(batch, trainer)
    has_several = False
    with suppress(InputError):
        has_several = trains_on_several and isinstance(batch, list) and all(map(as_pair, batch))
    if has_several and type(module).training_step.__qualname__ == "PairMethod.training_step":
        raise InputError(
            "There are several training loaders of pairs, and training_step would read only the "
            "first. Join their data sets with ConcatDataset."
        )
    with suppress(InputError):  # A subclass may read batches of another form in its own steps.
        return tuple(inputs_of(batch).shape[1:])
    return None


def training_anchors(trainer: Trainer, count: int) -> Iterator[Tensor]:
    """Batches of this process's share of about `count` training anchors, the same at each call."""
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, PairData):
        for batch in distributed.share(data.pair_batches("train", count)):
            yield as_pair(_as_steps_see(batch, trainer)).anchor
        return
    loader = upcoming_loader(trainer)
    if isinstance(loader, Iterator):
        raise InputError(
            f"{type(trainer.lightning_module).__name__} reads its data before training, and this "
            "loader can be read only once. Pass a DataLoader."
        )
    with seeded(0):
        for batch in one_pass(loader, "train"):
            anchor = as_pair(_as_steps_see(batch, trainer)).anchor
            yield anchor
            count -= len(anchor) * distributed.world_size()
            if count <= 0:
                return


@contextmanager
def plain_defaults() -> Iterator[None]:
    """Make new tensors on the CPU and in float32, whatever the Trainer's device and precision.

    A loader that shuffles or augments fails under other defaults, and layers would start from
    other weights than their untrained control. Lightning moves and casts the model afterwards.
    """
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), without_autocast("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)


def _as_steps_see(batch: Any, trainer: Trainer) -> Any:
    """A batch after the user's batch-transfer hooks, if there are any."""
    module = trainer.lightning_module
    owners = hook_owners(module, getattr(trainer, "datamodule", None))
    return through_hooks(batch, owners, module.device) if owners else batch
