"""Looking at the inputs that a Trainer is about to load, without disturbing its loaders."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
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


def training_anchors(trainer: Trainer, count: int) -> Iterator[Tensor]:
    """Batches of this process's share of about `count` training anchors, the same at each call."""
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, PairData):
        yield from (pair.anchor for pair in distributed.share(data.pair_batches("train", count)))
        return
    loader = upcoming_loader(trainer)
    if isinstance(loader, Iterator):
        raise InputError(
            f"{type(trainer.lightning_module).__name__} reads its data before training, and this "
            "loader can be read only once. Pass a DataLoader."
        )
    with rewound(loader):
        for batch in loader:
            anchor = as_pair(batch).anchor
            yield anchor
            count -= len(anchor) * distributed.world_size()
            if count <= 0:
                return
