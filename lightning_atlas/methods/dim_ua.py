"""DIM-UA: Meng et al., "State Representation Learning Using an Unbalanced Atlas" (2024)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.contracts import AtlasView
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.limits import require_room_for_atlas
from lightning_atlas.losses.atlas import atlas_mmd, membership_spread
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.patch_contrast import PatchContrast
from lightning_atlas.methods.base.shared_updates import updates_follow_gradients_alone
from lightning_atlas.methods.base.specialising import atlas_kind, pieces_term
from lightning_atlas.networks.atlas import AtlasHead, weighted_sum


class DIMUA(PatchContrast):
    """ST-DIM with an unbalanced atlas. The representation is the most probable chart.

    Args:
        num_charts: The number of charts.
        chart_dim: The width of each chart, and of the representation.
        dilated_targets: Score the mean of the charts. False scores their membership-weighted sum.
        membership_weight: How much of the membership's spread is subtracted. 0 turns it off.
        uniform_prior_weight: The weight of MSimCLR's MMD to the uniform prior. 0 turns it off.
        specialise: Not in the paper. Give each nearly separate piece of the data a chart, and train
            each chart on its own inputs alone, in place of dilated targets.
            See docs/reference/charts.md.
        encoder: Returns (patches [batch, channels, height, width], trunk [batch, features]).
            None is the paper's.
        optimizer: Makes an optimizer from parameters. None is Adam with eps 1e-5.
        lr_scheduler: Makes a scheduler from the optimizer. It advances at every step.
        learning_rate: The rate of the default optimizer.
        input_shape: The shape of one input. None follows the data.
    """

    head: AtlasHead

    def __init__(
        self,
        num_charts: int = 4,
        chart_dim: int = 4096,
        *,
        dilated_targets: bool = True,
        membership_weight: float = 0.1,
        uniform_prior_weight: float = 0.0,
        specialise: bool = False,
        encoder: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        learning_rate: float = 3e-4,
        input_shape: list[int] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        require_at_least(1, num_charts=num_charts, chart_dim=chart_dim)
        require_at_least(0, uniform_prior_weight=uniform_prior_weight)
        self.num_charts, self.chart_dim = num_charts, chart_dim
        self.dilated_targets, self.specialise = dilated_targets, specialise
        self.membership_weight = membership_weight
        self.uniform_prior_weight = uniform_prior_weight
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        channels, trunk_dim = self.encoded_widths(encoded)
        require_room_for_atlas(trunk_dim, self.num_charts, self.chart_dim)
        self.build_scores(channels, self.chart_dim)
        self.head = atlas_kind(self.specialise)(trunk_dim, self.num_charts, self.chart_dim)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        patches, trunks = self.encode_pair(anchor, positive)
        views = self._views(*trunks) if self.uniform_prior_weight else []
        reuse = views and self._summary_is_the_weighted_sum()
        summary = weighted_sum(views[0]) if reuse else self.summarise(trunks[0])
        terms = self.patch_terms(summary, *patches)
        spread = membership_spread(*map(self.head.membership, trunks))
        terms["membership"] = -self.membership_weight * spread
        if self.uniform_prior_weight:
            now, later = (self._mmd(view, stream) for stream, view in enumerate(views))
            terms["uniform_prior"] = self.uniform_prior_weight * (now + later) / 2
        if self.specialise:
            terms["pieces"] = pieces_term(self.head, *trunks)
        return terms

    def summarise(self, trunk: Tensor) -> Tensor:
        """What the global-local term scores."""
        if self.specialise:
            return self.head(trunk)
        return (self.head.mean_chart if self.dilated_targets else self.head.weighted_chart)(trunk)

    def _summary_is_the_weighted_sum(self) -> bool:
        is_ours = type(self).summarise is DIMUA.summarise
        return is_ours and not (self.dilated_targets or self.specialise)

    def _views(self, now: Tensor, later: Tensor) -> list[AtlasView]:
        """In one pass, because each pass makes a gradient as large as all the charts."""
        halves = (part.chunk(2) for part in self.head.view(torch.cat([now, later])))
        return [AtlasView(*parts) for parts in zip(*halves, strict=True)]

    def _mmd(self, view: AtlasView, stream: int) -> Tensor:
        membership, charts = distributed.gather(view.membership), distributed.gather(view.charts)
        uniform = self.uniform_noise(len(charts), self.chart_dim, stream)
        return atlas_mmd(membership, charts, uniform)

    def atlas_view(self, inputs: Tensor) -> AtlasView:
        _, trunk = self.encode(inputs)
        return self.head.view(trunk)

    # The fast path: train one shared chart whenever all charts would get the same update.

    def configure_model(self) -> None:
        super().configure_model()
        if self._is_fitting():
            only_the_mean_is_trained = self.dilated_targets and not (
                self.uniform_prior_weight or self.specialise
            )
            share = only_the_mean_is_trained and updates_follow_gradients_alone(self, DIMUA)
            self.head.share_updates(share)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        was_shared = "head.shared_weight" in checkpoint["state_dict"]
        if self._is_fitting() and was_shared != self.head.shares_updates:
            raise InputError(
                "The checkpoint's optimizer state is for another optimizer, weight decay or "
                "gradient clipping. Resume with those it was trained with, or start a new fit "
                "from DIMUA.load_from_checkpoint."
            )
