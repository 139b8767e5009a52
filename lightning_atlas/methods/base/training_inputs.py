"""Looking at the inputs that a Trainer is about to load, without disturbing its loaders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.compat import upcoming_loader
from lightning_atlas.contracts import PairData, as_pair
from lightning_atlas.errors import InputError
from lightning_atlas.randomness import seeded


@contextmanager
def rewound(loader: Any) -> Iterator[None]:
    """Afterwards the loader and the random streams are where they were."""
    state = loader.state_dict() if hasattr(loader, "state_dict") else None
    try:
        with seeded(0):
            yield
    finally:
        if state is not None:
            loader.load_state_dict(state)


def as_steps_see(batch: Any, trainer: Trainer) -> Any:
    """A batch after the user's batch-transfer hooks. The DataModule's replace the module's."""
    module, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
    hooks = {
        "on_before_batch_transfer": (0,),
        "transfer_batch_to_device": (module.device, 0),
        "on_after_batch_transfer": (0,),
    }
    if any(is_overridden(name, owner) for name in hooks for owner in (module, data)):
        for name, arguments in hooks.items():
            batch = getattr(data if is_overridden(name, data) else module, name)(batch, *arguments)
    return batch


def training_anchors(trainer: Trainer, count: int) -> Iterator[Tensor]:
    """Batches of this process's share of about `count` training anchors, the same at each call."""
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, PairData):
        for batch in distributed.share(data.pair_batches("train", count)):
            yield as_pair(as_steps_see(batch, trainer)).anchor
        return
    loader = upcoming_loader(trainer)
    if isinstance(loader, Iterator):
        raise InputError(
            f"{type(trainer.lightning_module).__name__} reads its data before training, and this "
            "loader can be read only once. Pass a DataLoader."
        )
    with rewound(loader):
        for batch in loader:
            anchor = as_pair(as_steps_see(batch, trainer)).anchor
            yield anchor
            count -= len(anchor) * distributed.world_size()
            if count <= 0:
                return
