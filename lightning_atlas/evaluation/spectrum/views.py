"""Which figures a measured spectrum gets, and the sentence that says how it was measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_atlas.contracts import Split
from lightning_atlas.evaluation.pairs import Slot
from lightning_atlas.evaluation.spectrum.fit import Plan
from lightning_atlas.evaluation.spectrum.scores import HeldOut, Truth
from lightning_atlas.reporting.figures import spectrum as draw
from lightning_atlas.spectral.comparison import cosines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN = 8
_EXTREME_INPUTS = 4
_EXTREME_SHARE = 0.02


@dataclass(frozen=True)
class Result:
    plan: Plan
    split: Split
    learned: HeldOut
    control: HeldOut
    truth: Truth | None


def describe(result: Result) -> str:
    plan, fit = result.plan, result.learned.fit
    how = "exact kernel PCA"
    if plan.solver == "nystrom":
        how = f"Nyström kernel PCA on {fit.num_pairs:,} pairs"
    if plan.solver == "rayleigh_ritz":
        reduced = f", reduced to {plan.max_features:,}" if fit.width > plan.max_features else ""
        form = "Rayleigh-Ritz (CCA)" if plan.cca else "Rayleigh-Ritz"
        how = f"{form} on {fit.num_pairs:,} pairs of {fit.width:,} features{reduced}"
    if fit.scale is not None:
        how += f", scaled by {fit.scale:.3g} to fit Eq. 4"
    sentence = f"{how}; {len(result.learned.anchor):,} held-out pairs."
    if result.truth and (known := len(result.truth.eigenvalues)) < plan.num_components:
        sentence += f" Only the top {known} are known, so error and alignment stop there."
    return sentence


def figures(
    result: Result, history: dict[int, float], data: Any, slots: Iterator[Slot]
) -> dict[str, Callable[[], "Figure"]]:
    """The figures that apply, by name. `slots` are the result's held-out pairs."""
    learned, control, truth = result.learned, result.control, result.truth
    eigenvalues = learned.fit.spectrum.eigenvalues
    found: dict[str, Callable[[], Figure]] = {}
    found["eigenvalues"] = partial(
        draw.eigenvalue_figure,
        eigenvalues,
        (learned.eigenvalues, learned.standard_errors),
        (control.eigenvalues, control.standard_errors),
        truth.eigenvalues if truth else None,
        result.plan.cca,
    )
    signs = torch.ones_like(eigenvalues)
    if truth is not None:
        matrices = [
            cosines(v.beside(truth), truth.functions, truth.p_a) for v in (learned, control)
        ]
        signs[: len(matrices[0])] = torch.where(matrices[0].diagonal() < 0, -1, 1)
        found["alignment_matrix"] = partial(draw.alignment_matrix_figure, *matrices)
        if len(history) > 1:
            found["alignment"] = partial(draw.history_figure, history, len(truth.eigenvalues))

    drawn = slice(1, 1 + _MOST_DRAWN)  # The constant has nothing to show.
    if learned.grid is not None:
        rows = {"Learned": (eigenvalues[drawn], (learned.grid * signs)[:, drawn])}
        if truth is not None:
            rows["True"] = truth.eigenvalues[drawn], truth.functions[:, drawn]
        found["eigenfunctions"] = partial(draw.grid_figure, rows, data.grid_inputs()[1])
    elif (pictures := _extremes(learned.anchor[:, drawn], slots)) is not None:
        found["extremes"] = partial(draw.extremes_figure, pictures, eigenvalues[drawn])
    return found


def _extremes(values: Tensor, slots: Iterator[Slot]) -> Tensor | None:
    """`[functions, 2, pictures, *input shape]`, or None unless the inputs are images or windows.

    For each function's low end and high end: the mean input there, then the most extreme ones.
    """
    anchors = (slot.make().anchor for slot in slots)
    first = next(anchors)
    is_image, is_window = first.ndim == 4 and first.shape[1] in (1, 3), first.ndim == 3
    if not (is_image or is_window) or len(values) < _EXTREME_INPUTS:
        return None
    order = torch.stack([values.T.argsort(), values.T.argsort(descending=True)], dim=1)
    tail = max(round(_EXTREME_SHARE * len(values)), _EXTREME_INPUTS)
    weights = torch.zeros(*order.shape[:2], 1 + _EXTREME_INPUTS, len(values))
    weights[:, :, 0].scatter_(2, order[..., :tail], 1 / tail)
    weights[:, :, 1:].scatter_(3, order[..., :_EXTREME_INPUTS, None], 1)
    pictures, start = torch.zeros(*weights.shape[:3], *first.shape[1:]), 0
    for batch in chain([first], anchors):
        batch_weights = weights[..., start : start + len(batch)]
        pictures += torch.tensordot(batch_weights, batch.cpu().float(), dims=1)
        start += len(batch)
    return pictures
