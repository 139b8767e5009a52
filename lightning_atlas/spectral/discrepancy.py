"""What positive pairs say about eigenfunctions: Eq. 4, E[(f_i(a₁) − f_i(a₂))²] = 2 − 2λ_i.

`anchor` and `positive` are `[pairs, components]` values of the functions at each pair's views.
Under CCA `positive` holds the g_i, and the equation is E[(f_i(a₁) − g_i(a₂))²] = 2 − 2σ_i.
"""

from collections.abc import Callable

import torch
from torch import Tensor

NUM_BLOCKS = 10


def discrepancies(anchor: Tensor, positive: Tensor) -> Tensor:
    """`[components]`: the left side of Eq. 4."""
    return (anchor - positive).square().mean(0)


def pair_eigenvalues(anchor: Tensor, positive: Tensor) -> Tensor:
    """`[components]`: the Rayleigh quotients 2 E[f(a₁) f(a₂)] / (E[f(a₁)²] + E[f(a₂)²]).

    All but the first function are centred on these pairs. Otherwise one that is merely constant
    here would score 1.
    """
    mean = (anchor.mean(0) + positive.mean(0)) / 2
    mean[0] = 0
    anchor, positive = anchor - mean, positive - mean
    norms = (anchor.square() + positive.square()).mean(0)
    return torch.where(norms > 1e-20, 2 * (anchor * positive).mean(0) / norms, 0)


def standard_errors(
    statistic: Callable[[Tensor, Tensor], Tensor], anchor: Tensor, positive: Tensor
) -> Tensor:
    """`[components]`: a jackknife that leaves out one block of consecutive pairs at a time.

    Neighbours in a recording are correlated, so an error for independent pairs would be too small.
    """
    estimates = without_each_block(statistic, anchor, positive)
    return (estimates.var(0, correction=0) * (len(estimates) - 1)).sqrt()


def without_each_block(
    statistic: Callable[[Tensor, Tensor], Tensor], anchor: Tensor, positive: Tensor
) -> Tensor:
    """`[blocks, components]`"""
    num_blocks = min(NUM_BLOCKS, len(anchor))
    block = torch.arange(len(anchor)) * num_blocks // len(anchor)
    return torch.stack(
        [statistic(anchor[block != out], positive[block != out]) for out in range(num_blocks)]
    )


def kernel_fit(eigenvalues: Tensor, anchor: Tensor, positive: Tensor) -> float:
    """A constant minus the squared error of Σ λ_i f_i g_i as an estimate of K⁺.

    It is a proper score: the negative of the spectral loss, and VAMP-E of Wu and Noé (2020).
    """
    weighted = anchor * eigenvalues.to(anchor)
    overlap = (weighted.T @ weighted) * (positive.T @ positive) / len(anchor) ** 2
    return float(2 * (weighted * positive).sum(1).mean() - overlap.sum())


def kernel_scale(eigenvalues: Tensor, anchor: Tensor, positive: Tensor) -> float:
    """The one factor c for which c·λ fits Eq. 4 best, in least squares over all components."""
    wanted = 1 - discrepancies(anchor, positive) / 2
    eigenvalues = eigenvalues.to(wanted)
    return float(eigenvalues @ wanted / (eigenvalues @ eigenvalues)) if eigenvalues.any() else 1.0
