"""Reasons not to trust fitted eigenvalues as they stand."""

from collections.abc import Iterator

from lightning_atlas.estimators.basis import Fit

_TOLERANCE = 0.02
_LARGEST_ERROR = 0.05
_FEWEST_VALIDATION_PAIRS = 100
_CLEARLY_NEGATIVE = -0.05
_CLEARLY_DIRECTED = 0.1


def spectrum_doubts(fit: Fit, cca: bool, validation_pairs: int, has_settled: bool) -> Iterator[str]:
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
    if validation_pairs < _FEWEST_VALIDATION_PAIRS or errors.max() > _LARGEST_ERROR:
        yield (
            f"Too few pairs: {validation_pairs:,} for validation cannot show whether eigenvalues_ "
            "is overfitted. Give more data, or lower n_components."
        )
    excess = eigenvalues - validation.eigenvalues
    is_overfitted = (excess > _TOLERANCE) & (excess > 2.5 * errors)
    if is_overfitted.any():
        worst = int((excess * is_overfitted).argmax())
        yield (
            f"eigenvalues_[{worst}] may be overfitted: it is {eigenvalues[worst]:.3f}, and "
            f"{validation.eigenvalues[worst]:.3f} ± {errors[worst]:.3f} on the validation pairs. "
            "Report validation_eigenvalues_, give more data, or lower n_components."
        )
    directed = fit.directed_validation
    gain = directed.eigenvalues - validation.eigenvalues
    is_directed = (gain > _CLEARLY_DIRECTED) & (gain > 3 * errors.hypot(directed.standard_errors))
    if not cca and (is_directed.any() or eigenvalues.min() < _CLEARLY_NEGATIVE):
        yield (
            "The data cycles or alternates: time has a direction in it, or it has negative "
            "eigenvalues. eigenvalues_ is that of the process averaged with its reversal, and "
            "leaves such structure out. Set cca=True to find it."
        )
