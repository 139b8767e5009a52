"""MSimCLR, or manifold SimCLR (Korman, 2021)."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas.contracts import AtlasView
from lightning_atlas.errors import require_at_least, require_counts
from lightning_atlas.limits import require_room_for_atlas
from lightning_atlas.losses.atlas import membership_spread
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.atlas_options import uniform_prior_mmd
from lightning_atlas.methods.base.view_contrast import ViewContrast
from lightning_atlas.networks.atlas import AtlasHead
from lightning_atlas.networks.encoders import feature_width
from lightning_atlas.networks.projection import Projection

LOGIT_LIMIT = 10


class MSimCLR(ViewContrast):
    """SimCLR on an atlas with a uniform prior.

    The representation is the most probable chart's coordinates, in [0, 1]. They mean something
    else in each chart, so give `LinearProbe` `per_chart=True`.

    Args:
        num_charts: The number of charts.
        chart_dim: The width of each chart, and of the representation.
        uniform_prior_weight: The weight of the MMD to the uniform prior. 0 turns it off.
        membership_weight: How much of the membership's spread is subtracted. 0 turns it off.
        projection_dim: The width of what NT-Xent compares.
        temperature: NT-Xent's τ.
        backbone: The default encoder for images: a torchvision ResNet's name or `small`, with
            random weights, or any name or folder that `Pretrained` takes, to fine-tune that model.
        encoder: Returns `[batch, features]`. It takes the place of `backbone`.
        optimizer: Makes an optimizer from parameters. None is Adam.
        lr_scheduler: Makes a scheduler from the optimizer. It advances at every step.
        learning_rate: The rate of the default optimizer.
        weight_decay: The L2 penalty of the default optimizer.
        input_shape: The shape of one input. None follows the data.
        backbone_image_size: The side of the square that a pretrained backbone gets. None is the
            model's own.
    """

    needs_probe_per_chart = True
    head: AtlasHead

    def __init__(
        self,
        num_charts: int = 8,
        chart_dim: int = 512,
        *,
        uniform_prior_weight: float = 20.0,
        membership_weight: float = 0.1,
        projection_dim: int = 64,
        temperature: float = 0.5,
        backbone: str = "resnet50",
        encoder: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        learning_rate: float = 1e-4,
        weight_decay: float = 2e-6,
        input_shape: list[int] | None = None,
        backbone_image_size: int | None = None,
        _saved_start: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        self.set_contrast(
            projection_dim, temperature, backbone, weight_decay, backbone_image_size, _saved_start
        )
        require_counts(1, num_charts=num_charts, chart_dim=chart_dim)
        require_at_least(0, uniform_prior_weight=uniform_prior_weight)
        self.num_charts, self.chart_dim = num_charts, chart_dim
        self.uniform_prior_weight = uniform_prior_weight
        self.membership_weight = membership_weight
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        width = feature_width(encoded)
        require_room_for_atlas(width, self.num_charts, self.chart_dim)
        self.head = AtlasHead(width, self.num_charts, self.chart_dim, initialise=None)
        self.projections = nn.ModuleList(
            Projection(self.chart_dim, self.projection_dim) for _ in range(self.num_charts)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).clamp(-LOGIT_LIMIT, LOGIT_LIMIT).sigmoid()

    def project(self, trunk: Tensor) -> Tensor:
        return self._mix_projections(*self._membership_and_logits(trunk))

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        membership, logits = self._membership_and_logits(self.encode_pair(anchor, positive))
        mmd = uniform_prior_mmd(self, membership, logits)
        return {
            "nt_xent": self.contrast(self._mix_projections(membership, logits)),
            "uniform_prior": self.uniform_prior_weight * mmd,
            "membership": -self.membership_weight * membership_spread(membership),
        }

    def atlas_view(self, inputs: Tensor) -> AtlasView:
        trunk = self.encode(inputs)
        membership, logits = self._membership_and_logits(trunk)
        return AtlasView(trunk, membership, logits.sigmoid())

    def _membership_and_logits(self, trunk: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.membership(trunk), self.head.charts(trunk).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)

    def _mix_projections(self, membership: Tensor, logits: Tensor) -> Tensor:
        charts = zip(self.projections, logits.sigmoid().unbind(dim=1), strict=True)
        projections = torch.stack([project(chart) for project, chart in charts], dim=1)
        return (membership[:, :, None] * projections).sum(dim=1)
