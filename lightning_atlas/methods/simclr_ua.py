"""SimCLR-UA: Meng et al., "State Representation Learning Using an Unbalanced Atlas" (2024)."""

from typing import Any

from torch import Tensor, nn

from lightning_atlas.contracts import AtlasView
from lightning_atlas.errors import require_counts
from lightning_atlas.limits import require_room_for_atlas
from lightning_atlas.losses.atlas import membership_spread
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.atlas_options import chart_summary, pieces_term
from lightning_atlas.methods.base.view_contrast import ViewContrast
from lightning_atlas.networks.atlas import AtlasHead, SpecialisedAtlasHead
from lightning_atlas.networks.encoders import feature_width
from lightning_atlas.networks.projection import Projection


class SimCLRUA(ViewContrast):
    """SimCLR with an unbalanced atlas. The representation is the most probable chart.

    NT-Xent takes one shared projection of the mean of the charts, for both views.

    Args:
        num_charts: The number of charts.
        chart_dim: The width of each chart, and of the representation.
        dilated_targets: Project the mean of the charts. False projects their weighted sum.
        membership_weight: How much of the membership's spread is subtracted. 0 turns it off.
        specialise: Not in the paper. Give each nearly separate piece of the data a chart, and train
            each chart on its own inputs alone, in place of dilated targets.
            See docs/reference/charts.md.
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

    head: AtlasHead

    def __init__(
        self,
        num_charts: int = 8,
        chart_dim: int = 512,
        *,
        dilated_targets: bool = True,
        membership_weight: float = 0.1,
        specialise: bool = False,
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
        self.num_charts, self.chart_dim = num_charts, chart_dim
        self.dilated_targets, self.specialise = dilated_targets, specialise
        self.membership_weight = membership_weight
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        width = feature_width(encoded)
        require_room_for_atlas(width, self.num_charts, self.chart_dim)
        kind = SpecialisedAtlasHead if self.specialise else AtlasHead
        self.head = kind(width, self.num_charts, self.chart_dim, initialise=None)
        self.projection = Projection(self.chart_dim, self.projection_dim)

    def project(self, trunk: Tensor) -> Tensor:
        return self.projection(chart_summary(self, trunk))

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        trunk = self.encode_pair(anchor, positive)
        terms = {
            "nt_xent": self.contrast(self.project(trunk)),
            "membership": -self.membership_weight * membership_spread(self.head.membership(trunk)),
        }
        if self.specialise:
            terms["pieces"] = pieces_term(self.head, *trunk.chunk(2))
        return terms

    def atlas_view(self, inputs: Tensor) -> AtlasView:
        trunk = self.encode(inputs)
        return self.head.view(trunk)
