"""Spectral inference networks on positive pairs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas.losses.eigenfunctions import batch_moments, orthonormalising_map, spin_loss
from lightning_atlas.methods.base import OptimizerFactory, SchedulerFactory
from lightning_atlas.methods.base.eigenfunction_method import EigenfunctionMethod, require_weight
from lightning_atlas.networks.moving_average import MovingAverage


class SpIN(EigenfunctionMethod):
    """Learns eigenfunctions in order, by maximising tr(Σ⁻¹Π) with a masked gradient.

    Pfau, Petersen, Agarwal, Barrett and Stachenfeld, "Spectral Inference Networks" (2019). As
    there, the gradient uses a moving average of Σ. The paper also averages Σ's Jacobian, which
    takes a backward pass and a copy of the weights for each entry of Σ. We use the batch's.

    Calling the module gives the encoder's features, and `kernel_embedding` the eigenfunctions.

    Args:
        encoder: Maps inputs to `[batch, features]`. None picks a small one that suits the data.
        num_eigenfunctions: How many to learn, counting the constant one.
        covariance_momentum: The newest batch's weight in the gradient's Σ, the paper's β. Σ must
            keep up with the weights, so a small value needs a small learning rate.
        momentum: The newest batch's weight in the running eigenfunctions and eigenvalues. The loss
            does not use them.
        learning_rate: The rate of the default optimizer, Adam.
        optimizer: Makes an optimizer from the parameters.
        lr_scheduler: Makes a scheduler from the optimizer. It advances at every step.
        input_shape: The shape of one input. None takes it from the data.
    """

    normaliser = staticmethod(orthonormalising_map)

    def __init__(
        self,
        encoder: nn.Module | None = None,
        num_eigenfunctions: int = 12,
        covariance_momentum: float = 0.9,
        momentum: float = 0.02,
        learning_rate: float = 1e-2,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        require_weight("covariance_momentum", covariance_momentum)
        self.covariance_momentum = covariance_momentum
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        self.set_outputs(num_eigenfunctions, momentum)
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        super().build_heads(encoded)
        start = torch.eye(self.num_eigenfunctions)
        self.covariance = MovingAverage(start, self.covariance_momentum)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        first, second = self.global_outputs(anchor, positive)
        self.covariance.update(batch_moments(first.detach(), second.detach())[0])
        return {"trace": spin_loss(first, second, self.covariance.average)}
