"""How an atlas is used, and which units are dead, gathered batch by batch."""

from dataclasses import dataclass
from math import comb

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.special import entr

from lightning_atlas.contracts import AtlasView


@dataclass(frozen=True)
class UnitRanges:
    """Each unit's smallest and largest value. Adding two joins their samples."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, units: Tensor) -> "UnitRanges":
        return cls(units.amin(0).cpu().double(), units.amax(0).cpu().double())

    def __add__(self, other: "UnitRanges") -> "UnitRanges":
        return UnitRanges(self.low.minimum(other.low), self.high.maximum(other.high))

    def dead_share(self) -> float:
        """The share of units that vary by no more than float32 rounding."""
        return float((self.high - self.low <= 1e-6 * self.high.abs()).double().mean())


@dataclass(frozen=True)
class ChartTally:
    """Sums over samples. Adding two joins their samples."""

    counts: Tensor
    """`[charts]`: how many samples have their largest membership in each chart."""
    entropy: float
    similarity: float

    @classmethod
    def of(cls, view: AtlasView) -> "ChartTally":
        num_charts = view.membership.shape[1]
        membership = view.membership.cpu().double()
        directions = normalize(view.charts.float(), dim=2)
        cosines = (directions @ directions.mT).cpu().double().triu(1)
        return cls(
            membership.argmax(1).bincount(minlength=num_charts),
            float(entr(membership).sum()),
            float(cosines.sum()) / max(num_charts * (num_charts - 1) // 2, 1),
        )

    def __add__(self, other: "ChartTally") -> "ChartTally":
        return ChartTally(
            self.counts + other.counts,
            self.entropy + other.entropy,
            self.similarity + other.similarity,
        )

    @property
    def usage(self) -> Tensor:
        return self.counts.to(torch.float64) / self.counts.sum()

    def summary(self) -> dict[str, float]:
        samples = int(self.counts.sum())
        summary = {
            "entropy": self.entropy / samples,
            "charts_in_use": float(entr(self.usage).sum().exp()),
        }
        if len(self.counts) > 1:
            summary["chart_similarity"] = self.similarity / samples
        return summary | {f"usage_{k}": share for k, share in enumerate(self.usage.tolist())}


def adjusted_rand_index(left: Tensor, right: Tensor) -> float:
    """Hubert and Arabie (1985), for two groupings of the same samples.

    torchmetrics' version builds a sparse tensor, which makes torch warn at every run.
    """

    def pairs_within(*groupings: Tensor) -> int:
        sizes = torch.stack(groupings, dim=1).unique(dim=0, return_counts=True)[1]
        return int((sizes * (sizes - 1)).sum()) // 2

    both, in_left, in_right = pairs_within(left, right), pairs_within(left), pairs_within(right)
    if both == in_left == in_right:
        return 1.0
    by_chance = in_left * in_right / comb(len(left), 2)
    return (both - by_chance) / ((in_left + in_right) / 2 - by_chance)
