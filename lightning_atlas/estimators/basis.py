"""The eigenfunctions within a model's features, and their eigenvalues on other pairs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

from lightning_atlas.estimators.pairs import Pairs, Split, Windows
from lightning_atlas.methods.base import PairMethod
from lightning_atlas.precision import without_autocast, without_tf32
from lightning_atlas.spectral.rayleigh_ritz import RayleighRitz
from lightning_atlas.spectral.spectrum import Spectrum, leading_directions
from lightning_atlas.spectral.timescales import confirmed, decay_factors

NORMAL_95 = 1.96
_MAX_FEATURES = 256
_RIDGES = 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6
_PAIRS_AT_ONCE = 4096
_INPUT_VALUES_AT_ONCE = 2**17
_ROWS_AT_ONCE, _IMAGES_AT_ONCE = 512, 16
_ERROR_BLOCKS = 50
_MOST_DECAY_PAIRS = 50_000


@torch.no_grad()
def features(model: PairMethod, windows: Windows, starts: Tensor) -> Tensor:
    """`[len(starts), width]`, on the CPU."""
    shape, size = windows.shape, _IMAGES_AT_ONCE
    if len(shape) < 3:
        size = min(_INPUT_VALUES_AT_ONCE // prod(shape) + 1, _ROWS_AT_ONCE)
    # Rounding depends on the batch's size. With one size, a row's features depend on it alone.
    padded = torch.cat([starts, starts[-1:].expand(-len(starts) % size)])
    model.eval()
    with without_tf32(), without_autocast(model.device):
        batches = [model(windows[batch].to(model.device)).cpu() for batch in padded.split(size)]
    return torch.cat(batches)[: len(starts)]


def pair_features(model: PairMethod, pairs: Pairs) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of the anchors' and the positives' features. A window in both is encoded once."""
    for starts in pairs.starts.split(_PAIRS_AT_ONCE) if len(pairs) else ():
        distinct, places = torch.stack([starts, starts + pairs.offset]).unique(return_inverse=True)
        anchor, positive = features(model, pairs.windows, distinct)[places]
        yield anchor, positive


@dataclass(frozen=True)
class HeldOut:
    """How slow fixed functions are on pairs that they were not fitted to."""

    eigenvalues: Tensor
    influences: Tensor
    """`[pairs, functions]`: the mean of each column varies from sample to sample as λ does."""

    @classmethod
    def of(cls, spectrum: Spectrum, batches: Iterable[tuple[Tensor, Tensor]]) -> "HeldOut":
        """E[f_i(anchor) g_i(positive)], once the functions are orthonormal on these pairs.

        Nothing is turned towards what is slow here, so a function that is noise scores 0 on
        average. Neither does a function gain by its scale, or by repeating another.
        """
        later = spectrum.of_positive()
        values = [(spectrum.functions(x)[:, 1:], later.functions(y)[:, 1:]) for x, y in batches]
        f, g = (torch.cat(view) for view in zip(*values, strict=True))
        if later is spectrum:
            f, g = _orthonormal(torch.cat([f, g])).chunk(2)
        else:
            f, g = _orthonormal(f), _orthonormal(g)
        eigenvalues = (f * g).mean(0)
        return cls(pad(eigenvalues, (1, 0), value=1), pad(f * (g - eigenvalues * f), (1, 0)))

    @cached_property
    def standard_errors(self) -> Tensor:
        return error_of_mean(self.influences)

    @property
    def score(self) -> float:
        return float(self.eigenvalues.sum())

    def beats(self, other: "HeldOut") -> bool:
        """Whether the gain in score over `other`, on the same pairs, is outside a 95% interval."""
        error = error_of_mean((self.influences - other.influences).sum(1))
        return self.score - other.score > NORMAL_95 * float(error)


def error_of_mean(values: Tensor) -> Tensor:
    """For each column. Neighbouring rows are not independent, so whole blocks count as samples."""
    blocks = (values - values.mean(0)).tensor_split(_ERROR_BLOCKS)
    return torch.stack([block.sum(0) for block in blocks]).norm(dim=0) / len(values)


def _orthonormal(values: Tensor) -> Tensor:
    """The uncorrelated columns of mean 0 and variance 1 that are nearest to these."""
    centred = values - values.mean(0)
    variances, directions = leading_directions(centred.T @ centred / len(values), floor=1e-12)
    return centred @ (directions * variances.rsqrt()) @ directions.T


class Solver:
    """Rayleigh-Ritz on the training pairs, with the ridge that does best on the validation ones."""

    def __init__(self, model: PairMethod, training: Pairs, validation: Pairs, count: int) -> None:
        self._model, self._count = model, count
        sample = features(model, training.windows, training.at_most(1024).starts)
        self._moments = RayleighRitz(sample, max(_MAX_FEATURES, count))
        self.add(training)
        self._validation = list(pair_features(model, validation))

    def add(self, pairs: Pairs) -> None:
        for anchor, positive in pair_features(self._model, pairs):
            self._moments.update(anchor, positive)

    def solve(self, cca: bool, ridge: float) -> Spectrum:
        self._moments.cca, self._moments.ridge = cca, ridge
        return self._moments.solve(self._count)

    def validate(self, cca: bool, ridge: float) -> HeldOut:
        return HeldOut.of(self.solve(cca, ridge), self._validation)

    def best_ridge(self, cca: bool) -> float:
        return max(_RIDGES, key=lambda ridge: self.validate(cca, ridge).score)


@dataclass(frozen=True)
class Fit:
    """A model with its eigenfunctions, which are solved for on all pairs."""

    model: PairMethod
    spectrum: Spectrum
    validation: HeldOut
    """For the functions of the training pairs alone."""
    directed_validation: HeldOut
    """The same under CCA."""
    standard_errors: Tensor
    """Those of `spectrum`'s eigenvalues."""
    directed: Spectrum
    """The training pairs' solution under CCA."""

    @classmethod
    def of(cls, model: PairMethod, split: Split, n_components: int, cca: bool) -> "Fit":
        solver = Solver(model, split.training, split.validation, n_components)
        ridge = solver.best_ridge(cca)
        validations = solver.validate(cca, ridge), solver.validate(True, ridge)
        directed = solver.solve(True, ridge)
        solver.add(split.validation)
        solver.add(split.between)
        errors = (
            validations[0].standard_errors * (len(split.validation) / sum(map(len, split))) ** 0.5
        )
        return cls(model.cpu(), solver.solve(cca, ridge), *validations, errors, directed)

    def functions(self, windows: Windows, starts: Tensor) -> Tensor:
        chunks = (features(self.model, windows, chunk) for chunk in starts.split(_PAIRS_AT_ONCE))
        return torch.cat([self.spectrum.functions(chunk) for chunk in chunks])

    def decay_factors(self, split: Split) -> tuple[Tensor, ...]:
        """As `spectral.timescales.decay_factors`, with NaN for the components that are noise."""
        validation = self.directed_validation
        kept = confirmed(validation.eigenvalues, validation.standard_errors)

        def at_both_views(pairs: Pairs) -> Tensor:
            batches = pair_features(self.model, pairs.at_most(_MOST_DECAY_PAIRS))
            values = [torch.stack([*map(self.directed.functions, views)]) for views in batches]
            return torch.cat(values, dim=1)[..., kept]

        found = decay_factors(at_both_views(split.training), at_both_views(split.validation))
        missing = len(validation.eigenvalues) - 1 - len(kept)
        return tuple(pad(values, (0, missing), value=torch.nan) for values in found)

    def score(self, pairs: Pairs) -> float:
        return HeldOut.of(self.spectrum, pair_features(self.model, pairs)).score
