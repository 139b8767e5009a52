"""The chain's best eigenfunctions within the span of any features. No kernel is needed."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_atlas.spectral.discrepancy import kernel_fit
from lightning_atlas.spectral.spectrum import (
    NEGLIGIBLE,
    Reduce,
    Spectrum,
    leading_directions,
    require_finite,
    steady_signs,
    with_columns,
)

RIDGES = (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
RIDGE_FOR_WIDE_FEATURES = 1e-3
_WIDE_GAP = 0.25


class Choice(NamedTuple):
    ridge: float
    width: int | None
    """How many principal components are used. None is all."""
    leading: "tuple[int, Choice] | None" = None
    """So many of the first functions, with the constant, have a choice of their own."""


class _Side(NamedTuple):
    """The anchors or the positives."""

    moments: Tensor
    variances: Tensor
    white: Tensor
    """Columns that turn rows into white values with mean 0, one for each of `variances`."""


class _Moments(NamedTuple):
    xy: Tensor
    x: _Side
    y: _Side


def principal_directions(sample: Tensor, count: int) -> Tensor:
    """`[width, at most count]` directions in which the rows of `sample` vary most.

    Subspace iteration (Halko, Martinsson and Tropp, 2011) never forms a width × width matrix.
    """
    centred = require_finite(sample - sample.mean(0, dtype=torch.float64))
    shape = sample.shape[1], min(count + 16, sample.shape[1])
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(shape, dtype=torch.float64, generator=generator).to(sample.device)
    for _ in range(2):
        directions = torch.linalg.qr(centred.T @ (centred @ directions)).Q
    scores = centred @ directions
    return directions @ leading_directions(scores.T @ scores)[1][:, :count]


def _white(columns: Tensor, moments: Tensor) -> Tensor:
    """Columns with the same span whose values are uncorrelated, with variance 1."""
    variances, directions = leading_directions(columns.T @ moments @ columns)
    return columns @ (directions * variances.rsqrt())


class RayleighRitz:
    """Finds the functions of the features that change least across a stream of positive pairs.

    It centres and whitens the features, and diagonalises their symmetrised pair covariance. With
    `cca` it whitens anchors and positives apart and takes the SVD, which gives singular values
    σ_i = E[f_i(anchor) g_i(positive)]. The constant function is put first.

    Args:
        sample: `[n, width]` features, from which the reduction is chosen.
        max_features: Wider features are reduced to this many principal components.
        cca: Whether anchor and positive are not exchangeable.
        ridge: Directions with less than about this share of the variance are disfavoured, since
            they tend to be slow only in one sample. None is 0.001 for wide features, and else 0.
    """

    def __init__(
        self, sample: Tensor, max_features: int, cca: bool = False, ridge: float | None = None
    ) -> None:
        is_wide = sample.shape[1] > max_features
        self.cca = cca
        self.ridge = RIDGE_FOR_WIDE_FEATURES * is_wide if ridge is None else ridge
        self._reduction = principal_directions(sample, max_features) if is_wide else None
        # Accumulate around the sample's mean, so that rounding doesn't cancel the variance.
        self._origin = sample.double().mean(0)
        # What varies less than this is only float32 rounding error.
        floors = 1e-13 * sample.double().square().mean(0)
        self._floors = floors if self._reduction is None else floors @ self._reduction.square()
        self._spreads = self._rows(sample)[:, 1:].abs().mean(0).square()
        width = 1 + len(self._spreads)
        self._sums = self._origin.new_zeros(3, width, width)

    def _rows(self, features: Tensor) -> Tensor:
        """A 1, then the reduced features, so that XᵀX also holds the count and the sums."""
        rows = features.double() - self._origin
        return pad(rows if self._reduction is None else rows @ self._reduction, (1, 0), value=1)

    def update(self, anchor: Tensor, positive: Tensor) -> None:
        """Add the features of pairs, each `[batch, width]`."""
        x, y = self._rows(anchor), self._rows(positive)
        for total, (left, right) in zip(self._sums, [(x, x), (y, y), (x, y)], strict=True):
            total.addmm_(left.T, right)

    def solve(
        self, num_components: int, reduce: Reduce = torch.clone, choice: Choice | None = None
    ) -> Spectrum:
        """With a `choice`, its ridge and width replace those of the constructor."""
        return self._solve(
            self._moments(reduce), num_components, choice or Choice(self.ridge, None)
        )

    def choose(
        self, num_components: int, anchor: Tensor, positive: Tensor, ridges: Sequence[float]
    ) -> Choice:
        """The ridge and width whose solution is nearest to K⁺ on these held-out pairs.

        Functions above a wide gap may get their own. Otherwise the weak ones below it, which
        overfit easily, would force on them a choice that makes their eigenvalues too low.
        """
        moments, full = self._moments(torch.clone), self._sums.shape[1] - 1

        def fit_to_pairs(count: int, choice: Choice) -> float:
            spectrum = self._solve(moments, count, choice)
            values = spectrum.functions(anchor), spectrum.of_positive().functions(positive)
            return round(kernel_fit(spectrum.eigenvalues, *values), 6)  # The first wins a tie.

        def best(count: int) -> Choice:
            halves = (full >> halvings for halvings in range(1, 5))
            widths = [full, *(width for width in halves if width >= count - 1)]
            choices = (Choice(ridge, width) for width in widths for ridge in ridges)
            return max(choices, key=partial(fit_to_pairs, count))

        shared = best(num_components)
        spectrum = self._solve(moments, num_components, shared)
        gaps = -spectrum.eigenvalues[1 : spectrum.num_found].diff()
        if not (gaps > _WIDE_GAP).any():
            return shared
        count = int(gaps.argmax()) + 2
        divided = shared._replace(leading=(count, best(count)))
        return max(shared, divided, key=partial(fit_to_pairs, num_components))

    def _moments(self, reduce: Reduce) -> _Moments:
        sums = require_finite(reduce(self._sums))
        xx, yy, xy = sums / sums[0, 0, 0]
        if self.cca:
            return _Moments(xy, self._side(xx), self._side(yy))
        both = self._side((xx + yy) / 2)
        return _Moments((xy + xy.T) / 2, both, both)

    def _functions(self, moments: _Moments, count: int, choice: Choice) -> tuple[Tensor, ...]:
        """The values after the constant's, and the columns that give each side's functions."""
        xy, *sides = moments
        whites = [side.white[:, : choice.width] for side in sides]
        if choice.leading:
            first = choice.leading[0] - 1
            own = self._functions(moments, *choice.leading)[1:]
            others = self._functions(moments, count, choice._replace(leading=None))[1:]
            whites = [
                _white(torch.cat([leading[:, :first], rest[:, first : count - 1]], 1), side.moments)
                for leading, rest, side in zip(own, others, sides, strict=True)
            ]
        elif choice.ridge:
            trusts = [
                (variances / (variances + choice.ridge * variances.sum())).sqrt()[: choice.width]
                for variances in (side.variances for side in sides)
            ]
            # The ridge only selects a subspace. Solving in it without one keeps λ unbiased.
            _, *vectors = self._diagonalise(
                (whites[0] * trusts[0]).T @ xy @ (whites[1] * trusts[1])
            )
            whites = [
                white @ torch.linalg.qr(trust[:, None] * own[:, : count - 1]).Q
                for white, trust, own in zip(whites, trusts, vectors, strict=True)
            ]
        values, u, v = self._diagonalise(whites[0].T @ xy @ whites[1])
        return values, whites[0] @ u, whites[1] @ v

    def _solve(self, moments: _Moments, num_components: int, choice: Choice) -> Spectrum:
        values, left, right = self._functions(moments, num_components, choice)
        eigenvalues = with_columns(pad(values, (1, 0), value=1), num_components)
        weights, bias = self._on_features(left, num_components)
        signs = steady_signs(weights)
        if not self.cca:
            return Spectrum(eigenvalues, weights * signs, bias * signs)
        right_weights, right_bias = (p * signs for p in self._on_features(right, num_components))
        return Spectrum(eigenvalues, weights * signs, bias * signs, None, right_weights, right_bias)

    def _diagonalise(self, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Descending values, with the anchor's vectors and the positive's."""
        if self.cca:
            u, values, vh = torch.linalg.svd(matrix, full_matrices=False)
            return values, u, vh.T
        values, vectors = torch.linalg.eigh(matrix)
        return values.flip(0), vectors.flip(1), vectors.flip(1)

    def _side(self, moments: Tensor) -> _Side:
        mean = moments[0, 1:]
        covariance, floor = moments[1:, 1:] - mean.outer(mean), float(self._floors.sum())
        # A feature in small units is enlarged, or it would pass for the others' rounding error.
        own = covariance.diagonal()
        least = max(100 * NEGLIGIBLE * float(own.sum()), 10 * floor)
        # A nearly dead unit varies in only a few rows, and a collapsed one far less than its size.
        is_alive = self._spreads > (own / 4).maximum(1e8 * self._floors)
        gains = torch.where(is_alive & (own > 0), least / own, 1).clamp(min=1).sqrt()
        variances, directions = leading_directions(covariance * gains.outer(gains), floor)
        white = gains[:, None] * directions * variances.rsqrt()
        return _Side(moments, variances, torch.cat([-mean[None] @ white, white]))

    def _on_features(self, columns: Tensor, num_components: int) -> tuple[Tensor, Tensor]:
        """`(weights, bias)` for the raw features, with the constant function put first."""
        columns = columns[:, : num_components - 1]
        weights = columns[1:] if self._reduction is None else self._reduction @ columns[1:]
        bias = columns[0] - self._origin @ weights
        return (
            with_columns(pad(weights, (1, 0)), num_components),
            with_columns(pad(bias, (1, 0), value=1), num_components),
        )
