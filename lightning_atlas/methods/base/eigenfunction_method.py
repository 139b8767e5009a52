"""What NeuralEF and SpIN share: outputs that are themselves the ordered eigenfunctions."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.errors import InputError, require_counts
from lightning_atlas.losses.eigenfunctions import batch_moments
from lightning_atlas.methods.base.pair_method import PairMethod
from lightning_atlas.networks.encoders import feature_width
from lightning_atlas.networks.kernel_heads import EigenfunctionHead
from lightning_atlas.networks.modes import evaluating


def require_weight(argument: str, value: float) -> None:
    if not 0 < value <= 1:
        raise InputError(f"{argument} must be above 0 and at most 1, but it is {value}.")


def _is_random(layer: nn.Module) -> bool:
    name = type(layer).__name__
    return ("Drop" in name or name == "StochasticDepth") and getattr(layer, "p", 1) > 0


class EigenfunctionMethod(PairMethod):
    """A subclass defines `normaliser`, and `loss_terms` on `global_outputs`."""

    compares_pairs = True
    kernel_has_scale = True

    def set_outputs(self, num_eigenfunctions: int, momentum: float) -> None:
        """Check and keep the arguments that both methods have. Call it before `build`."""
        require_counts(1, num_eigenfunctions=num_eigenfunctions)
        require_weight("momentum", momentum)
        self.num_eigenfunctions = num_eigenfunctions
        self.momentum = momentum

    @staticmethod
    @abstractmethod
    def normaliser(view_moment: Tensor) -> Tensor:
        """The matrix that turns outputs u into eigenfunctions f, given Σ = E[u uᵀ]."""

    def build_heads(self, encoded: Any) -> None:
        width = feature_width(encoded)
        if self.num_eigenfunctions > width + 1:
            raise InputError(
                f"num_eigenfunctions is {self.num_eigenfunctions}, but {width} features span at "
                f"most {width + 1} functions. Lower it, or use a wider encoder."
            )
        self.head = EigenfunctionHead(
            width, self.num_eigenfunctions, self.normaliser, self.momentum
        )

    def global_outputs(self, anchor: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
        """u(a₁) and u(a₂) of the global batch. In training, they also enter the moving averages."""
        steady = None
        if any(layer.training and _is_random(layer) for layer in self.modules()):
            # Dropout's noise would count as variance, and lower every eigenvalue.
            with torch.no_grad(), evaluating(self):
                steady = self._outputs(anchor, positive)
        outputs = self._outputs(anchor, positive)  # Last, since an encoder may keep what it saw.
        self.head.moments.update(batch_moments(*(view.detach() for view in steady or outputs)))
        return outputs

    def _outputs(self, anchor: Tensor, positive: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encode(torch.cat([anchor, positive]))
        local = torch.stack(self.head.projection(features).chunk(2), dim=1)
        first, second = distributed.gather(local).unbind(1)
        return first, second

    def eigenvalues(self) -> Tensor:
        """`[num_eigenfunctions]`: the running estimates of λ, in the order of the outputs."""
        return self.head.eigenvalues()

    def kernel_embedding(self, inputs: Tensor) -> Tensor:
        """`[batch, num_eigenfunctions]`: the estimates of f₁, f₂, …"""
        features = self.encode(inputs)
        return self.head(features)

    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        """Σ_i λ_i f_i(a₁) f_i(a₂), which is K⁺ when f and λ are exact (Proposition C.1)."""
        return self.head.kernel(left, right)

    def _adam_options(self) -> dict[str, Any]:
        # The loss ignores the outputs' scale, so its gradient shrinks as they grow. Adam would
        # stall if it remembered the early gradients for long.
        return {"betas": (0.9, 0.95)}
