"""Which figures a measured spectrum gets, and what each one draws."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lightning_atlas.callbacks.base.outcome import Drawing, rows_beside
from lightning_atlas.contracts import Split, inputs_of
from lightning_atlas.evaluation.spectrum.scores import HeldOut, Truth
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.probing.labels import has_label
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.reporting.figures import spectrum as draw
from lightning_atlas.reporting.figures.embedding import embedding_figure
from lightning_atlas.reporting.figures.meaning import curve_figure, shares_figure
from lightning_atlas.reporting.figures.timescales import timescales_figure
from lightning_atlas.reporting.style import Figure
from lightning_atlas.results import Row
from lightning_atlas.spectral.discrepancy import NUM_BLOCKS

_EXTREME_INPUTS, _EXTREME_SHARE = 4, 0.02
_CAPTIONS = {
    "eigenvalues": "The leading eigenvalues, as fitted and on held-out pairs. The first belongs "
    "to the constant function. The higher they are, the more invariant the features.",
    "alignment": "The overlap of the recovered and the true eigenfunctions during training.",
    "alignment_matrix": "Each recovered function against each true one. Where eigenvalues are "
    "close, a bright block is as good as a bright diagonal.",
    "eigenfunctions": "The leading eigenfunctions on the grid, after the constant.",
    "extremes": "The held-out inputs on which each eigenfunction is lowest and highest.",
    "embedding": "Each point is a held-out input. No label was used to place it.",
    "lags": "The timescales that the eigenvalues imply, solved anew at each lag. Trust one where "
    "its line is level, and above the grey region.",
    "explained": "How much of each label's variance each function explains by itself. Among K "
    "equally common classes, one function can explain at most 1 / (K − 1).",
    "separation": "How much of each function's variance lies between a label's classes. At 1, "
    "the function depends on the class alone.",
    "curve": "A linear probe on the first d eigenfunctions, and on as many principal components "
    "and random projections of the same features. Several labels are averaged.",
}


def spectrum_drawings(
    held_out: HeldOut,
    truth: Truth | None,
    history: dict[int, float],
    data: Splits,
    split: Split,
    count: int,
) -> dict[str, Drawing]:
    """`count` is the most pairs that were scored."""
    makers: dict[str, Any] = {"eigenvalues": partial(draw.eigenvalue_figure, truth=truth)}
    if truth is not None:
        makers["alignment_matrix"] = partial(draw.alignment_matrix_figure, truth=truth)
        top = len(truth.eigenvalues)
        makers["alignment"] = lambda *_: draw.history_figure(history, top) if history else None
    if held_out.grid is not None:
        p_a = data.datamodule.grid_inputs()[1]
        makers["eigenfunctions"] = lambda *_: draw.grid_figure(held_out, truth, p_a)
    else:
        makers["extremes"] = partial(_extremes, data, split, count)
    return {name: Drawing(make, held_out, _CAPTIONS[name]) for name, make in makers.items()}


def meaning_drawings(tables: dict[str, list[Row]]) -> dict[str, Drawing]:
    def of_table(name: str, rows: list[Row], make: Any, **options: str) -> Drawing:
        return Drawing(lambda *both: make(rows_beside(*both), **options), rows, _CAPTIONS[name])

    labels = tables["labels"]
    shares = [name for name in ("explained", "separation") if any(name in row for row in labels)]
    drawings = {name: of_table(name, labels, shares_figure, share=name) for name in shares}
    return drawings | {"curve": of_table("curve", tables["curve"], curve_figure)}


def embedding_drawings(embedded: Labelled, data: Splits | None) -> dict[str, Drawing]:
    """`data` is what the labels are of. None draws no labels."""

    def make(*_: object) -> Figure | None:
        is_present = has_label(embedded.labels, data.ignore_label if data else None)
        labels = embedded.labels.double().where(is_present, torch.nan).numpy()
        return embedding_figure(embedded.features.numpy(), labels, data.variables if data else [])

    return {"embedding": Drawing(make, None, _CAPTIONS["embedding"])}


def timescale_drawings(rows: list[Row]) -> dict[str, Drawing]:
    drawing = Drawing(lambda *_: timescales_figure(rows, rows[0]["unit"]), None, _CAPTIONS["lags"])
    return {"timescales": drawing}


def _extremes(data: Splits, split: Split, count: int, learned: HeldOut, _: object) -> Figure | None:
    values, eigenvalues = learned.anchor[:, draw.DRAWN], learned.eigenvalues[draw.DRAWN]
    pictures = _extreme_inputs(values, chain(*data.pairs(split, count, NUM_BLOCKS)))
    return None if pictures is None else draw.extremes_figure(pictures, eigenvalues)


def _extreme_inputs(values: Tensor, batches: Iterable[Any]) -> Tensor | None:
    """`[functions, 2, pictures, *input shape]`, or None unless the inputs are images or windows.

    For each function's low end and high end: the mean input there, then the most extreme ones.
    """
    anchors = map(inputs_of, batches)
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
        pictures += torch.tensordot(batch_weights, batch.to(weights), dims=1)
        start += len(batch)
    return pictures
