"""Pairs of windows with noise and drawn lags, and at other lags than the data's own."""

from math import prod

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from lightning_atlas.contracts import PairBatch, Split
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.sampling import Draw, Pairs
from lightning_atlas.data.source import Starts
from lightning_atlas.gpu.resident import Reader

_BANK_SIZE = 2**21


class VariedViews:
    """Makes the loaders' batches.

    Args:
        lags: Each pair's lag is drawn from these.
        noise: `[channels]`: the standard deviation of the noise on each.
        window: The rows in a window.
    """

    def __init__(self, lags: range, noise: np.ndarray, window: int) -> None:
        self.lags, self.shape = lags, (len(noise), window)
        self.noise = noise.astype(np.float32)[:, None]
        # A stretch of one long draw is as good as a fresh one, and far cheaper for a global batch.
        size = (_BANK_SIZE + prod(self.shape)) * noise.any()
        self._bank = np.random.default_rng(0).standard_normal(size, np.float32)

    def pairs(self, read: Reader, anchors: Starts, split: Split, draw: Draw) -> PairBatch:
        """`read` gives the windows that start at some rows. Only training draws its lags.

        Windows that overlap are easy to match, so they would hide overfitting from validation.
        """
        count, rows = len(draw.indices), anchors[draw.indices[draw.share]]
        lags = draw.rng.choice(self.lags if split == "train" else self.lags[-1:], count)[draw.share]
        offsets = draw.rng.integers(_BANK_SIZE, size=(2, count))[:, draw.share]
        return PairBatch(*map(self._with_noise, (read(rows), read(rows + lags)), offsets))

    def _with_noise(self, windows: torch.Tensor, offsets: np.ndarray) -> torch.Tensor:
        if not len(self._bank):
            return windows
        noise = sliding_window_view(self._bank, prod(self.shape))[offsets].reshape(-1, *self.shape)
        noise *= self.noise
        return windows + torch.from_numpy(noise).to(windows.device, non_blocking=True)


class AtOtherLag(PairDataModule):
    """The same splits, for measuring only."""

    symmetric_pairs = False

    def __init__(self, pairs: dict[Split, Pairs], seed: int) -> None:
        super().__init__(self.measuring_batch_size, seed)
        self._pairs = pairs

    def pair_source(self, split: Split) -> Pairs:
        return self._pairs[split]
