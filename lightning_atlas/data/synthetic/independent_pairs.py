"""Pairs that are independent draws from a known p⁺."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split
from lightning_atlas.data.sampling import Draw

ViewDrawer = Callable[[int, np.random.Generator, slice], Tensor]
"""`(num_pairs, rng, share)` to the `[2, pairs, ...]` views of that share of the pairs."""


class IndependentPairs:
    """A split whose every pair is drawn afresh, latent and views.

    Drawing latents without replacement would keep a latent's own views out of its negatives, and
    so move the losses' minimum away from K⁺. The length only sets the size of an epoch.
    """

    random_views = True

    def __init__(self, split: Split, draw_views: ViewDrawer) -> None:
        self._length = 65_536 if split == "train" else 4_096
        self._draw_views = draw_views

    def __len__(self) -> int:
        return self._length

    def pairs(self, draw: Draw) -> PairBatch:
        return PairBatch(*self._draw_views(len(draw.indices), draw.rng, draw.share))
