"""Label-free whitening, which takes the conditioning of the features out of a probe's score."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from lightning_atlas.errors import InputError
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.products import product

_RIDGE_POWERS = range(-4, 2)
_USUAL_POWER = -2
_CLEAR_GAIN = 1.1  # A ridge of each feature's own also enlarges noise, so it must win clearly.
_ROWS, _COLUMNS = 2048, 512
_MOST_RAISES = 20

Ridge = float | Tensor
"""A share of the mean variance: one for all features, or `[width]`."""
Targets = Callable[[Tensor], list[Tensor]]
"""Gives each variable's centred `[rows, outputs]` targets for some rows of labels."""


def covariance(features: Tensor, mean: Tensor) -> Tensor:
    """`[width, width]` in float64, from products in the dtype of `mean`."""
    width = features.shape[1]
    lower = features.new_zeros(width, width, dtype=torch.float64)
    for rows in features.split(_ROWS):
        centred = (rows - mean).T.contiguous()
        for start in range(0, width, _COLUMNS):  # The matrix is symmetric: do half the work.
            stop = start + _COLUMNS
            lower[start:stop, :stop] += product(centred[start:stop], centred[:stop].T)
    return lower.tril_().add_(lower.tril(-1).T).div_(len(features))


def mean_variance(covariance: Tensor) -> float:
    """The mean eigenvalue, or 1 for constant features, which have no scale."""
    return float(covariance.diagonal().mean()) or 1.0


def squared_scales(covariance: Tensor, mean: Tensor) -> Tensor:
    """Each feature's variance, with a floor so that a constant's rounding is not magnified."""
    scales = covariance.diagonal() + 1e-12 * mean.to(covariance).square()
    return scales.where(scales > torch.finfo(mean.dtype).tiny, 1.0)


def ridged_factor(covariance: Tensor, ridge: float | Tensor) -> Tensor:
    """L with `L Lᵀ = covariance + diag(ridge)`. A ridge below the rounding errors is raised."""
    for _ in range(_MOST_RAISES):
        ridged = covariance.clone().T  # LAPACK factors this layout without another copy.
        ridged.diagonal().add_(ridge)
        failed = torch.empty((), dtype=torch.int32, device=ridged.device)
        if not torch.linalg.cholesky_ex(ridged, out=(ridged, failed))[1]:
            return ridged
        ridge = 10 * ridge
    raise InputError("The features are too large for a probe to be fitted. Scale them down.")


def feature_mean(features: Tensor) -> Tensor:
    """`[width]` in float64, without a float64 copy of all the features."""
    sums = [rows.sum(0, dtype=torch.float64) for rows in features.split(_ROWS)]
    return torch.stack(sums).sum(0) / len(features)


class Whitening:
    """`x ↦ L⁻¹(x − mean)`, where `L Lᵀ = covariance + ridge × mean eigenvalue × I`.

    This is a rotation of scaling each principal component by its ridged variance^-½, and
    needs no eigendecomposition.
    """

    def __init__(self, features: Tensor, ridge: float | Callable[["Whitening"], Ridge]) -> None:
        """`ridge` may be a function that chooses one, with the help of `shares` and `factor`."""
        self.mean = feature_mean(features).to(features.dtype)
        self._covariance = covariance(features, self.mean)
        self._factor = self.factor(ridge(self) if callable(ridge) else ridge).to(features.dtype)
        del self._covariance

    def shares(self) -> Tensor:
        """Each feature's variance over the mean variance."""
        return squared_scales(self._covariance, self.mean) / mean_variance(self._covariance)

    def factor(self, ridge: Ridge) -> Tensor:
        return ridged_factor(self._covariance, ridge * mean_variance(self._covariance))

    def __call__(self, features: Tensor) -> Tensor:
        whitened = torch.empty_like(features)
        for rows, result in zip(features.split(_ROWS), whitened.split(_ROWS), strict=True):
            centred, upper = rows - self.mean, self._factor.T
            result.copy_(torch.linalg.solve_triangular(upper, centred, upper=True, left=False))
        return whitened

    def absorb(self, readout: Readout) -> Readout:
        """Turn a readout of whitened features into the same function of `features − mean`."""
        weight = readout.weight.to(self._factor)
        weight = torch.linalg.solve_triangular(self._factor, weight, upper=False, left=False)
        return replace(readout, weight=weight)


def best_ridge(train: Labelled, val: Labelled, targets: Targets, whitening: Whitening) -> Ridge:
    """The ridge under which least squares has the lowest squared error on `val`.

    The targets are one-hot, so the error is the Brier score. A prediction's overall
    size is left free, since the probe's own penalty sets that.

    One ridge for all would drown features in small units, so one in proportion to each feature's
    own variance is tried too.
    """
    centred = (rows - whitening.mean for rows in train.features.split(_ROWS))
    wanted = (torch.cat(targets(rows), dim=1) for rows in train.labels.split(_ROWS))
    cross = reduce(torch.add, map(product, map(Tensor.t, centred), wanted)).double()
    val_targets = targets(val.labels)

    def explained(ridge: Ridge) -> float:
        weights = torch.cholesky_solve(cross, whitening.factor(ridge)).to(val.features)
        predictions = product(val.features - whitening.mean, weights)
        blocks = predictions.split([values.shape[1] for values in val_targets], dim=1)
        cosines = (
            cosine_similarity(block.double().flatten(), values.flatten(), dim=0, eps=1e-150)
            for block, values in zip(blocks, val_targets, strict=True)
        )
        return round(sum(float(cosine * cosine.abs()) for cosine in cosines), 6)

    ridge, score = _climb(explained, 1.0)
    shares, usual = whitening.shares(), 10.0**_USUAL_POWER
    if shares.min() < usual and explained(usual * shares) > _CLEAR_GAIN * abs(score):
        return _climb(explained, shares)[0]
    return ridge


def _climb(explained: Callable[[Ridge], float], scales: Ridge) -> tuple[Ridge, float]:
    """The best power of ten times `scales` near the usual one, and its score. Each is costly."""
    best, score = _USUAL_POWER, cache(lambda power: explained(10.0**power * scales))
    for step in (1, -1):
        while best + step in _RIDGE_POWERS and score(best + step) > score(best):
            best += step
        if best != _USUAL_POWER:
            break
    return 10.0**best * scales, score(best)
