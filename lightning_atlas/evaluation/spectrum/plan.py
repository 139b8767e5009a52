"""Which solver KernelPCA uses on which features, and the checks of that before training."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from lightning_atlas.contracts import GridData, HasKernel
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.eigenbasis import Features, kernel_of
from lightning_atlas.evaluation.readers import READERS
from lightning_atlas.evaluation.view import View
from lightning_atlas.limits import require_memory
from lightning_atlas.spectral.kernel_pca import rank_is_at_most_width

Solver = Literal["exact", "nystrom", "rayleigh_ritz"]

_MOST_CELLS_FOR_AUTO = 2048


@dataclass(frozen=True)
class Plan:
    """`KernelPCA`'s arguments, with "auto" and the other open choices resolved."""

    solver: Solver
    features: Features
    cca: bool
    num_components: int
    num_pairs: int
    num_held_out_pairs: int
    num_landmarks: int
    max_features: int
    ridge: float | None

    def check_contracts(self, module: Any, data: Any) -> None:
        if self.features == "kernel_embedding" and not isinstance(module, HasKernel):
            raise InputError(
                f"KernelPCA was asked to use a learned kernel, and {type(module).__name__} has "
                'none. Use solver="rayleigh_ritz" with features="representation".'
            )
        if self.solver == "exact" and not isinstance(data, GridData):
            raise InputError(
                'solver="exact" needs data that can list all its views, with grid_inputs. '
                'Use solver="nystrom".'
            )

    def for_data(self, data: Any) -> "Plan":
        """Other data than the run's need not be on a grid."""
        is_off_grid = self.solver == "exact" and not isinstance(data, GridData)
        return replace(self, solver="nystrom") if is_off_grid else self

    def check_sizes(self, view: View) -> None:
        example = view.subject.encoder(READERS[self.features])(view.data.example())
        width = example.shape[1]
        if self.solver == "rayleigh_ritz":
            self._check_rank(width + 1, f"{width} features and the constant", "use a wider model")
            reduced = f"max_features = {self.max_features} and the constant"
            self._check_rank(self.max_features + 1, reduced, "raise max_features")
            side, cure = min(width, self.max_features), "Lower max_features."
            width = min(width, 3 * side)
        else:
            kernel = kernel_of(view.module, view.subject.device)
            like = example.to(view.maths_device)
            if self.num_components > width and rank_is_at_most_width(kernel, like):
                self._check_rank(width, f"a kernel of {width} features", "use a wider head")
            if self.solver == "exact":
                side, cure = _num_cells(view.data.datamodule), 'Use solver="nystrom".'
                self._check_rank(side, f"{side} distinct views", "use a larger grid")
            else:
                side, cure = self.num_landmarks, "Lower num_landmarks."
                self._check_rank(side, f"num_landmarks = {side}", "raise num_landmarks")
        require_memory(8 * 16 * side**2, "KernelPCA", cure)
        require_memory(16 * self.num_pairs * width, "KernelPCA", "Lower num_pairs.")

    def _check_rank(self, most: int, source: str, cure: str) -> None:
        if self.num_components > most:
            raise InputError(
                f"num_components is {self.num_components}, but at most {most} can come from "
                f"{source}. Lower num_components, or {cure}."
            )


def automatic_solver(module: Any, data: Any, cca: bool) -> Solver:
    """Kernel PCA where the kernel is meant to be K⁺ itself, and Rayleigh-Ritz elsewhere."""
    if cca or not isinstance(module, HasKernel) or not module.kernel_has_scale:
        return "rayleigh_ritz"
    is_small = isinstance(data, GridData) and _num_cells(data) <= _MOST_CELLS_FOR_AUTO
    return "exact" if is_small else "nystrom"


def _num_cells(data: GridData) -> int:
    return int((data.grid_inputs()[1] > 0).sum())
