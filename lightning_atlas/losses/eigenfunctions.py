"""Losses that make output k the k-th eigenfunction of the positive-pair chain.

`anchor` and `positive` are the outputs u(a₁) and u(a₂), each `[batch, outputs]`.
"""

import torch
from torch import Tensor

from lightning_atlas.precision import full_precision

_TINY = 1e-12


@full_precision
def batch_moments(anchor: Tensor, positive: Tensor) -> Tensor:
    """`[2, outputs, outputs]`: Σ = E[u(a) u(a)ᵀ] and Π = sym E[u(a₁) u(a₂)ᵀ], not centred."""
    cross = anchor.T @ positive
    view = anchor.T @ anchor + positive.T @ positive
    return torch.stack([view, cross + cross.T]) / (2 * len(anchor))


@full_precision
def normalising_map(view_moment: Tensor) -> Tensor:
    """diag(Σ)^-½, which gives each output a mean square of 1."""
    return (view_moment.diagonal() + _TINY).rsqrt().diag()


@full_precision
def orthonormalising_map(view_moment: Tensor) -> Tensor:
    """L⁻¹, where LLᵀ = Σ. It is Gram-Schmidt: row k mixes only outputs 1 to k."""
    identity = torch.eye(len(view_moment), dtype=view_moment.dtype, device=view_moment.device)
    # Rounding can leave Σ slightly indefinite when the outputs are linearly dependent.
    jitter = 256 * torch.finfo(view_moment.dtype).eps * view_moment.diagonal() + _TINY
    lower = torch.linalg.cholesky_ex(view_moment + jitter.diag()).L
    return torch.linalg.solve_triangular(lower, identity, upper=False)


@full_precision
def neural_ef_terms(anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
    """NeuralEF (Deng, Shi and Zhu, 2022) on the lazy chain ½P + ½I.

    With f = u / (its batch RMS) and R_ij = ½ sym E[f_i(a₁) f_j(a₂)] + ½ E[f_i f_j], the terms
    are −Σ_j R_jj and Σ_{i<j} R(sg f_i, f_j)² / sg R_ii, where sg stops the gradient.
    """
    mean_square = (anchor.square() + positive.square()).mean(0) / 2
    # R is the second moment of the pair's midpoint.
    midpoint = (anchor + positive) / 2 * (mean_square + _TINY).rsqrt()
    overlap = midpoint.detach().T @ midpoint / len(midpoint)
    penalty = overlap.triu(1).square() / (overlap.diagonal().detach()[:, None] + _TINY)
    return {"rayleigh": -midpoint.square().mean(0).sum(), "orthogonality": penalty.sum()}


@full_precision
def spin_loss(anchor: Tensor, positive: Tensor, view_moment: Tensor) -> Tensor:
    """−tr(Σ⁻¹Π) of the batch, with the masked gradient of SpIN (Pfau et al., 2019).

    With Λ = L⁻¹ Π L⁻ᵀ and g = L⁻¹u, output k follows Λ_kk alone, which orders the outputs:
    ∂Λ_kk / ∂u_k(a₁) ∝ (g_k(a₂) − Σ_{i≤k} Λ_ik g_i(a₁)) / L_kk. There, L is the Cholesky factor of
    `view_moment`, a moving average of Σ.
    """
    outputs = torch.stack([anchor, positive])
    with torch.no_grad():
        batch_view_moment, pair_moment = batch_moments(anchor, positive)
        whitening = orthonormalising_map(batch_view_moment)
        trace = (whitening @ pair_moment * whitening).sum()

        whitening = orthonormalising_map(view_moment)
        rayleigh = whitening @ pair_moment @ whitening.T
        whitened = outputs @ whitening.T
        ascent = (whitened.flip(0) - whitened @ rayleigh.triu()) * whitening.diagonal()
    # The second term is zero, and carries the whole gradient.
    return -trace - ((outputs - outputs.detach()) * ascent).sum() / len(anchor)
