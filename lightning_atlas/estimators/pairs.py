"""Scaled rows, and the positive pairs of windows in them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.data.scaling import centre_and_scale
from lightning_atlas.sizing.views import Variation, sampled_steps, suggested_variation

_MOST_VALIDATION_BLOCKS = 50
_SPANS_PER_BLOCK = 50
_RARE_SHARE = 0.001


@dataclass(frozen=True)
class Scaling:
    """Centres and scales each channel, and brings images to [0, 1] as our image encoders expect."""

    origin: np.ndarray
    unit: np.ndarray
    limits: tuple[np.ndarray, np.ndarray] | None = None
    """Values are clipped to these first, so that a glitch cannot flatten its channel."""

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        if rows.ndim == 4:
            low, high = float(rows.min()), float(rows.max())
            return cls(np.array(low), np.array(high - low or 1.0))
        axes, rare = (0, *range(2, rows.ndim)), min(max(_RARE_SHARE, 1 / len(rows)), 0.25)
        low, high = np.quantile(rows, [rare, 1 - rare], axes, keepdims=True, method="nearest")
        margin = np.where(high > low, high.astype(np.float64) - low, np.inf)
        rows = rows.clip(*(limits := (low - margin, high + margin)))
        mean, spread = rows.mean(axes, keepdims=True), rows.std(axes, keepdims=True)
        # A neuron that seldom fires has a small deviation, and would drown the others in noise.
        typical = [centre_and_scale(channel.ravel())[1] for channel in np.moveaxis(rows, 1, 0)]
        spread = np.maximum(spread, np.reshape(typical, spread.shape))
        return cls(mean, np.where(spread > 1e-12 * np.abs(mean), spread, 1), limits)

    def __call__(self, rows: np.ndarray) -> Tensor:
        if rows.dtype == np.uint8 and rows.ndim == 4 and (self.origin, self.unit) == (0, 255):
            return torch.from_numpy(rows.copy())  # The method divides each batch by 255.
        rows = rows.clip(*self.limits) if self.limits else rows
        return torch.from_numpy(((rows - self.origin) / self.unit).astype(np.float32, order="C"))


@dataclass(frozen=True)
class Windows:
    """Runs of `length` rows, each named by its first row."""

    rows: Tensor
    length: int

    def __getitem__(self, starts: Tensor) -> Tensor:
        """`[batch, channels, length]`, without the last axis for single rows. Images stack."""
        if self.length == 1:
            return self.rows.index_select(0, starts)
        windows = self.rows[starts[:, None] + torch.arange(self.length)]
        return windows.mT.contiguous() if self.rows.ndim == 2 else windows.flatten(1, 2)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self[torch.tensor([0])].shape[1:])


@dataclass(frozen=True)
class Pairs:
    """The windows at `starts`, each with the one that starts `offset` rows later."""

    windows: Windows
    starts: Tensor
    offset: int
    span: int
    """Two pairs share no row if their starts are at least this far apart."""

    @classmethod
    def in_recordings(cls, rows: Tensor, lengths: list[int], window: int, lag: int) -> Self:
        recordings = torch.arange(len(rows)).split(lengths)
        starts = [each[: max(len(each) - lag - window + 1, 0)] for each in recordings]
        return cls(Windows(rows, window), torch.cat(starts), lag, lag + window)

    @classmethod
    def of_halves(cls, rows: Tensor) -> Self:
        """The anchors, followed by their positives."""
        return cls(Windows(rows, 1), torch.arange(len(rows) // 2), len(rows) // 2, 1)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, chosen: Tensor) -> "Pairs":
        return replace(self, starts=self.starts[chosen])

    def views(self, variation: Variation | None = None) -> tuple[Tensor, Tensor]:
        """The anchors and their positives. A `variation` draws from torch's generator."""
        if variation is None:
            return self.windows[self.starts], self.windows[self.starts + self.offset]
        least = 1 if variation.draws_lags else self.offset
        lags = torch.randint(least, self.offset + 1, self.starts.shape)
        views = torch.stack([self.windows[self.starts], self.windows[self.starts + lags]])
        noise = torch.from_numpy(variation.noise).float().view(-1, *[1] * (views.ndim - 3))
        anchor, positive = views.addcmul_(torch.randn_like(views), noise)
        return anchor, positive

    def suggested_variation(self) -> Variation:
        """For pairs of a recording of `[time, channels]`."""
        steps = Windows(self.windows.rows, 2)[self.starts[sampled_steps(len(self))]]
        return suggested_variation(steps.numpy(), self.windows.length, len(self))

    def at_most(self, count: int) -> "Pairs":
        """Evenly spaced pairs."""
        count = min(count, len(self))
        return self[torch.arange(count) * len(self) // count]

    def split(self, fraction: float) -> "Split":
        """Validation takes blocks from all over the data, so it visits the same slow states."""
        blocks = min(max(len(self) // (_SPANS_PER_BLOCK * self.span), 1), _MOST_VALIDATION_BLOCKS)
        place_in_block = (torch.arange(len(self)).double() + 0.5) * blocks / len(self) % 1
        validates = place_in_block >= 1 - fraction
        first_near, past_near = (
            torch.searchsorted(self.starts[validates], self.starts + shift)
            for shift in (1 - self.span, self.span)
        )
        trains = first_near == past_near
        return Split(self[trains], self[validates], self[~trains & ~validates])

    def fingerprints(self) -> np.ndarray:
        """A number for each pair, from the first rows of its two windows."""
        rows = np.array([crc32(row) for row in self.windows.rows.numpy()], np.uint64)
        starts = self.starts.numpy()
        return rows[starts] << np.uint64(32) | rows[starts + self.offset]


class Split(NamedTuple):
    training: Pairs
    validation: Pairs
    between: Pairs
    """Pairs that share a row with a validation pair, and so are not trained on."""


class SeenPairs:
    """Recognises the pairs that were fitted, even in data with few distinct values."""

    def __init__(self, pairs: Pairs) -> None:
        fingerprints, counts = np.unique(pairs.fingerprints(), return_counts=True)
        self._seen_once = fingerprints[counts == 1]
        # Good and Turing's estimate of the share of new pairs that equal one of those.
        self._chance = 2 * (counts == 2).sum() / len(pairs)

    def are_among(self, pairs: Pairs) -> bool:
        return np.isin(pairs.fingerprints(), self._seen_once).mean() > 0.01 + 2 * self._chance
