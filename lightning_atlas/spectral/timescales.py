"""Implied timescales: how long an eigenfunction takes to forget, t = −lag / ln λ."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import stdtrit
from torch import Tensor

from lightning_atlas.spectral.discrepancy import NUM_BLOCKS
from lightning_atlas.spectral.spectrum import leading_directions, with_columns

_ERRORS_IN_A_MARGIN = stdtrit(NUM_BLOCKS - 1, 0.975)
_ERRORS_ABOVE_CHANCE = 3  # More than a margin, since each of several functions is tested.


def confirmed(validation: Tensor, standard_errors: Tensor) -> Tensor:
    """The indices after the constant's, up to the last singular value that holds on validation.

    Later functions were fitted to noise. They have no timescale, and would distort the rest. An
    earlier one need not hold itself, since the slowest is the hardest to confirm on a short split.
    """
    holding = (validation > _ERRORS_ABOVE_CHANCE * standard_errors).nonzero()[:, 0].tolist()
    return torch.arange(1, max(holding, default=0) + 1)


def decay_factors(training: Tensor, held_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sizes |λ| of the chain's eigenvalues, within the span of the anchor's singular functions.

    Singular values imply no timescale. The end of one window predicts the start of the next, so
    they are high however soon the signal forgets. An eigenfunction is the same function at both.

    Args:
        training: `[2, pairs, functions]`: the functions, without the constant, at the anchors and
            at the positives. Neighbouring pairs are together.
        held_out: The same on other pairs.

    Returns:
        The sizes, the half-widths of their 95% intervals, and the held-out sizes. The constant's
        come first, and the sizes descend.
    """
    blocks = torch.stack([_moments(own) for own in _centred(training).tensor_split(NUM_BLOCKS, 1)])
    whole = blocks.sum(0)
    # Each block is scored by the others' eigenfunctions, so that noise scores 0 on average.
    sums = torch.stack([_products(whole - block, block) for block in blocks])
    left_out = _ratio(sums.sum(0) - sums)
    errors = (left_out - left_out.mean(0)).norm(dim=0) * (1 - 1 / NUM_BLOCKS) ** 0.5
    margins = _ERRORS_IN_A_MARGIN * errors
    sizes, unseen = _ratio(sums.sum(0)), _ratio(_products(whole, _moments(_centred(held_out))))
    found = torch.stack([sizes, margins, unseen])[:, sizes.argsort(descending=True)]
    sizes, margins, unseen = torch.cat([found.new_tensor([[1], [0], [1]]), found], dim=1)
    return sizes, margins, unseen


def _centred(values: Tensor) -> Tensor:
    values = values.cpu().double()
    return values - values.mean((0, 1))


def _moments(values: Tensor) -> Tensor:
    now, later = values
    return torch.stack([now.T @ later, (now.T @ now + later.T @ later) / 2])


def _products(fitted: Tensor, scored: Tensor) -> Tensor:
    """`[2, functions]`: the `scored` moments of each eigenfunction of the `fitted` ones.

    An oscillation's eigenvalue is complex, so its turn over one lag is undone.
    """
    variances, directions = leading_directions(fitted[1], floor=1e-12)
    white = directions * variances.rsqrt()
    values, vectors = torch.linalg.eig(white.T @ fitted[0] @ white)
    functions = white.to(vectors) @ vectors
    across, within = (functions.conj() * (scored.to(vectors) @ functions)).sum(1)
    sums = torch.stack([across * values.sgn().conj(), within]).real
    return with_columns(sums[:, values.abs().argsort(descending=True)], len(white))


def _ratio(sums: Tensor) -> Tensor:
    across, within = sums.unbind(-2)
    return (across / within).where(within > 0, 0)


def implied_timescales(eigenvalues: ArrayLike, lag: float) -> np.ndarray:
    """In the unit of `lag`. An eigenvalue of 1 or more gives infinity, and of 0 or less NaN."""
    values = np.asarray(eigenvalues, np.float64)
    with np.errstate(divide="ignore"):
        return lag / np.abs(np.log(np.where(values > 0, values.clip(max=1), np.nan)))


def timescale_intervals(eigenvalues: ArrayLike, margins: ArrayLike, lag: float) -> np.ndarray:
    """`[components, 2]`: the timescales at both ends of each eigenvalue's interval, from 0."""
    ends = np.asarray(eigenvalues)[:, None] + np.asarray(margins)[:, None] * [-1, 1]
    return np.where(ends <= 0, 0, implied_timescales(ends, lag))


def timescale_rows(
    eigenvalues: ArrayLike, margins: ArrayLike, held_out: ArrayLike, lag: float
) -> list[dict[str, float]]:
    """A row for each function but the constant. `margins` are half-widths of 95% intervals."""
    low, high = timescale_intervals(eigenvalues, margins, lag).T
    columns = {
        "timescale": implied_timescales(eigenvalues, lag),
        "low": low,
        "high": high,
        "held_out_timescale": implied_timescales(held_out, lag),
    }
    return [
        {"component": index + 1, "lag": float(lag)}
        | {name: float(values[index]) for name, values in columns.items()}
        for index in range(1, len(low))
    ]
