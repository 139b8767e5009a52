"""The options of the atlas methods: undilated targets, the uniform prior, and `specialise`."""

from typing import Any

from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.losses.atlas import atlas_mmd
from lightning_atlas.losses.kernel import spectral_loss
from lightning_atlas.methods.base.pair_method import PairMethod
from lightning_atlas.networks.atlas import AtlasHead
from lightning_atlas.networks.kernel_heads import precise_product


def chart_summary(method: Any, trunk: Tensor) -> Tensor:
    """The charts' mean, their membership-weighted sum, or the likeliest chart alone."""
    if method.specialise:
        return method.head(trunk)
    return (method.head.mean_chart if method.dilated_targets else method.head.weighted_chart)(trunk)


def uniform_prior_mmd(method: PairMethod, membership: Tensor, charts: Tensor) -> Tensor:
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
