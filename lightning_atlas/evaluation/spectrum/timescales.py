"""A basis's implied timescales, and those of the same features at longer lags."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lightning_atlas.contracts import Split
from lightning_atlas.evaluation.spectrum.fit import Basis, fit_basis, held_out_pairs, values_of
from lightning_atlas.evaluation.spectrum.plan import Plan
from lightning_atlas.evaluation.spectrum.scores import HeldOut
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.view import View
from lightning_atlas.results import Row
from lightning_atlas.spectral.timescales import confirmed, decay_factors, timescale_rows


def timescales_by_lag(
    basis: Basis, view: View, split: Split, plan: Plan, multiples: Sequence[int]
) -> list[Row]:
    """At the data's lag, and solved anew at each of its `multiples` that the splits have room for.

    They always come from CCA: a learned kernel knows only the lag that it was trained at, and a
    function that serves both views mixes a window's start with its end.
    """
    data, plan = view.data.datamodule, replace(plan, solver="rayleigh_ritz", cca=True)
    (lag, unit), rows = data.lag_with_unit(), []
    for multiple in sorted(own for own in {1, *multiples} if own >= data.lags_in_window()):
        if multiple > 1:
            if (further := data.at_lag_multiple(multiple)) is None:
                break
            view = View(view.subject, Splits(further))
        if multiple > 1 or not basis.is_cca:
            basis = fit_basis(view, plan)
        validation = HeldOut.of(basis, view, "val", plan.num_held_out_pairs)
        kept = confirmed(validation.eigenvalues, validation.standard_errors)
        factors = decay_factors(
            _at_both_views(basis, view, "train", plan.num_pairs)[..., kept],
            _at_both_views(basis, view, split, plan.num_held_out_pairs)[..., kept],
        )
        found = timescale_rows(*factors, multiple * lag)
        rows += [row | {"multiple": multiple, "unit": unit} for row in found]
    return rows


def _at_both_views(basis: Basis, view: View, split: Split, count: int) -> Tensor:
    read, spectrum = basis.cheapest
    views = held_out_pairs(view, split, count, read)[:2]
    return torch.stack([values_of(spectrum, own, view) for own in views])
