"""Finding the still background of the training frames, without labels."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.errors import InputError
from lightning_atlas.networks.foreground import BACKGROUND_FRAMES, as_bytes, background_of


def training_background(anchors: Callable[[int], Iterable[Tensor]]) -> Tensor:
    """The same on every process. `anchors(n)` gives this one's share of n training frames."""
    batches = [as_bytes(frames) for frames in anchors(BACKGROUND_FRAMES)]
    sample = distributed.gather_rows(torch.cat(batches) if batches else None)
    if sample is None:
        raise InputError("The training split has no pairs to find a background in. Give more data.")
    return background_of(sample)
