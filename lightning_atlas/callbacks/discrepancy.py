"""Checking recovered eigenfunctions against Eq. 4 on held-out pairs."""

from functools import partial
from typing import NamedTuple

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from lightning_atlas.callbacks.base import Metrics, Subject
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.contracts import Split
from lightning_atlas.errors import InputError, did_you_mean
from lightning_atlas.evaluation.end_of_run import ConcludingMeasurement
from lightning_atlas.evaluation.measurement import callbacks_of
from lightning_atlas.evaluation.spectrum.findings import component_table
from lightning_atlas.evaluation.spectrum.plan import Plan
from lightning_atlas.evaluation.spectrum.scores import HeldOut
from lightning_atlas.reporting.figures.spectrum import discrepancy_figure
from lightning_atlas.spectral.discrepancy import discrepancies, standard_errors

_LARGEST_RESIDUAL = 0.2


class _Sides(NamedTuple):
    """Both sides of Eq. 4, each `[components]`."""

    predicted: Tensor
    measured: Tensor
    standard_error: Tensor

    @classmethod
    def of(cls, held_out: HeldOut) -> "_Sides":
        views = held_out.anchor, held_out.positive
        found = slice(max(held_out.fit.spectrum.num_found, 1))
        return cls(
            (2 - 2 * held_out.fit.spectrum.eigenvalues)[found],
            discrepancies(*views)[found],
            standard_errors(discrepancies, *views)[found],
        )

    @property
    def residuals(self) -> Tensor:
        return (self.measured - self.predicted).abs()


class Discrepancy(ConcludingMeasurement):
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

    def __init__(self, spectrum: str | None = None, name: str = "discrepancy") -> None:
        super().__init__(name)
        self.spectrum = spectrum

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "predict":
            self._source(trainer)

    def measure(self, subject: Subject, split: Split) -> Metrics:
        source = self._source(subject.trainer)
        if source.pairs.lacks(split):  # KernelPCA warns of the missing loader.
            return {}
        learned = _Sides.of(source.held_out(subject, split))
        control = self.control(subject, split, lambda m: _Sides.of(source.held_out(m, split)))
        blank = _Sides(*(torch.full_like(side, torch.nan) for side in control))
        shown = control if self.has_control(subject, split) else blank
        self._result_cache["to draw"] = learned, shown
        self.findings.tables[self.name] = component_table(learned._asdict())
        self.conclude_later(_doubts(learned, source.plan, split))
        return {
            f"{self.name}/max_residual": float(learned.residuals.max()),
            f"untrained/{self.name}/max_residual": float(control.residuals.max()),
        }

    def draw_figures(self, trainer: Trainer) -> None:
        learned, control = self._result_cache["to draw"]
        cca = self._source(trainer).plan.cca
        self.draw(trainer, self.name, partial(discrepancy_figure, learned, control, cca))

    def _source(self, trainer: Trainer) -> KernelPCA:
        by_name = {other.name: other for other in callbacks_of(trainer, KernelPCA)}
        if not by_name:
            raise InputError("Discrepancy checks a KernelPCA's basis. Add one to the callbacks.")
        if self.spectrum is None:
            return next(iter(by_name.values()))
        if self.spectrum not in by_name:
            hint = did_you_mean(self.spectrum, by_name)
            raise InputError(f"No KernelPCA is named {self.spectrum!r}. {hint}")
        return by_name[self.spectrum]


def _doubts(sides: _Sides, plan: Plan, split: Split) -> dict[str, tuple[Split, str]]:
    fails = (sides.residuals > _LARGEST_RESIDUAL) & (sides.residuals > 3 * sides.standard_error)
    if not fails.any():
        return {}
    worst = int((sides.residuals * fails).argmax())
    cure = 'The kernel is not K⁺. Train longer, or give KernelPCA solver="rayleigh_ritz".'
    if plan.solver == "rayleigh_ritz":
        cure = (
            f"Lower KernelPCA's `max_features` (now {plan.max_features:,}), or fit on more pairs: "
            f"as many as the data has, up to its `num_pairs` (now {plan.num_pairs:,})."
        )
    message = (
        f"Function {worst + 1} has a held-out discrepancy of {sides.measured[worst]:.2f}, where "
        f"its eigenvalue predicts {sides.predicted[worst]:.2f}. {cure}"
    )
    return {"residual": (split, message)}
