"""Contrastive learning as fitting the positive-pair kernel."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_atlas import distributed
from lightning_atlas.errors import InputError, require_choice, require_counts, require_positive
from lightning_atlas.losses.kernel import nt_logistic_loss, nt_xent_loss, spectral_loss
from lightning_atlas.methods.base import OptimizerFactory, PairMethod, SchedulerFactory
from lightning_atlas.networks.encoders import feature_width
from lightning_atlas.networks.kernel_heads import (
    GaussianHead,
    HypersphereHead,
    LinearHead,
    LogKernelHead,
)

Head = Literal["linear", "fixed_norm", "hypersphere", "gaussian"]
Loss = Literal["spectral", "nt_xent", "nt_logistic", "nt_xent_logistic"]
Bias = Literal["learned", "global", "none"]


class KernelContrastive(PairMethod):
    """Fits K⁺ = p⁺(a₁, a₂) / (p(a₁) p(a₂)) with a kernel head and a contrastive loss.

    Johnson, El Hanchi and Maddison, "Contrastive Learning Can Find an Optimal Basis for
    Approximately View-Invariant Functions" (2023). Calling the module gives the encoder's features.

    Args:
        encoder: Maps inputs to `[batch, features]`. None picks a small one that suits the data.
        head: `linear` is K = h₁·h₂, and `fixed_norm` is the same with ‖h‖ = `norm`.
            `hypersphere` is log K = ĥ₁·ĥ₂/τ + b₀ + b(a₁) + b(a₂).
            `gaussian` is log K = −‖z₁ − z₂‖²/τ + b₀, on the encoder's features z themselves.
        loss: `spectral` fits any head. The others take log K, and so need one of the last two.
        bias: The hypersphere's biases: b₀ and b(a) (`learned`), b₀ alone (`global`), or `none`.
            The Gaussian has b₀ alone, unless this is `none`.
        embedding_dim: The width of h.
        norm: The length of h in the `fixed_norm` head.
        temperature: τ at the start.
        learn_temperature: Whether τ is trained.
        negative_weight: ν, the weight of the negatives in the logistic loss.
        learning_rate: The rate of the default optimizer, Adam.
        scalar_learning_rate: The rate of log τ and b₀, under any optimizer.
        optimizer: Makes an optimizer from parameter groups.
        lr_scheduler: Makes a scheduler from the optimizer. It advances at every step.
        input_shape: The shape of one input. None takes it from the data.
    """

    head: LinearHead | LogKernelHead

    compares_pairs = True

    def __init__(
        self,
        encoder: nn.Module | None = None,
        head: Head = "linear",
        loss: Loss = "spectral",
        bias: Bias = "learned",
        embedding_dim: int = 64,
        norm: float = 1.0,
        temperature: float = 0.2,
        learn_temperature: bool = True,
        negative_weight: float = 32.0,
        learning_rate: float = 2e-3,
        scalar_learning_rate: float = 3e-2,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
        input_shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(encoder, optimizer, lr_scheduler, learning_rate)
        require_choice("head", head, get_args(Head))
        require_choice("loss", loss, get_args(Loss))
        require_choice("bias", bias, get_args(Bias))
        require_counts(1, embedding_dim=embedding_dim)
        require_positive(norm=norm, temperature=temperature, negative_weight=negative_weight)
        require_positive(scalar_learning_rate=scalar_learning_rate)
        if loss != "spectral" and head not in ("hypersphere", "gaussian"):
            raise InputError(
                f"loss={loss!r} takes the kernel's logarithm, and head={head!r} can give negative "
                "values. Use head='hypersphere', or loss='spectral'."
            )
        self.head_name, self.loss_name, self.bias_name = head, loss, bias
        self.embedding_dim, self.norm = embedding_dim, norm
        self.temperature, self.learn_temperature = temperature, learn_temperature
        self.negative_weight = negative_weight
        self.scalar_learning_rate = scalar_learning_rate
        self.build(input_shape)

    def build_heads(self, encoded: Any) -> None:
        width = feature_width(encoded)
        # NT-Xent cannot see b₀, so Adam would only amplify its gradient's rounding errors.
        global_bias = self.bias_name != "none" and self.kernel_has_scale
        scalars = self.temperature, self.learn_temperature, global_bias
        if self.head_name == "hypersphere":
            self.head = HypersphereHead(
                width, self.embedding_dim, *scalars, self.bias_name == "learned"
            )
        elif self.head_name == "gaussian":
            self.head = GaussianHead(*scalars)
        else:
            norm = self.norm if self.head_name == "fixed_norm" else None
            self.head = LinearHead(width, self.embedding_dim, norm)

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        rows, columns = self.kernel_embedding(torch.cat([anchor, positive])).chunk(2)
        columns, first_row = distributed.gather(columns), distributed.first_row(len(rows))
        if self.loss_name == "spectral":
            return {"spectral": spectral_loss(self.kernel(rows, columns), first_row)}
        assert isinstance(self.head, LogKernelHead)
        log_kernel = self.head.log_kernel(rows, columns)
        terms = {}
        if self.loss_name in ("nt_xent", "nt_xent_logistic"):
            terms["nt_xent"] = nt_xent_loss(log_kernel, first_row)
        if self.loss_name in ("nt_logistic", "nt_xent_logistic"):
            terms["nt_logistic"] = nt_logistic_loss(log_kernel, self.negative_weight, first_row)
        return terms

    @property
    def kernel_has_scale(self) -> bool:
        return self.loss_name != "nt_xent"

    def kernel_embedding(self, inputs: Tensor) -> Tensor:
        features = self.encode(inputs)
        return self.head(features)

    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        return self.head.kernel(left, right)

    def make_optimizer(self) -> Optimizer:
        scalars = [p for p in self.head.parameters(recurse=False) if p.requires_grad]
        if not scalars:
            return super().make_optimizer()
        apart = set(scalars)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.parameters() if p.requires_grad and p not in apart]},
            {"params": scalars, "lr": self.scalar_learning_rate, "weight_decay": 0.0},
        ]
        return self._optimizer_for(groups)
