"""What the report says of a spectrum: its table, how it was fitted, and reasons to doubt it."""

from typing import Any

from torch import Tensor

from lightning_atlas.contracts import Split
from lightning_atlas.evaluation.spectrum.scores import HeldOut, Truth

TOLERANCE = 0.05
"""The error in an eigenvalue that sampling and a well-trained model may still leave."""
_FEWEST_PAIRS = 1000
_FEWEST_PAIRS_A_FEATURE = 10
_FEWEST_HELD_OUT_PAIRS = 100
_LARGEST_NEGATIVE_SHARE = 0.02
_LOWEST_AGREEMENT = 0.9

_USE_RAYLEIGH_RITZ = 'use solver="rayleigh_ritz", which needs no kernel'


def component_table(columns: dict[str, Tensor]) -> list[dict[str, Any]]:
    """A row for each entry of the first column. A shorter column is filled with None."""
    return [
        {"component": i + 1}
        | {name: float(values[i]) if i < len(values) else None for name, values in columns.items()}
        for i in range(len(next(iter(columns.values()))))
    ]


def spectrum_note(held_out: HeldOut, truth: Truth | None) -> str:
    fit, plan = held_out.fit, held_out.fit.plan
    how = "exact kernel PCA"
    if plan.solver == "nystrom":
        how = f"Nyström kernel PCA on {fit.num_pairs:,} pairs"
    if plan.solver == "rayleigh_ritz":
        reduced = f", reduced to {plan.max_features:,}" if fit.width > plan.max_features else ""
        form = "Rayleigh-Ritz (CCA)" if plan.cca else "Rayleigh-Ritz"
        how = f"{form} on {fit.num_pairs:,} pairs of {fit.width:,} features{reduced}"
    if fit.scale is not None:
        how += f", scaled by {fit.scale:.3g} to fit Eq. 4"
    sentence = f"{how}; {len(held_out.anchor):,} held-out pairs."
    if truth and (known := len(truth.eigenvalues)) < plan.num_components:
        sentence += f" Only the top {known} are known, so error and alignment stop there."
    return sentence


def spectrum_doubts(held_out: HeldOut, split: Split, limit: int) -> dict[str, tuple[Split, str]]:
    """For each kind of doubt, its split and its warning. `limit` is `num_held_out_pairs`."""
    fit, plan, fitted = held_out.fit, held_out.fit.plan, held_out.fit.spectrum.eigenvalues
    doubts = {}
    if fit.shape and fit.shape.negative_share > _LARGEST_NEGATIVE_SHARE:
        doubts["indefinite"] = (
            f"The kernel is indefinite: an eigenvalue is −{fit.shape.negative_share:.2f} times the "
            f"largest in size, and only its positive part was used. Train longer, or "
            f"{_USE_RAYLEIGH_RITZ}."
        )
    shortfall = float((held_out.eigenvalues - fitted).mean())
    if fit.shape and fit.shape.constant_diagonal and shortfall > TOLERANCE:
        doubts["capped"] = (
            "The spectrum is capped: K(a, a) is a constant, which fixes the eigenvalues' sum, and "
            f"they lie {shortfall:.2f} under the held-out ones on average. Free the head's norm or "
            f"bias, or {_USE_RAYLEIGH_RITZ}."
        )
    farthest = int((fitted - 0.5).abs().argmax())
    if abs(fitted[farthest] - 0.5) > 0.5 + TOLERANCE:
        cure = f"The kernel is not K⁺. Train longer, or {_USE_RAYLEIGH_RITZ}."
        if plan.solver == "rayleigh_ritz":
            cure = "Lower num_components, or set cca=True if the views are not exchangeable."
        doubts["range"] = (
            f"Eigenvalue {farthest + 1} is {fitted[farthest]:.3f}, outside [0, 1]. {cure}"
        )
    if (found := fit.spectrum.num_found) < plan.num_components:
        doubts["rank"] = (
            f"Only {found} of {plan.num_components} components exist, and the rest are given as 0. "
            "Lower num_components, or check whether the model has collapsed."
        )

    errors = held_out.standard_errors
    more = _more_pairs("num_pairs", plan.num_pairs, fit.num_pairs)
    fewest, cure = _FEWEST_PAIRS, f"{more}."
    if plan.solver == "rayleigh_ritz":
        fewest = max(fewest, _FEWEST_PAIRS_A_FEATURE * min(fit.width, plan.max_features))
        cure = f"{more}. Or lower max_features (now {plan.max_features:,}), or set a larger ridge."
    excess = fitted - held_out.eigenvalues
    error_of_excess = errors * (1 + len(held_out.anchor) / fit.num_pairs) ** 0.5
    is_overfitted = (excess > 2 * TOLERANCE) & (excess > 3 * error_of_excess)
    if fit.num_pairs < fewest and (plan.solver != "exact" or fit.scale is not None):
        doubts["pairs"] = f"Too few pairs: {fit.num_pairs:,}, where {fewest:,} are needed. {cure}"
    elif plan.solver == "rayleigh_ritz" and is_overfitted.any():
        worst = int((excess * is_overfitted).argmax())
        doubts["overfitted"] = (
            f"Too few pairs: eigenvalue {worst + 1} is {excess[worst]:.2f} lower on held-out pairs "
            f"than on the {fit.num_pairs:,} it was fitted to. {cure} If the held-out pairs are of "
            "other subjects or episodes, this may instead be how those differ."
        )
    if len(held_out.anchor) < _FEWEST_HELD_OUT_PAIRS or errors.max() > TOLERANCE:
        more = _more_pairs("num_held_out_pairs", limit, len(held_out.anchor))
        doubts["held-out pairs"] = (
            f"Too few pairs are held out: {len(held_out.anchor):,} leave a standard error of up to "
            f"{errors.max():.2g}. {more}. Or lower num_components (now {plan.num_components})."
        )
    if fit.gap_cut and (agreement := held_out.agreement(fit.gap_cut)) < _LOWEST_AGREEMENT:
        doubts["agreement"] = (
            f"Two estimates from disjoint data align at only {agreement:.2f} on the top "
            f"{fit.gap_cut}, so these functions depend on the sample. {cure}"
        )
    of_held_out = ("capped", "overfitted", "held-out pairs")
    return {kind: (split if kind in of_held_out else "train", t) for kind, t in doubts.items()}


def _more_pairs(argument: str, limit: int, used: int) -> str:
    if used < limit:
        return (
            f"Give more data: KernelPCA's `{argument}` (now {limit:,}) already takes all there is"
        )
    return f"Raise KernelPCA's `{argument}` (now {limit:,}), for example to {4 * limit}"
