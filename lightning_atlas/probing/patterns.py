"""Reading a bank of frequency bands and spatial filters."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Normal

from lightning_atlas.contracts import Filters

NUM_LEADING = 8


@dataclass(frozen=True)
class Bands:
    """What each band listens to. All in float64 on the CPU, with a row for each band."""

    centres: Tensor
    widths: Tensor
    unit: str
    shares: Tensor
    """Each band's part of the importance of all filters."""
    patterns: Tensor
    """`[bands, channels]`: how the source of the band's main filter shows on the channels."""

    @classmethod
    def of(cls, filters: Filters, covariances: Tensor) -> Self:
        """`covariances` is `[bands, channels, channels]`, at any scale.

        The pattern of a filter w is C w (Haufe et al., 2014). The filter itself would mislead,
        since it also has weight on channels that only cancel noise. Scale and sign mean nothing,
        so each pattern's largest entry is made 1.
        """
        centres, widths, spatial, importance = (
            values.detach().cpu().double()
            for values in (filters.centres, filters.widths, filters.spatial, filters.importance)
        )
        main = spatial[torch.arange(len(spatial)), importance.argmax(1)]
        patterns = torch.einsum("bij,bj->bi", covariances.double(), main)
        peaks = patterns.gather(1, patterns.abs().argmax(1, keepdim=True))
        shares = importance.sum(1) / importance.sum()
        return cls(centres, widths, filters.unit, shares, patterns / peaks.where(peaks != 0, 1))

    @property
    def ranking(self) -> list[int]:
        """The bands, the most important first."""
        return self.shares.argsort(descending=True, stable=True).tolist()

    @property
    def leading(self) -> list[int]:
        return self.ranking[:NUM_LEADING]

    def density(self, frequencies: Tensor) -> Tensor:
        """The shares summed at each frequency, each spread as a Gaussian of its band's width."""
        bells = Normal(self.centres, self.widths, validate_args=False)
        return bells.log_prob(frequencies[:, None]).exp() @ self.shares
