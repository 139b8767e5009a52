"""How far two sets of functions agree. Each is given by its values, `[inputs, functions]`."""

import torch
from torch import Tensor

from lightning_atlas.errors import InputError
from lightning_atlas.spectral.spectrum import leading_directions

GAP_RANGE = (5, 32)
"""The first and last eigenvalue, counted from 1, between which `widest_gap` looks."""


def alignment(left: Tensor, right: Tensor, p_a: Tensor | None = None) -> float:
    """The mean squared cosine of the principal angles between two spans, in L²(p).

    It is 1 for equal spans and 0 for orthogonal ones. A dimension that either lacks counts as 0.

    Args:
        left: `[inputs, d]` values of d functions.
        right: `[inputs, d]` values of d others, at the same inputs.
        p_a: `[inputs]` probabilities. None takes the inputs to be a sample from p(a).
    """
    if left.ndim != 2 or left.shape != right.shape or left.numel() == 0:
        raise InputError(
            f"Cannot align values of shapes {list(left.shape)} and {list(right.shape)}. "
            "Give both as [inputs, d], at the same inputs."
        )
    first, second = (_orthonormal(_unit_columns(values, p_a)) for values in (left, right))
    return float((first.T @ second).square().sum() / left.shape[1])


def orthonormality_error(values: Tensor, p_a: Tensor | None = None) -> float:
    """‖E[f fᵀ] − I‖ / √d in the Frobenius norm: 0 for functions that are orthonormal in L²(p)."""
    values = values.double()
    gram = values.T @ (values / len(values) if p_a is None else values * p_a.double()[:, None])
    gram.diagonal().sub_(1)
    return float(gram.norm()) / len(gram) ** 0.5


def cosines(left: Tensor, right: Tensor, p_a: Tensor | None = None) -> Tensor:
    """`[left functions, right functions]`: the cosine of each two in L²(p)."""
    return _unit_columns(left, p_a).T @ _unit_columns(right, p_a)


def widest_gap(eigenvalues: Tensor) -> int:
    """The d for which λ_d − λ_{d+1} is largest, among λ_5 to λ_32."""
    first, last = GAP_RANGE
    return first + int(eigenvalues[first - 1 : last].diff().argmin())


def _unit_columns(values: Tensor, p_a: Tensor | None) -> Tensor:
    weighted = values.double() if p_a is None else values.double() * p_a.double().sqrt()[:, None]
    return torch.nn.functional.normalize(weighted, dim=0, eps=1e-150)


def _orthonormal(columns: Tensor) -> Tensor:
    values, vectors = leading_directions(columns.T @ columns)
    return columns @ (vectors * values.rsqrt())
