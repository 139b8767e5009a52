"""Choosing the figures of a measured spectrum, and preparing what each one draws."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_atlas.evaluation.pairs import LazyBatch
from lightning_atlas.evaluation.spectrum.scores import HeldOut, Truth
from lightning_atlas.reporting.figures import spectrum as draw
from lightning_atlas.spectral.comparison import cosines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_DRAWN = 8
_EXTREME_INPUTS = 4
_EXTREME_SHARE = 0.02


def spectrum_figures(
    learned: HeldOut,
    control: HeldOut | None,
    truth: Truth | None,
    history: dict[int, float],
    data: Any,
    batches: Iterator[LazyBatch],
) -> dict[str, Callable[[], "Figure"]]:
    """The figures that apply, by name. `batches` are the held-out pairs that were scored."""
    eigenvalues = learned.fit.spectrum.eigenvalues
    blank = torch.full_like(eigenvalues, torch.nan)
    found: dict[str, Callable[[], Figure]] = {}
    found["eigenvalues"] = partial(
        draw.eigenvalue_figure,
        eigenvalues,
        (learned.eigenvalues, learned.standard_errors),
        (control.eigenvalues, control.standard_errors) if control else (blank, blank),
        truth.eigenvalues if truth else None,
        learned.fit.plan.cca,
    )
    signs = torch.ones_like(eigenvalues)
    if truth is not None:
        cosines_with_truth = partial(cosines, right=truth.functions, p_a=truth.p_a)
        matrices = [cosines_with_truth(learned.beside(truth))]
        matrices += [
            cosines_with_truth(control.beside(truth)) if control else matrices[0] * torch.nan
        ]
        signs[: len(matrices[0])] = torch.where(matrices[0].diagonal() < 0, -1, 1)
        found["alignment_matrix"] = partial(draw.alignment_matrix_figure, *matrices)
        if len(history) > 1:
            history = history if control else history | {0: torch.nan}
            found["alignment"] = partial(draw.history_figure, history, len(truth.eigenvalues))

    drawn = slice(1, 1 + _MOST_DRAWN)  # Skip the constant function.
    if learned.grid is not None:
        rows = {"Learned": (eigenvalues[drawn], (learned.grid * signs)[:, drawn])}
        if truth is not None:
            rows["True"] = truth.eigenvalues[drawn], truth.functions[:, drawn]
        found["eigenfunctions"] = partial(draw.grid_figure, rows, data.grid_inputs()[1])
    elif (pictures := _extreme_inputs(learned.anchor[:, drawn], batches)) is not None:
        found["extremes"] = partial(draw.extremes_figure, pictures, learned.eigenvalues[drawn])
    return found


def _extreme_inputs(values: Tensor, batches: Iterator[LazyBatch]) -> Tensor | None:
    """`[functions, 2, pictures, *input shape]`, or None unless the inputs are images or windows.

    For each function's low end and high end: the mean input there, then the most extreme ones.
    """
    anchors = (batch.make().anchor for batch in batches)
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
