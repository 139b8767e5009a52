"""Label-free whitening, which takes the conditioning of the features out of a probe's score."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_atlas.probing.readout import Readout

RIDGE = 0.01
_ROWS, _COLUMNS = 2048, 512


def covariance(features: Tensor, mean: Tensor) -> Tensor:
    """`[width, width]` in float64, from products in the dtype of `mean`."""
    width = features.shape[1]
    lower = features.new_zeros(width, width, dtype=torch.float64)
    for rows in features.split(_ROWS):
        centred = rows - mean
        for start in range(0, width, _COLUMNS):  # The matrix is symmetric: do half the work.
            stop = start + _COLUMNS
            lower[start:stop, :stop] += centred[:, start:stop].T @ centred[:, :stop]
    return lower.tril_().add_(lower.tril(-1).T).div_(len(features))


def mean_variance(covariance: Tensor) -> float:
    """The mean eigenvalue, or 1 for constant features, which have no scale."""
    return float(covariance.diagonal().mean()) or 1.0


def feature_mean(features: Tensor) -> Tensor:
    """`[width]` in float64, without a float64 copy of all the features."""
    sums = [rows.sum(0, dtype=torch.float64) for rows in features.split(_ROWS)]
    return torch.stack(sums).sum(0) / len(features)


class Whitening:
    """`x ↦ L⁻¹(x − mean)`, where `L Lᵀ = covariance + ridge × mean eigenvalue × I`.

    This is a rotation of scaling each principal component by its ridged variance^-½, and
    needs no eigendecomposition.
    """

    def __init__(self, features: Tensor, ridge: float = RIDGE) -> None:
        self.mean = feature_mean(features).to(features.dtype)
        ridged = covariance(features, self.mean)
        ridged.diagonal().add_(ridge * mean_variance(ridged))
        self._factor = torch.linalg.cholesky(ridged).to(features.dtype)

    def __call__(self, features: Tensor) -> Tensor:
        whitened = torch.empty_like(features)
        for rows, result in zip(features.split(_ROWS), whitened.split(_ROWS), strict=True):
            centred = (rows - self.mean).T
            result.copy_(torch.linalg.solve_triangular(self._factor, centred, upper=False).T)
        return whitened

    def absorb(self, readout: Readout) -> Readout:
        """Turn a readout of whitened features into the same function of `features − mean`."""
        weight = readout.weight.to(self._factor)
        weight = torch.linalg.solve_triangular(self._factor, weight, upper=False, left=False)
        return replace(readout, weight=weight, bias=readout.bias.to(weight))
