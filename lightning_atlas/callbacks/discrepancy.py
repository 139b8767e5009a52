"""Checking recovered eigenfunctions against Eq. 4 on held-out pairs."""

from functools import partial
from typing import NamedTuple

from lightning import LightningModule, Trainer
from torch import Tensor

from lightning_atlas.callbacks.base.measurement import Metrics
from lightning_atlas.callbacks.base.of_views import ViewMeasurement
from lightning_atlas.callbacks.base.outcome import Drawing, Outcome
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError, did_you_mean
from lightning_atlas.evaluation.spectrum.fit import Basis
from lightning_atlas.evaluation.spectrum.scores import component_table
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.evaluation.view import View
from lightning_atlas.reporting.figures.spectrum import discrepancy_figure
from lightning_atlas.results import Score
from lightning_atlas.spectral.discrepancy import discrepancies, standard_errors

_LARGEST_RESIDUAL = 0.2
_MEANING = "The largest gap between a function's discrepancy and 2 − 2λ."
_CAPTION = (
    "How much each function changes within a held-out pair, against what its eigenvalue predicts."
)


class _Sides(NamedTuple):
    """Both sides of Eq. 4, each `[components]`."""

    predicted: Tensor
    measured: Tensor
    standard_error: Tensor


class Discrepancy(ViewMeasurement):
    """Checks E[(f_i(a₁) − f_i(a₂))²] = 2 − 2λ_i on held-out pairs, for a `KernelPCA`'s basis.

    That is Eq. 4 of Johnson, El Hanchi and Maddison (2023). Under CCA it checks
    E[(f_i(a₁) − g_i(a₂))²] = 2 − 2σ_i. It logs the largest difference between the two sides as
    `<name>/max_residual`, and the control's as `untrained/<name>/max_residual`.

    For kernel PCA, a small residual shows that the kernel is close to K⁺. Rayleigh-Ritz meets the
    equation on its training pairs whatever the model, so there it shows only a lack of overfitting.

    Args:
        spectrum: The `name` of the KernelPCA whose basis and pairs to use. None is the first.
        name: The prefix of its metrics, and the name of its figure and table.
    """

    name: str

    def __init__(self, spectrum: str | None = None, name: str = "discrepancy") -> None:
        super().__init__(name)
        self.spectrum = spectrum

    def splits(self, trainer: Trainer) -> Splits:
        return Splits(None)  # Those of the KernelPCA, which may not be set up yet.

    def prepare(self, trainer: Trainer, module: LightningModule) -> None:
        by_name = {other.name: other for other in callbacks_of(trainer, KernelPCA)}
        if not by_name:
            raise InputError("Discrepancy checks a KernelPCA's basis. Add one to the callbacks.")
        if self.name in by_name:
            raise InputError(f"Two callbacks are named {self.name!r}. Give one another `name`.")
        if self.spectrum is not None and self.spectrum not in by_name:
            hint = did_you_mean(self.spectrum, by_name)
            raise InputError(f"No KernelPCA is named {self.spectrum!r}. {hint}")
        self._source = by_name[self.spectrum or next(iter(by_name))]

    def measure(self, subject: Subject, split: Split) -> Metrics:
        self.data = self._source.data
        return super().measure(subject, split) if self.data.has(split) else {}

    def assess(self, view: View, split: Split) -> Outcome:
        return self._source.fits(view).scored(lambda basis: self._score(basis, view, split))

    def _score(self, basis: Basis, view: View, split: Split) -> Outcome:
        held_out = self._source.held_out(basis, view, split)
        found = max(basis.spectrum.num_found, 1)
        values = held_out.anchor[:, :found], held_out.positive[:, :found]
        predicted, measured = 2 - 2 * basis.spectrum.eigenvalues[:found], discrepancies(*values)
        sides = _Sides(predicted, measured, standard_errors(discrepancies, *values))
        residuals = (measured - predicted).abs()
        figure = partial(discrepancy_figure, cca=basis.is_cca)
        outcome = Outcome(
            {f"{self.name}/max_residual": Score(float(residuals.max()), _MEANING, False, 70)},
            {self.name: component_table(sides._asdict())},
            drawings={self.name: Drawing(figure, sides, _CAPTION)},
        )
        # KernelPCA itself says when Rayleigh-Ritz overfits.
        fails = (residuals > _LARGEST_RESIDUAL) & (residuals > 3 * sides.standard_error)
        if basis.shape is not None and fails.any():
            worst = int((residuals * fails).argmax())
            outcome.warnings.append(
                f"{self.name}: Function {worst + 1} has a held-out discrepancy of "
                f"{measured[worst]:.2f}, where its eigenvalue predicts {predicted[worst]:.2f}. The "
                'kernel is not K⁺. Train longer, or give KernelPCA solver="rayleigh_ritz".'
            )
        return outcome
