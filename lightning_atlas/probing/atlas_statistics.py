"""How an atlas is used, and which units are dead, gathered batch by batch."""

from dataclasses import dataclass
from itertools import product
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


def adjusted_mutual_information(counts: Tensor) -> float:
    """Vinh, Epps and Bailey (2010), from the `[groups, charts]` counts of two groupings.

    It is 0 by chance and 1 for the same grouping, and is normalised by the mean of both entropies.
    """
    counts = counts.double()
    total, margins = counts.sum(), (counts.sum(1), counts.sum(0))
    entropies = sum(float(entr(sizes / total).sum()) for sizes in margins)
    information = entropies - float(entr(counts / total).sum())
    cells = product(*(sizes[sizes > 0] for sizes in margins))
    by_chance = sum(_expected_information(left, right, total) for left, right in cells)
    room = entropies / 2 - by_chance
    return (information - by_chance) / room if room > 1e-12 else 1.0


def _expected_information(left: Tensor, right: Tensor, total: Tensor) -> float:
    """One cell's term, averaged over the hypergeometric overlap of two sets of these sizes."""

    def log_choose(n: Tensor, k: Tensor) -> Tensor:
        return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()

    overlap = torch.arange(max(1, int(left + right - total)), int(left.minimum(right)) + 1).double()
    ways = log_choose(left, overlap) + log_choose(total - left, right - overlap)
    probability = (ways - log_choose(total, right)).exp()
    return float(probability @ (overlap / total * (total * overlap / (left * right)).log()))
