"""The leading spectrum of the exact K⁺ for k-pixel views, and its cache.

There are far too many views to list, but every eigenfunction is a posterior mean over the images:
f(a) = E[g(z) | a]. A sparse sample of the chain gives the leading g. Rayleigh-Ritz on fresh views,
with exact posteriors, then gives the eigenvalues, and the mixtures of those g that are orthonormal.

An unusual image whose few views all happen to point back at it would look like an eigenfunction of
its own. So each round draws more views where the last round's g are large. With n(z) views of each
image, the weight 1 / E[n(z) | a] takes that bias out again.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.data.cache import cached
from lightning_atlas.data.mnist.pixel_views import Posterior, draw_counts
from lightning_atlas.precision import without_autocast
from lightning_atlas.storage import data_folder

NUM_COMPONENTS = 32

_SPARE_COMPONENTS = 16
_SAMPLES_PER_POSTERIOR = 32
_ROUNDS = 3
_NEGLIGIBLE = 1e-7


class Spectrum(NamedTuple):
    eigenvalues: Tensor
    """`[components]`, descending from 1."""
    coefficients: Tensor
    """`[images, components]`: the g whose posterior means are the eigenfunctions."""


def compute_spectrum(probabilities: Tensor, k: int) -> Spectrum:
    """The spectrum for `[images, pixels]` probabilities. Memory grows in step with the images."""
    views = _ViewSampler(probabilities, k)
    even = torch.full([len(probabilities)], min(max(40_000 // len(probabilities), 2), 64))
    samples = []
    drawn, wanted = 0 * even, even
    with without_autocast("cpu"):
        for _ in range(_ROUNDS):
            samples.append(views.posterior_samples(wanted))
            drawn = drawn + wanted
            basis = _leading_image_functions(np.concatenate(samples), drawn.numpy())
            leverage = torch.linalg.qr(basis).Q.square().mean(1)
            wanted = (leverage * even.sum()).round().long()
        return _rayleigh_ritz(basis, views, even + wanted)


class _ViewSampler:
    """Draws `num_views[z]` fresh views of each image z, a few megabytes at a time."""

    def __init__(self, probabilities: Tensor, k: int) -> None:
        self.probabilities, self.k = probabilities, k
        self.posterior = Posterior(probabilities)
        self.rng = np.random.default_rng(0)

    def posteriors(self, num_views: Tensor) -> Iterator[Tensor]:
        for images in torch.repeat_interleave(num_views).split(self.posterior.rows_at_once):
            yield self.posterior(draw_counts(self.probabilities[images], self.k, 1, self.rng)[0])

    def posterior_samples(self, num_views: Tensor) -> np.ndarray:
        """`[views, samples]`: images drawn from each view's posterior, one from each quantile."""
        width, start = _SAMPLES_PER_POSTERIOR, 0
        samples = np.empty((int(num_views.sum()), width), np.int32)
        for posteriors in self.posteriors(num_views):
            cumulative = posteriors.cumsum_(1)
            quantiles = (np.arange(width) + self.rng.random((len(cumulative), width))) / width
            levels = torch.from_numpy(quantiles).float() * cumulative[:, -1:]
            samples[start : start + len(levels)] = torch.searchsorted(cumulative, levels).numpy()
            start += len(levels)
        return samples


def _leading_image_functions(samples: np.ndarray, num_views: np.ndarray) -> Tensor:
    """`[images, d]`: eigenvectors of the chain z → a → z', with each p(z|a) cut to its samples."""
    from scipy.sparse import csr_array
    from scipy.sparse.linalg import LinearOperator, eigsh

    num_images, width = len(num_views), samples.shape[1]
    weights = np.repeat(1 / num_views[samples].sum(1), width)
    images = samples.ravel()
    scale = np.bincount(images, weights, num_images).clip(min=weights.min()) ** -0.5
    starts = np.arange(0, len(images) + 1, width, dtype=np.int32)
    entries = np.sqrt(weights / width) * scale[images]
    factor = csr_array((entries, images, starts), (len(samples), num_images))
    factor.sum_duplicates()
    chain = LinearOperator((num_images,) * 2, lambda g: factor.T @ (factor @ g), dtype=np.float64)
    count = min(NUM_COMPONENTS + _SPARE_COMPONENTS, num_images - 2)
    start = np.random.default_rng(0).standard_normal(num_images)
    _, vectors = eigsh(chain, count, which="LA", v0=start, tol=1e-3)
    return torch.from_numpy(vectors * scale[:, None])


def _rayleigh_ritz(basis: Tensor, views: _ViewSampler, num_views: Tensor) -> Spectrum:
    """The mixtures g of `basis` with the largest λ = Var E[g(z)|a] / Var g(z)."""
    basis = basis - basis.mean(0)
    columns = torch.cat([basis, num_views[:, None]], dim=1).float()
    view_moment = basis.new_zeros(basis.shape[1], basis.shape[1])
    p_z = basis.new_zeros(len(basis))
    for posteriors in views.posteriors(num_views):
        means = (posteriors @ columns).double()
        values, weights = means[:, :-1], 1 / means[:, -1]
        view_moment += values.T * weights @ values
        p_z += weights.float() @ posteriors

    # Taking p(z) from the same views makes them a chain of their own, so every λ is in [0, 1].
    view_moment, p_z = view_moment / p_z.sum(), p_z / p_z.sum()
    mean = p_z @ basis
    centred = basis - mean
    variances, directions = torch.linalg.eigh(centred.T * p_z @ centred)
    kept = variances > _NEGLIGIBLE * variances[-1]
    whitening = directions[:, kept] * variances[kept].rsqrt()
    explained = whitening.T @ (view_moment - mean.outer(mean)) @ whitening
    eigenvalues, rotation = (part.flip(-1) for part in torch.linalg.eigh(explained))
    count = min(int((eigenvalues > _NEGLIGIBLE).sum()), NUM_COMPONENTS - 1)
    eigenvalues = eigenvalues[:count].clamp(max=1)  # Only rounding can exceed 1 here.
    coefficients = centred @ whitening @ rotation[:, :count] * eigenvalues.rsqrt()
    # The sign of an eigenvector differs between builds of LAPACK.
    coefficients *= torch.where(coefficients.pow(3).sum(0) < 0, -1, 1)
    return Spectrum(
        torch.cat([basis.new_ones(1), eigenvalues]),
        torch.cat([basis.new_ones(len(basis), 1), coefficients], dim=1).float(),
    )


def cached_spectrum(probabilities: Tensor, k: int, data_dir: Path, name: str) -> Spectrum:
    """`compute_spectrum`, kept in `data_dir`, or in the user's cache if that is read-only."""
    paths = [folder / "mnist-spectra" / f"{name}.pt" for folder in (data_dir, data_folder(None))]
    content = cached(paths, lambda: compute_spectrum(probabilities, k)._asdict())
    return Spectrum(content["eigenvalues"], content["coefficients"])
