"""The options of the atlas methods: undilated targets, the uniform prior, and `specialise`."""

from typing import Any

import torch
from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.contracts import AtlasView
from lightning_atlas.losses.atlas import atlas_mmd
from lightning_atlas.losses.kernel import spectral_loss
from lightning_atlas.networks.atlas import AtlasHead, SpecialisedAtlasHead, weighted_sum
from lightning_atlas.networks.kernel_heads import precise_product


def atlas_kind(specialise: bool) -> type[AtlasHead]:
    return SpecialisedAtlasHead if specialise else AtlasHead


def chart_summary(method: Any, trunk: Tensor) -> Tensor:
    """The charts' mean, their membership-weighted sum, or the likeliest chart alone."""
    if method.specialise:
        return method.head(trunk)
    return (method.head.mean_chart if method.dilated_targets else method.head.weighted_chart)(trunk)


def summary_and_optional_terms(
    method: Any, stock: Any, now: Tensor, later: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """`method.summarise(now)`, and the terms that DIM-UA's options add to the loss.

    Each pass through all charts makes a gradient as large as they are. So the uniform prior makes
    one pass for both frames, and the weighted sum reuses it, unless a subclass of `stock` has its
    own `summarise`.
    """
    summary, terms = None, {}
    if method.uniform_prior_weight:
        view = method.head.view(torch.cat([now, later]))
        mmd = uniform_prior_mmd(method, view.membership, view.charts)
        terms["uniform_prior"] = method.uniform_prior_weight * mmd
        is_weighted_sum = not (method.dilated_targets or method.specialise)
        if is_weighted_sum and type(method).summarise is stock.summarise:
            summary = weighted_sum(AtlasView(*(part[: len(now)] for part in view)))
    if method.specialise:
        terms["pieces"] = pieces_term(method.head, now, later)
    return method.summarise(now) if summary is None else summary, terms


def uniform_prior_mmd(method: Any, membership: Tensor, charts: Tensor) -> Tensor:
    """The mean of the two views' MMDs over the global batch. The anchors' rows come first."""
    values = []
    for stream, view in enumerate(zip(membership.chunk(2), charts.chunk(2), strict=True)):
        all_memberships, all_charts = map(distributed.gather, view)
        uniform = method.uniform_noise(len(all_charts), charts.shape[2], stream)
        values.append(atlas_mmd(all_memberships, all_charts, uniform))
    return (values[0] + values[1]) / 2


def pieces_term(head: AtlasHead, anchor_trunk: Tensor, positive_trunk: Tensor) -> Tensor:
    """For `specialise`: the gate's spectral loss, whose minimum spans the n slowest functions.

    It is about −n for n separate pieces, and −1 if every input goes to one chart.
    """
    rows, columns = head.gate(anchor_trunk), distributed.gather(head.gate(positive_trunk))
    return spectral_loss(precise_product(rows, columns.T), distributed.first_row(len(rows)))
