"""A number of charts and a chart size, with the reasons for them."""

from dataclasses import dataclass
from math import isfinite, prod

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from lightning_atlas.errors import InputError
from lightning_atlas.sizing.dimension import Dimension, estimate_dimension
from lightning_atlas.sizing.pieces import LEAST_GAP, MOST_LEAK, Pieces, find_pieces

MOST_VALUES = 2100
_MOST_POINTS = 8000
_LEAST_SHARE = 0.01
_MOST_DISAGREEMENT = 1.5
_LARGEST_CHECKED = 10


def as_points(inputs: Tensor) -> Tensor:
    """`[batch, values]`. Large images are averaged down, which also makes small moves smooth."""
    points = inputs.detach().cpu().float()
    if points.ndim == 4 and (excess := prod(points.shape[1:]) / MOST_VALUES) > 1:
        height, width = (max(int(side / excess**0.5), 1) for side in points.shape[2:])
        points = adaptive_avg_pool2d(points, (height, width))
    if not points.isfinite().all():
        raise InputError("The inputs are not all finite. Drop or fill those with NaN.")
    return points.reshape(len(points), -1)


@dataclass(frozen=True)
class Suggestion:
    num_pairs: int
    dimension: Dimension
    pieces: Pieces
    parts: list[tuple[float, float]]
    """Each piece's share of the pairs and its dimension, the largest share first."""

    @classmethod
    def of(cls, anchors: Tensor, positives: Tensor, times: Tensor | None = None) -> "Suggestion":
        """From `as_points` of pairs in a random order, and when each starts, in windows."""
        dimension = estimate_dimension(anchors, _MOST_POINTS, times)
        pieces = find_pieces(anchors, positives, dimension.points)
        owners = pieces.assign(dimension.points)
        parts = [
            (float(share), float(dimension.local[owners == piece].median()))
            for piece, share in enumerate(pieces.shares)
        ]
        return cls(len(anchors), dimension, pieces, sorted(parts, reverse=True))

    @property
    def num_charts(self) -> int:
        return max(sum(share >= _LEAST_SHARE for share, _ in self.parts), 1)

    @property
    def local_range(self) -> tuple[float, float]:
        """The 5th and 95th percentiles of the local dimension."""
        local = self.dimension.local.clamp(max=self.dimension.points.shape[1])
        low, high = local.quantile(torch.tensor([0.05, 0.95]).to(local)).tolist()
        return low, high

    @property
    def chart_dim(self) -> int:
        return 2 * max(round(self.local_range[1]), 1) + 1

    def findings(self) -> list[str]:
        low, high = self.local_range
        shown = self.pieces.eigenvalues[: max(self.pieces.count + 2, 6)]
        lines = [
            f"Intrinsic dimension: {self.dimension.overall:.1f} overall "
            f"({self.dimension.two_nn:.1f} by TwoNN), and {low:.1f} to {high:.1f} locally "
            "(5th to 95th percentile).",
            f"Pair spectrum: {' '.join(f'{value:.4f}' for value in shown)} ...",
            f"Nearly separate pieces: {self.pieces.count}.",
        ]
        if self.pieces.count > 1:
            lines += [
                f"  {share:4.0%} of the pairs, of dimension {d:.1f}" for share, d in self.parts
            ]
        return lines

    def reasons(self) -> list[str]:
        slow = int((1 - self.pieces.eigenvalues <= MOST_LEAK).sum())
        if self.pieces.count > 1:
            charts = (
                f"one for each piece with at least {_LEAST_SHARE:.0%} of the pairs. "
                f"{self.pieces.count} eigenvalues are within {MOST_LEAK} of 1, and the next is at "
                f"least {LEAST_GAP} times as far."
            )
        elif slow > 1:
            charts = (
                f"{slow} eigenvalues are within {MOST_LEAK} of 1, but no gap follows "
                "them. The data changes slowly, and has no natural cut."
            )
        else:
            charts = f"only the constant function has an eigenvalue within {MOST_LEAK} of 1."
        return [
            f"Charts: {charts}",
            "Size: 2d + 1 coordinates are enough to embed d dimensions (Whitney, 1936), and "
            f"d is {self.chart_dim // 2} at the top of the local range.",
            "That size is a floor. A linear probe for many classes gains from far wider charts.",
        ]

    def doubts(self) -> list[str]:
        low, high = sorted([self.dimension.overall, self.dimension.two_nn])
        doubts = []
        if not isfinite(high) or high > _MOST_DISAGREEMENT * low:
            doubts.append(
                "The two estimators disagree, so the dimension depends on the scale, as it does "
                "with noise, a pixel grid or pieces of several dimensions. Take it as rough."
            )
        if self.local_range[1] > _LARGEST_CHECKED:
            doubts.append(
                f"Above {_LARGEST_CHECKED} dimensions, these estimates tend to be too low."
            )
        return doubts
