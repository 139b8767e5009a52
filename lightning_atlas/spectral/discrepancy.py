"""What positive pairs say about eigenfunctions: Eq. 4, E[(f_i(a₁) − f_i(a₂))²] = 2 − 2λ_i.

`anchor` and `positive` are `[pairs, components]` values of the functions at each pair's views.
Under CCA `positive` holds the g_i, and the equation is E[(f_i(a₁) − g_i(a₂))²] = 2 − 2σ_i.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_atlas.spectral.spectrum import leading_directions

NUM_BLOCKS = 10
_NO_VARIANCE = 1e-12  # Of functions that have a variance of 1 in training.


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
    num_blocks = min(NUM_BLOCKS, len(anchor))
    block = torch.arange(len(anchor)) * num_blocks // len(anchor)
    estimates = torch.stack(
        [statistic(anchor[block != out], positive[block != out]) for out in range(num_blocks)]
    )
    return (estimates.var(0, correction=0) * (num_blocks - 1)).sqrt()


def kernel_fit(eigenvalues: Tensor, anchor: Tensor, positive: Tensor) -> float:
    """A constant minus the squared error of Σ λ_i f_i g_i as an estimate of K⁺.

    It is a proper score: the negative of the spectral loss, and VAMP-E of Wu and Noé (2020).
    """
    held_out = orthonormal_eigenvalues(anchor, positive)
    eigenvalues = eigenvalues[1:].to(held_out)
    return float(eigenvalues @ (2 * held_out - eigenvalues))


def orthonormal_eigenvalues(anchor: Tensor, positive: Tensor) -> Tensor:
    """`[components − 1]`: correlations of the functions, made orthonormal on these very pairs.

    In another stretch of a recording, a slow function has another mean and spread, which should
    not count against it. Several may also follow one drift there, which should count only once.
    """
    return (_orthonormal(anchor[:, 1:]) * _orthonormal(positive[:, 1:])).mean(0)


def _orthonormal(values: Tensor) -> Tensor:
    """The nearest columns with mean 0 and covariance I. What does not vary is left at 0."""
    centred = values.double() - values.double().mean(0)
    variances, directions = leading_directions(centred.T @ centred / len(centred), _NO_VARIANCE)
    return centred @ (directions * variances.rsqrt()) @ directions.T


def kernel_scale(eigenvalues: Tensor, anchor: Tensor, positive: Tensor) -> float:
    """The one factor c for which c·λ fits Eq. 4 best, in least squares over all components."""
    wanted = 1 - discrepancies(anchor, positive) / 2
    eigenvalues = eigenvalues.to(wanted)
    return float(eigenvalues @ wanted / (eigenvalues @ eigenvalues)) if eigenvalues.any() else 1.0
