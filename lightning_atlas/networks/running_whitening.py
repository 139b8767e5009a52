"""Label-free whitening as a layer, whose statistics follow training as BatchNorm's do."""

import torch
from torch import Tensor, nn

from lightning_atlas.networks.moving_average import MovingAverage
from lightning_atlas.precision import full_precision

_RIDGE = 1e-3
_MOMENTUM = 0.02


@full_precision
def moment_sums(features: Tensor) -> Tensor:
    """`Σ [1, x] [1, x]ᵀ`, which holds the count, the sum and the sum of products."""
    rows = nn.functional.pad(features.detach(), (1, 0), value=1)
    return rows.T @ rows


class RunningWhitening(nn.Module):
    """`x ↦ L⁻¹(x − mean)`, where `L Lᵀ = covariance + (0.001 + width/10⁶) × mean variance × I`.

    The statistics are those of about the last 50 updates. It never uses the batch's own.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.moments = MovingAverage(torch.eye(width + 1), _MOMENTUM)

    def update(self, sums: Tensor) -> None:
        """Take in one batch's `moment_sums`, in training mode."""
        self.moments.update(sums / sums[0, 0])

    def forward(self, features: Tensor) -> Tensor:
        return _whitened(features, self.moments.average)


@full_precision
def _whitened(features: Tensor, moments: Tensor) -> Tensor:
    mean, squares = moments[0, 1:], moments[1:, 1:]
    covariance = squares - mean.outer(mean)
    # The other terms cover rounding in that subtraction, and features that never vary.
    ridge = _RIDGE * covariance.diagonal().mean() + 1e-6 * squares.trace() + 1e-20
    identity = torch.eye(len(mean), dtype=mean.dtype, device=mean.device)
    factor = torch.linalg.cholesky_ex(covariance + ridge * identity).L
    return (features - mean) @ torch.linalg.solve_triangular(factor, identity, upper=False).T
