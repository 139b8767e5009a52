"""What a DataModule can say about its data before any is collected, downloaded or decoded."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split, Variable
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.sampling import Draw, Pairs


@dataclass(frozen=True)
class Outline:
    input_shape: tuple[int, ...]
    dtype: torch.dtype
    training_items: int
    """At most this many."""
    probe_samples: int = 0
    """About how many labelled samples a probe is fitted on."""
    random_views: bool = True
    """Whether an item gives a new pair each time it is drawn."""


@runtime_checkable
class HasOutline(Protocol):
    def outline(self) -> Outline: ...


class StandIn(PairDataModule):
    """A few pairs of noise in the outline's shape, without labels."""

    def __init__(self, outline: Outline, symmetric_pairs: bool) -> None:
        super().__init__(batch_size=2, seed=0)
        self.symmetric_pairs = symmetric_pairs
        self._outline = outline

    def pair_source(self, split: Split) -> Pairs:
        return Pairs(12, self._draw_noise, random_views=False)

    def label_variables(self) -> list[Variable]:
        return []

    def labelled_batches(self, split: Split) -> list[tuple[Tensor, Tensor]]:
        return []

    def _draw_noise(self, draw: Draw) -> PairBatch:
        shape, dtype = self._outline.input_shape, self._outline.dtype
        noise = torch.from_numpy(draw.rng.random((2, len(draw.indices), *shape), np.float32))
        return PairBatch(*(255 * noise if dtype == torch.uint8 else noise).to(dtype))
