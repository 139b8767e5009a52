"""A basis's implied timescales, and those of the same features at longer lags."""

from collections.abc import Sequence

from scipy.special import stdtrit

from lightning_atlas.contracts import Split
from lightning_atlas.evaluation.spectrum.fit import Basis, fit_basis
from lightning_atlas.evaluation.spectrum.plan import Plan
from lightning_atlas.evaluation.spectrum.scores import HeldOut
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.view import View
from lightning_atlas.results import Row
from lightning_atlas.spectral.discrepancy import NUM_BLOCKS
from lightning_atlas.spectral.timescales import timescale_rows

_ERRORS_IN_A_MARGIN = stdtrit(NUM_BLOCKS - 1, 0.975)


def timescales_by_lag(
    basis: Basis, view: View, split: Split, plan: Plan, multiples: Sequence[int]
) -> list[Row]:
    """At the data's lag, and solved anew at each of its `multiples` that the splits have room for.

    The intervals come from leaving out blocks of the training pairs.
    """
    data, count = view.data.datamodule, plan.num_held_out_pairs
    (lag, unit), rows = data.lag_with_unit(), []
    for multiple in sorted({1, *multiples}):
        if multiple > 1:
            if (further := data.at_lag_multiple(multiple)) is None:
                break
            view = View(view.subject, Splits(further))
            basis = fit_basis(view, plan)
        fitted, held_out = (HeldOut.of(basis, view, part, count) for part in ("train", split))
        margins = _ERRORS_IN_A_MARGIN * fitted.standard_errors
        eigenvalues = basis.spectrum.eigenvalues[: basis.spectrum.num_found]
        found = timescale_rows(
            eigenvalues, margins[: len(eigenvalues)], held_out.eigenvalues, multiple * lag
        )
        rows += [row | {"multiple": multiple, "unit": unit} for row in found]
    return rows
