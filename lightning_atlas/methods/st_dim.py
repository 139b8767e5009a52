"""ST-DIM: Anand et al., "Unsupervised State Representation Learning in Atari" (2019)."""

from typing import Any

from torch import Tensor, nn

from lightning_atlas.errors import require_counts
from lightning_atlas.limits import require_room_for_layer
from lightning_atlas.losses.infonce import global_local_infonce, local_local_infonce
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.patch_contrast import PatchContrast, global_targets
from lightning_atlas.networks.initialisation import orthogonal


class STDIM(PatchContrast):
    """Spatiotemporal DeepInfomax. The representation is one linear layer on the trunk.

    Args:
        feature_dim: The width of the representation.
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

    def __init__(
        self,
        feature_dim: int = 256,
        *,
        foreground: bool = False,
        encoder: nn.Module | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        learning_rate: float = 3e-4,
        input_shape: list[int] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        require_counts(1, feature_dim=feature_dim)
        self.feature_dim = feature_dim
        self.read_foreground(foreground)
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        channels, trunk_dim = self.encoded_widths(encoded)
        require_room_for_layer(trunk_dim, feature_dim=self.feature_dim)
        self.build_scores(channels, self.feature_dim)
        self.head = orthogonal(nn.Linear(trunk_dim, self.feature_dim))

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        now, later = self.encode_pair(anchor, positive)
        summary, targets = self.head(now.trunk), global_targets(later.patches)
        return {
            "global_local": global_local_infonce(self.global_score(summary), *targets),
            "local_local": local_local_infonce(self.local_score(now.patches), *targets),
        }
