"""VICReg, which NeuralEF on positive pairs resembles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.errors import require_at_least, require_counts
from lightning_atlas.losses.vicreg import vicreg_terms
from lightning_atlas.methods.base import OptimizerFactory, PairMethod, SchedulerFactory
from lightning_atlas.networks.encoders import MLP, feature_width


class VICReg(PairMethod):
    """Pulls two views' projections together, and keeps their coordinates spread and uncorrelated.

    Bardes, Ponce and LeCun, "VICReg" (2022). Calling the module gives the encoder's features. It
    learns no kernel, so measure it with Rayleigh-Ritz.

    Args:
        encoder: Maps inputs to `[batch, features]`. None picks a small one that suits the data.
        hidden_widths: The projector's hidden layers. Without any, the projector is linear.
        embedding_dim: The width of a projection.
        invariance_weight: The weight of the two projections' mean squared difference.
        variance_weight: The weight of the hinge on each coordinate's standard deviation.
        covariance_weight: The weight of the squared covariances between coordinates.
        learning_rate: The rate of the default optimizer, Adam.
        optimizer: Makes an optimizer from the parameters.
        lr_scheduler: Makes a scheduler from the optimizer. It advances at every step.
        input_shape: The shape of one input. None takes it from the data.
    """

    compares_pairs = True

    def __init__(
        self,
        encoder: nn.Module | None = None,
        hidden_widths: Sequence[int] = (256, 256),
        embedding_dim: int = 256,
        invariance_weight: float = 25.0,
        variance_weight: float = 25.0,
        covariance_weight: float = 1.0,
        learning_rate: float = 2e-3,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        self.weights = {
            "invariance": invariance_weight,
            "variance": variance_weight,
            "covariance": covariance_weight,
        }
        require_at_least(0, **{f"{term}_weight": weight for term, weight in self.weights.items()})
        require_counts(1, embedding_dim=embedding_dim, hidden_widths=min([1, *hidden_widths]))
        self.hidden_widths = list(hidden_widths)
        self.embedding_dim = embedding_dim
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        widths = [feature_width(encoded), *self.hidden_widths]
        # No term can see a shift of the projections, so the last layer has no bias.
        output = nn.Linear(widths[-1], self.embedding_dim, bias=False)
        self.projector = nn.Sequential(MLP(widths[0], widths[1:]), output)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        features = self.encode(torch.cat([anchor, positive]))
        local = torch.stack(self.projector(features).chunk(2), dim=1)
        terms = vicreg_terms(*distributed.gather(local).unbind(1))
        return {name: self.weights[name] * value for name, value in terms.items()}
