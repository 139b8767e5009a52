"""What every solver returns, and the linear algebra that they share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_atlas.errors import InputError

Kernel = Callable[[Tensor, Tensor], Tensor]
"""`[n, m]` values between two sets of embeddings."""
Reduce = Callable[[Tensor], Tensor]
"""Sums a tensor over the processes that share the data."""

NEGLIGIBLE = 1e-8
"""Directions under this share of the largest eigenvalue are rounding error, and dropped."""


@dataclass(frozen=True)
class Spectrum:
    """Eigenvalues, and eigenfunctions f(x) = x·weights + bias, with unit norm under p(a).

    x is a row of features or, where there are `landmarks`, its kernel values against them.
    Components that the solver could not find have the eigenvalue 0 and the function 0.
    """

    eigenvalues: Tensor
    """`[components]`"""
    weights: Tensor
    """`[width, components]`"""
    bias: Tensor
    """`[components]`"""
    landmarks: Tensor | None = None
    """`[width, embedding]`"""
    positive_weights: Tensor | None = None
    """Under CCA, the positive's singular functions g differ from the anchor's f."""
    positive_bias: Tensor | None = None
    choice: tuple[float, int | None] | None = None
    """The ridge and width that validation chose, without which a refit would overfit."""

    def functions(self, features: Tensor, kernel: Kernel | None = None) -> Tensor:
        """`[batch, components]`: each f_i, in float64."""
        rows = self.rows(features, kernel)
        return torch.addmm(self.bias.to(rows), rows, self.weights.to(rows))

    def rows(self, features: Tensor, kernel: Kernel | None = None) -> Tensor:
        """`[batch, width]`: the x that the functions are linear in, in float64."""
        rows = features.double()
        if self.landmarks is None:
            return rows
        if kernel is None:
            raise InputError("These eigenfunctions are made of a kernel. Pass that kernel.")
        return kernel(rows, self.landmarks.to(rows))

    def of_positive(self) -> "Spectrum":
        """The spectrum whose functions are the g_i. Without CCA, g_i = f_i."""
        if self.positive_weights is None or self.positive_bias is None:
            return self
        return Spectrum(self.eigenvalues, self.positive_weights, self.positive_bias, self.landmarks)

    def through(self, directions: Tensor, signs: Tensor | float = 1.0) -> "Spectrum":
        """The same functions of x, times `signs`, where these are of `x @ directions`."""
        linear = {
            name: (directions.to(value) @ value if value.ndim == 2 else value) * signs
            for name, value in vars(self).items()
            if name.endswith(("weights", "bias")) and value is not None
        }
        return replace(self, **linear)

    @property
    def num_found(self) -> int:
        return int(((self.weights != 0).any(0) | (self.bias != 0)).sum())


def require_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError(
            "The model's features or kernel values are NaN or infinite, so they have no spectrum. "
            "Check the inputs for NaN, or lower the learning rate."
        )
    return values


def leading_directions(matrix: Tensor, floor: float = 0) -> tuple[Tensor, Tensor]:
    """A symmetric matrix's eigenpairs, descending, without those negligible or under `floor`."""
    values, vectors = torch.linalg.eigh(require_finite(matrix))
    kept = (values > floor) & (values > NEGLIGIBLE * values[-1:])
    return values[kept].flip(0), vectors[:, kept].flip(1)


def steady_signs(vectors: Tensor) -> Tensor:
    """`[columns]` of ±1 that make each column's first large entry positive.

    An eigenvector's sign is arbitrary, and fixing it makes results repeat. The largest entry
    would be a poor guide: in symmetric problems, rounding decides which of several it is.
    """
    sizes = vectors.abs()
    first_large = (sizes >= 0.9 * sizes.amax(0)).to(torch.uint8).argmax(0, keepdim=True)
    return 1 - 2 * (vectors.gather(0, first_large)[0] < 0).to(vectors.dtype)


def with_columns(values: Tensor, count: int) -> Tensor:
    """`values` on the CPU, with its last axis cut or filled with zeros to `count`."""
    kept = values[..., :count].cpu()
    return pad(kept, (0, count - kept.shape[-1])).contiguous()
