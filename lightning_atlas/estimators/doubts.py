"""Reasons not to trust fitted eigenvalues as they stand."""

from collections.abc import Iterator

import torch

from lightning_atlas.estimators.basis import Fit, error_of_mean
from lightning_atlas.estimators.pairs import Pairs

_TOLERANCE = 0.02
_LARGEST_ERROR = 0.05
_FEWEST_VALIDATION_PAIRS = 100
_CLEARLY_NEGATIVE = -0.05
_CLEARLY_DIRECTED = 0.1
_FEWEST_TRIPLES, _MOST_TRIPLES = 500, 8192


def spectrum_doubts(
    fit: Fit, cca: bool, validation_pairs: Pairs, has_settled: bool
) -> Iterator[str]:
    """A warning for each. Indices are those of `eigenvalues_`."""
    eigenvalues, validation = fit.spectrum.eigenvalues, fit.validation
    errors = validation.standard_errors
    if not has_settled:
        yield (
            "The validation score was still rising at the last step, so eigenvalues_ may be too "
            "low. Raise max_steps."
        )
    if (found := fit.spectrum.num_found) < len(eigenvalues):
        yield (
            f"Only {found} of {len(eigenvalues)} components exist, and the rest are given as 0. "
            "Lower n_components, or check that the data varies."
        )
    if _has_too_few(fit, count := len(validation_pairs)):
        yield (
            f"Too few pairs: {count:,} for validation cannot show whether eigenvalues_ "
            "is overfitted. Give more data, or lower n_components."
        )
    if (excess := _clear_excess(fit)).any():
        worst = int(excess.argmax())
        yield (
            f"eigenvalues_[{worst}] may be overfitted: it is {eigenvalues[worst]:.3f}, and "
            f"{validation.eigenvalues[worst]:.3f} ± {errors[worst]:.3f} on the validation pairs. "
            "Report `score` on other data, give more data, or lower n_components."
        )
    directed = fit.directed_validation
    gain = directed.eigenvalues - validation.eigenvalues
    is_directed = (gain > _CLEARLY_DIRECTED) & (gain > 3 * errors.hypot(directed.standard_errors))
    is_directed &= validation_pairs.windows.length == 1  # Windows always have a direction.
    if not cca and (is_directed.any() or eigenvalues.min() < _CLEARLY_NEGATIVE):
        yield (
            "The data cycles or alternates: time has a direction in it, or it has negative "
            "eigenvalues. eigenvalues_ is that of the process averaged with its reversal, and "
            "leaves such structure out. Set cca=True to find it."
        )


def may_memorise(fit: Fit, validation_pairs: int) -> bool:
    return _has_too_few(fit, validation_pairs) or bool(_clear_excess(fit).any())


def _has_too_few(fit: Fit, validation_pairs: int) -> bool:
    is_rough = bool(fit.validation.standard_errors.max() > _LARGEST_ERROR)
    return validation_pairs < _FEWEST_VALIDATION_PAIRS or is_rough


def _clear_excess(fit: Fit) -> torch.Tensor:
    """How far each eigenvalue lies above its validation value, or 0 if that may be chance."""
    excess = fit.spectrum.eigenvalues - fit.validation.eigenvalues
    return excess * ((excess > _TOLERANCE) & (excess > 2.5 * fit.validation.standard_errors))


def memory_doubts(fit: Fit, pairs: Pairs) -> Iterator[str]:
    """The Chapman-Kolmogorov test: over two lags, an eigenfunction's correlation is λ².

    An error that has no memory scales the correlations over one lag and two alike. Their ratio is
    then the eigenvalue without the error, and exceeds λ.
    """
    firsts = pairs[torch.isin(pairs.starts + pairs.offset, pairs.starts)]
    if len(firsts) < _FEWEST_TRIPLES:
        return
    triples = firsts.at_most(_MOST_TRIPLES).starts + pairs.offset * torch.arange(3)[:, None]
    starts, places = triples.unique(return_inverse=True)
    before, now, after = fit.functions(pairs.windows, starts)[places]
    eigenvalues = fit.spectrum.eigenvalues
    products = (before - eigenvalues * now) * (after - eigenvalues * now)
    excess = products.mean(0)  # The correlation over two lags, less λ².
    is_low = excess > (_TOLERANCE * eigenvalues).maximum(2.5 * error_of_mean(products))
    if (is_low := is_low & (eigenvalues > 0)).any():
        worst = int((excess * is_low).argmax())
        square = eigenvalues[worst] ** 2
        yield (
            f"eigenvalues_[{worst}] and its timescale may be too low: over twice the lag its "
            f"function has a correlation of {square + excess[worst]:.3f}, where an eigenfunction "
            f"would have {square:.3f}. If one window shows the whole state, give more data or "
            "another encoder. If it is noisy or shows only a part, raise window and lag."
        )
