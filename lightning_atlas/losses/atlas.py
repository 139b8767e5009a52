"""Terms that shape an atlas: away from uniform membership, or toward a uniform prior."""

import torch
from torch import Tensor

from lightning_atlas.precision import full_precision


@full_precision
def membership_spread(*memberships: Tensor) -> Tensor:
    """mean Σ_k (q_k − 1/n)² over all rows of the `[batch, n]` memberships.

    It is 0 for uniform rows and 1 − 1/n for one-hot rows. DIM-UA subtracts it from its loss.
    """
    membership = torch.cat(memberships)
    return (membership - 1 / membership.shape[1]).square().sum(dim=1).mean()


@full_precision
def atlas_mmd(membership: Tensor, charts: Tensor, uniform: Tensor) -> Tensor:
    """The MMD between (chart, coordinates) and the uniform prior (Korman, 2021).

    With k(x, y) = C / (C + ‖x − y‖²), C = d/6, and y = logit(uniform):

        Σ_k Σ_{i≠j} q_ik q_jk k(x_ik, x_jk) / (B(B − 1)) + Σ_{i≠j} k(y_i, y_j) / (nB(B − 1))
        − 2 Σ_k Σ_ij q_ik k(x_ik, y_j) / (nB²)

    Args:
        membership: q, `[B, n]`.
        charts: x, `[B, n, d]`, before any sigmoid.
        uniform: `[B, d]` draws from the open interval (0, 1).
    """
    batch, num_charts, chart_dim = charts.shape
    q, x, y = membership.T, charts.transpose(0, 1), uniform.logit().to(charts.dtype)

    def kernel(left: Tensor, right: Tensor) -> Tensor:
        norms = left.square().sum(dim=-1)[..., None] + right.square().sum(dim=-1)[..., None, :]
        return 1 / (1 + (norms - 2 * left @ right.mT).clamp(min=0) / (chart_dim / 6))

    distinct = 1 - torch.eye(batch, dtype=x.dtype, device=x.device)
    within_data = (q[:, :, None] * q[:, None, :] * kernel(x, x) * distinct).sum()
    within_prior = (kernel(y, y) * distinct).sum() / num_charts
    between = (q[:, :, None] * kernel(x, y)).sum() / num_charts
    return (within_data + within_prior) / (batch * (batch - 1)) - 2 * between / batch**2
