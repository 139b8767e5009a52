"""DIM-UA: Meng et al., "State Representation Learning Using an Unbalanced Atlas" (2024)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas.contracts import AtlasView
from lightning_atlas.errors import InputError, require_at_least, require_counts
from lightning_atlas.limits import require_room_for_atlas
from lightning_atlas.losses.atlas import membership_spread
from lightning_atlas.losses.infonce import global_local_infonce, local_local_infonce
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.atlas_options import chart_summary, pieces_term, uniform_prior_mmd
from lightning_atlas.methods.base.patch_contrast import PatchContrast, global_targets
from lightning_atlas.methods.base.shared_updates import updates_follow_gradients_alone
from lightning_atlas.networks.atlas import AtlasHead, SpecialisedAtlasHead, weighted_sum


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
        foreground: Not in the paper. Read only what differs from the training frames' still
            background, with close greys spread apart. Games are learned far sooner.
        encoder: Returns (patches [batch, channels, height, width], trunk [batch, features]), or
            patches of [batch, channels, time]. None is the paper's for images, convolutions over
            time for windows, and an MLP for vectors.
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
        foreground: bool = False,
        encoder: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        learning_rate: float = 3e-4,
        input_shape: list[int] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        require_counts(1, num_charts=num_charts, chart_dim=chart_dim)
        require_at_least(0, uniform_prior_weight=uniform_prior_weight)
        self.num_charts, self.chart_dim = num_charts, chart_dim
        self.dilated_targets, self.specialise = dilated_targets, specialise
        self.membership_weight = membership_weight
        self.uniform_prior_weight = uniform_prior_weight
        self.read_foreground(foreground)
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        channels, trunk_dim = self.encoded_widths(encoded)
        require_room_for_atlas(trunk_dim, self.num_charts, self.chart_dim)
        self.build_scores(channels, self.chart_dim)
        kind = SpecialisedAtlasHead if self.specialise else AtlasHead
        self.head = kind(trunk_dim, self.num_charts, self.chart_dim)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        now, later = self.encode_pair(anchor, positive)
        atlas = self._atlas_for_prior(now.trunk, later.trunk)  # None in the paper's setting.
        summary, targets = self._summary(now.trunk, atlas), global_targets(later.patches)
        memberships = self.head.membership(now.trunk), self.head.membership(later.trunk)
        terms = {
            "global_local": global_local_infonce(self.global_score(summary), *targets),
            "local_local": local_local_infonce(self.local_score(now.patches), *targets),
            "membership": -self.membership_weight * membership_spread(*memberships),
        }
        if atlas:
            mmd = uniform_prior_mmd(self, atlas.membership, atlas.charts)
            terms["uniform_prior"] = self.uniform_prior_weight * mmd
        if self.specialise:
            terms["pieces"] = pieces_term(self.head, now.trunk, later.trunk)
        return terms

    def summarise(self, trunk: Tensor) -> Tensor:
        """What the global-local term scores. In the paper it is the mean of the charts."""
        return chart_summary(self, trunk)

    def atlas_view(self, inputs: Tensor) -> AtlasView:
        _, trunk = self.encode(inputs)
        return self.head.view(trunk)

    # A pass through all charts makes a gradient as large as they are, so a step makes only one.

    def _atlas_for_prior(self, *trunks: Tensor) -> AtlasView | None:
        return self.head.view(torch.cat(trunks)) if self.uniform_prior_weight else None

    def _summary(self, trunk: Tensor, atlas: AtlasView | None) -> Tensor:
        is_weighted_sum = not (self.dilated_targets or self.specialise)
        if atlas and is_weighted_sum and type(self).summarise is DIMUA.summarise:
            return weighted_sum(atlas.membership[: len(trunk)], atlas.charts[: len(trunk)])
        return self.summarise(trunk)

    # To save work, train one shared chart whenever all charts would get the same update.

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
