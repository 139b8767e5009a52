"""Kernel PCA under p(a), not centred: the constant function is K⁺'s first component."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_atlas.spectral.spectrum import (
    NEGLIGIBLE,
    Kernel,
    Reduce,
    Spectrum,
    leading_directions,
    require_finite,
    steady_signs,
    with_columns,
)


def exact_kernel_pca(
    kernel: Kernel, embeddings: Tensor, p_a: Tensor, num_components: int
) -> Spectrum:
    """The spectrum on a space small enough to list: D^½ K D^½ = U diag(λ) Uᵀ, f = D^-½ U.

    Args:
        kernel: The kernel between embeddings.
        embeddings: `[|A|, width]`, one for each view.
        p_a: `[|A|]` probabilities of the views.
        num_components: How many eigenfunctions to keep.
    """
    p_a = p_a.to(embeddings.device, torch.float64)
    landmarks, root = embeddings[p_a > 0].double(), p_a[p_a > 0, None].sqrt()
    gram = _gram(kernel, landmarks)
    values, vectors = leading_directions(root * gram * root.T)
    # f(a) = Σ K(a, x) p(x) f(x) / λ gives the function at any input.
    return _spectrum(values, root * vectors / values, landmarks, gram, num_components)


class Nystrom:
    """Kernel PCA of a stream, in time linear in its length and memory that doesn't grow with it.

    With the landmarks' kernel matrix UΛUᵀ, φ(a) = K(a, landmarks) U Λ^-½ is a feature map for K.
    Then E[φφᵀ] = V diag(λ) Vᵀ, and f = φV / √λ.

    Args:
        kernel: The kernel between embeddings.
        landmarks: `[m, width]` embeddings of views drawn from p(a).
    """

    def __init__(self, kernel: Kernel, landmarks: Tensor) -> None:
        self.kernel = kernel
        self.landmarks = landmarks.double()
        self._gram = _gram(kernel, self.landmarks)
        values, vectors = torch.linalg.eigh(self._gram)
        # If the kernel is indefinite, drop eigenvalues under the most negative one's size as noise.
        kept = values > torch.maximum(NEGLIGIBLE * values[-1], values[0].neg().clamp(min=0))
        self._to_features = vectors[:, kept] * values[kept].rsqrt()
        self._products = self.landmarks.new_zeros(int(kept.sum()), int(kept.sum()))
        self._count = self.landmarks.new_zeros(())

    def update(self, *embeddings: Tensor) -> None:
        """Add views from p(a), each `[batch, width]`."""
        for batch in embeddings:
            features = self.kernel(batch.double(), self.landmarks) @ self._to_features
            self._products.addmm_(features.T, features)
            self._count += len(batch)

    def solve(self, num_components: int, reduce: Reduce = torch.clone) -> Spectrum:
        values, vectors = leading_directions(reduce(self._products) / reduce(self._count))
        values, vectors = values[:num_components], vectors[:, :num_components]
        weights = self._to_features @ vectors * values.rsqrt()
        return _spectrum(values, weights, self.landmarks, self._gram, num_components)


class KernelShape(NamedTuple):
    negative_share: float
    """The size of the lowest eigenvalue over that of the largest, or 0 if none is negative."""
    constant_diagonal: bool
    """Whether K(a, a) is the same for every a. That value is then the sum of all eigenvalues."""


def kernel_shape(kernel: Kernel, embeddings: Tensor) -> KernelShape:
    """Test for indefiniteness and a constant diagonal on a sample of `[n, width]` embeddings."""
    gram = _gram(kernel, embeddings.double())
    values, diagonal = torch.linalg.eigvalsh(gram), gram.diagonal()
    negative_share = float(-values[0] / values.abs().max()) if values[0] < 0 else 0.0
    # The margin is for embeddings that were normalised in half precision.
    return KernelShape(negative_share, bool(diagonal.std() < 0.01 * diagonal.mean()))


def rank_is_at_most_width(kernel: Kernel, like: Tensor) -> bool:
    """Whether the kernel, like a dot product, has no more components than `like` has columns."""
    width = like.shape[1]
    generator = torch.Generator().manual_seed(0)
    points = torch.randn(width + 2, width, dtype=torch.float64, generator=generator) / width**0.5
    gram = kernel(points.to(like.device), points.to(like.device))
    return bool(gram.isfinite().all() and torch.linalg.matrix_rank(gram, rtol=1e-12) <= width)


def _gram(kernel: Kernel, embeddings: Tensor) -> Tensor:
    gram = require_finite(kernel(embeddings, embeddings))
    return (gram + gram.T) / 2


def _spectrum(
    values: Tensor, weights: Tensor, landmarks: Tensor, gram: Tensor, num_components: int
) -> Spectrum:
    weights = weights[:, :num_components]
    return Spectrum(
        eigenvalues=with_columns(values, num_components),
        weights=with_columns(weights * steady_signs(gram @ weights), num_components),
        bias=torch.zeros(num_components, dtype=torch.float64),
        landmarks=landmarks.cpu().clone(),
    )
