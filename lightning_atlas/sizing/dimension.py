"""Intrinsic dimension, from how fast the number of neighbours grows with the distance."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.errors import InputError

NUM_NEIGHBOURS = 20
_TWO_NN_SHARE = 0.9
_ROWS = 256


@dataclass(frozen=True)
class Dimension:
    """Estimates from the distinct points of a sample."""

    points: Tensor
    """`[n, width]`"""
    local: Tensor
    """`[n]`: the maximum-likelihood dimension, pooled over each point and its neighbours."""
    overall: float
    """The same, pooled over all points. Where dimensions differ, it leans to the lowest."""
    two_nn: float
    """The TwoNN estimate, which uses only the two nearest neighbours and so a finer scale."""


def estimate_dimension(
    points: Tensor, most_points: int | None = None, times: Tensor | None = None
) -> Dimension:
    """Levina and Bickel's (2004) likelihood, pooled as MacKay and Ghahramani (2005) advise.

    With the distances T_1 ≤ … ≤ T_k of a point's neighbours, 1/d = Σ_j log(T_k / T_j) / (k − 1).
    Repeats are dropped first, since one distance of 0 would make the estimate 0.

    Points whose `times` differ by less than 1 are no neighbours (Theiler, 1986). Windows that
    overlap lie along a curve, whatever the dimension of the data.
    """
    kept = distinct_rows(points)[:most_points]
    points, times = points[kept], kept if times is None else times[kept]
    distances, neighbours = _nearest(points, times, NUM_NEIGHBOURS)
    inverses = (distances[:, -1:] / distances).log().sum(dim=1) / (NUM_NEIGHBOURS - 1)
    local = (NUM_NEIGHBOURS + 1) / (inverses + inverses[neighbours].sum(dim=1))
    return Dimension(points, local, float(1 / inverses.mean()), _two_nn(distances))


def distinct_rows(points: Tensor) -> Tensor:
    """The index of the first of each set of equal rows, ascending."""
    rows = np.ascontiguousarray((points + 0).numpy())  # Adding 0 turns −0 into 0.
    _, firsts = np.unique(rows.view(f"V{rows[0].nbytes}"), return_index=True)
    return torch.from_numpy(np.sort(firsts))


def _nearest(points: Tensor, times: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`[n, count]` ascending distances to other points, and which those are."""
    # Use float64: in float32, cdist's products round the distances of close neighbours to 0.
    centred = points.double() - points.double().mean(dim=0)
    distances, neighbours = [], []
    for start in range(0, len(points), _ROWS):
        rough = torch.cdist(centred[start : start + _ROWS], centred)
        overlaps = (times[start : start + _ROWS, None] - times).abs() < 1
        if (~overlaps).sum(dim=1).min() < count:
            raise InputError(
                f"Only {len(points)} inputs differ, and a dimension needs {count} neighbours that "
                "share no row with an input. Give more data."
            )
        nearest = rough.masked_fill_(overlaps, torch.inf).topk(count, largest=False).indices
        offsets = points[nearest].double() - points[start : start + _ROWS, None].double()
        exact, order = offsets.norm(dim=2).sort(dim=1)
        distances.append(exact)
        neighbours.append(nearest.gather(1, order))
    return torch.cat(distances), torch.cat(neighbours)


def _two_nn(distances: Tensor) -> float:
    """Facco et al. (2017): the slope of −log(1 − F(μ)) against log μ, for μ = T_2 / T_1."""
    total = len(distances)
    logs = (distances[:, 1] / distances[:, 0]).log().sort().values[: int(_TWO_NN_SHARE * total)]
    surprises = -(1 - (torch.arange(len(logs)).to(logs) + 1) / total).log()
    return float(logs @ surprises / (logs @ logs))
