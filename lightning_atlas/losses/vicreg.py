"""The terms of VICReg (Bardes, Ponce and LeCun, 2022)."""

import torch
from torch import Tensor

from lightning_atlas.precision import full_precision


@full_precision
def vicreg_terms(anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
    """The three unweighted terms, for two views' `[batch, d]` projections.

    - invariance: the mean of (h₁ − h₂)².
    - variance: the mean of relu(1 − √(var + 1e-4)), averaged over the two views.
    - covariance: Σ_{i≠j} cov_ij² / d, summed over the two views.
    """
    batch_size, width = anchor.shape
    views = torch.stack([anchor, positive])
    centred = views - views.mean(1, keepdim=True)
    covariance = centred.mT @ centred / max(batch_size - 1, 1)
    variance = covariance.diagonal(dim1=1, dim2=2)
    return {
        "invariance": (anchor - positive).square().mean(),
        "variance": (1 - (variance + 1e-4).sqrt()).relu().mean(),
        "covariance": 2 * covariance.triu(1).square().sum() / width,
    }
