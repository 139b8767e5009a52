"""SimCLR: Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations"."""

from typing import Any

from torch import Tensor, nn

from lightning_atlas.errors import require_counts
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.view_contrast import ViewContrast
from lightning_atlas.networks.encoders import feature_width
from lightning_atlas.networks.projection import Projection


class SimCLR(ViewContrast):
    """NT-Xent on a projection of the representation.

    Args:
        feature_dim: The width of the representation, a linear layer after the encoder. None makes
            the encoder's own output the representation.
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

    def __init__(
        self,
        feature_dim: int | None = 512,
        *,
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
        if feature_dim is not None:
            require_counts(1, feature_dim=feature_dim)
        self.feature_dim = feature_dim
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        width = feature_width(encoded)
        self.head = nn.Linear(width, self.feature_dim) if self.feature_dim else nn.Identity()
        self.projection = Projection(self.feature_dim or width, self.projection_dim)

    def project(self, trunk: Tensor) -> Tensor:
        return self.projection(self.head(trunk))

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        trunk = self.encode_pair(anchor, positive)
        return {"nt_xent": self.contrast(self.project(trunk))}
