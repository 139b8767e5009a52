"""Choosing a solver, and refusing before training what it could not do."""

from typing import Any

from torch import Tensor

from lightning_atlas.contracts import GridData, HasKernel
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.spectrum.fit import Plan, Solver
from lightning_atlas.limits import require_memory
from lightning_atlas.spectral.kernel_pca import rank_is_at_most_width

_MOST_CELLS_FOR_AUTO = 2048


def automatic_solver(module: Any, data: Any, cca: bool) -> Solver:
    """Kernel PCA where the kernel is meant to be K⁺ itself, and Rayleigh-Ritz elsewhere."""
    if cca or not isinstance(module, HasKernel) or not module.kernel_has_scale:
        return "rayleigh_ritz"
    is_small = isinstance(data, GridData) and _num_cells(data) <= _MOST_CELLS_FOR_AUTO
    return "exact" if is_small else "nystrom"


def check_contracts(plan: Plan, module: Any, data: Any) -> None:
    if plan.features == "kernel_embedding" and not isinstance(module, HasKernel):
        raise InputError(
            f"KernelPCA was asked to use a learned kernel, and {type(module).__name__} has none. "
            'Use solver="rayleigh_ritz" with features="representation".'
        )
    if plan.solver == "exact" and not isinstance(data, GridData):
        raise InputError(
            'solver="exact" needs data that can list all its views, with grid_inputs. '
            'Use solver="nystrom".'
        )


def check_sizes(plan: Plan, module: Any, data: Any, example: Tensor) -> None:
    """`example` holds the features or embeddings of a few inputs."""
    width = example.shape[1]
    if plan.solver == "rayleigh_ritz":
        _require_room(plan, width + 1, f"{width} features and the constant", "use a wider model")
        reduced = f"max_features = {plan.max_features} and the constant"
        _require_room(plan, plan.max_features + 1, reduced, "raise max_features")
        side, cure = min(width, plan.max_features), "Lower max_features."
    else:
        if plan.num_components > width and rank_is_at_most_width(module.kernel, example):
            _require_room(plan, width, f"a kernel of {width} features", "use a wider head")
        if plan.solver == "exact":
            side, cure = _num_cells(data), 'Use solver="nystrom".'
            _require_room(plan, side, f"{side} distinct views", "use a larger grid")
        else:
            side, cure = plan.num_landmarks, "Lower num_landmarks."
            _require_room(plan, side, f"num_landmarks = {side}", "raise num_landmarks")
    pilot_values = min(3 * plan.pilot_pairs, plan.num_pairs) * width
    require_memory(8 * (16 * side**2 + 4 * pilot_values), "KernelPCA", cure)


def _require_room(plan: Plan, most: int, source: str, cure: str) -> None:
    if plan.num_components > most:
        raise InputError(
            f"num_components is {plan.num_components}, but at most {most} can come from {source}. "
            f"Lower num_components, or {cure}."
        )


def _num_cells(data: GridData) -> int:
    return int((data.grid_inputs()[1] > 0).sum())
