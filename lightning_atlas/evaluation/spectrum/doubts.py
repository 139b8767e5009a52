"""Reasons to distrust a basis that was fitted and scored on one data set."""

from collections.abc import Iterator

from lightning_atlas.evaluation.spectrum.plan import Plan
from lightning_atlas.evaluation.spectrum.scores import HeldOut

_TOLERANCE = 0.05
"""The error in an eigenvalue that sampling and a well-trained model may still leave."""
_FEWEST_HELD_OUT_PAIRS = 100
_LARGEST_NEGATIVE_SHARE = 0.02
_USE_RAYLEIGH_RITZ = 'use solver="rayleigh_ritz", which needs no kernel'


def note_on_other_groups(held_out: HeldOut) -> list[str]:
    """Where whole groups are held out, lower eigenvalues are a finding that no more pairs cure."""
    note = (
        f"The eigenvalues are {_excess(held_out):.2f} lower on the held-out groups, on average, so "
        "the functions partly describe the training groups. Quote the held-out ones."
    )
    return [note] if _excess(held_out) > 2 * _TOLERANCE else []


def spectrum_doubts(held_out: HeldOut, plan: Plan, has_other_groups: bool) -> Iterator[str]:
    basis, fitted, excess = held_out.basis, held_out.basis.spectrum.eigenvalues, _excess(held_out)
    if basis.shape and basis.shape.negative_share > _LARGEST_NEGATIVE_SHARE:
        yield (
            f"The kernel is indefinite: an eigenvalue is −{basis.shape.negative_share:.2f} times "
            f"the largest in size, and only its positive part was used. Train longer, or "
            f"{_USE_RAYLEIGH_RITZ}."
        )
    if basis.shape and basis.shape.constant_diagonal and -excess > _TOLERANCE:
        yield (
            "The spectrum is capped: K(a, a) is a constant, which fixes the eigenvalues' sum, and "
            f"they lie {-excess:.2f} under the held-out ones on average. Free the head's norm or "
            f"bias, or {_USE_RAYLEIGH_RITZ}."
        )
    if basis.shape and fitted.max() > 1 + _TOLERANCE:
        yield (
            f"Eigenvalue 1 is {fitted.max():.3f}, outside [0, 1]. The kernel is not K⁺. Train "
            f"longer, or {_USE_RAYLEIGH_RITZ}."
        )
    if (found := basis.spectrum.num_found) < plan.num_components:
        yield (
            f"Only {found} of {plan.num_components} components exist, and the rest are given as 0. "
            "Lower num_components, or check whether the model has collapsed."
        )
    error = held_out.error_of_mean() * (1 + len(held_out.anchor) / basis.num_pairs) ** 0.5
    is_overfitted = not has_other_groups and excess > max(2 * _TOLERANCE, 3 * error)
    if len(held_out.anchor) < _FEWEST_HELD_OUT_PAIRS:
        cure = _more_pairs("num_held_out_pairs", plan.num_held_out_pairs, len(held_out.anchor))
        yield f"Only {len(held_out.anchor)} pairs are held out, so the scores are rough. {cure}"
    elif plan.solver == "rayleigh_ritz" and is_overfitted:
        yield (
            f"Too few pairs: the eigenvalues are {excess:.2f} lower on held-out pairs than on the "
            f"{basis.num_pairs:,} that they were fitted to, on average. Quote the held-out ones. "
            f"{_more_pairs('num_pairs', plan.num_pairs, basis.num_pairs)}"
        )


def _excess(held_out: HeldOut) -> float:
    return float((held_out.basis.spectrum.eigenvalues - held_out.eigenvalues)[1:].mean())


def _more_pairs(argument: str, limit: int, used: int) -> str:
    if used < limit:
        return f"Give more data: KernelPCA's `{argument}` already takes all there is."
    return f"Raise KernelPCA's `{argument}` (now {limit:,}), for example to {4 * limit}."
