"""Heads that turn features into a kernel.

Calling a head gives each input's embedding, `[batch, width]`. `kernel(left, right)` turns two sets
of embeddings into `[n, m]` kernel values, in the embeddings' dtype.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lightning_atlas.networks.moving_average import MovingAverage
from lightning_atlas.precision import at_least_float32, full_precision


def _directions(vectors: Tensor) -> Tensor:
    return normalize(at_least_float32(vectors), dim=1, eps=1e-6)


class LinearHead(nn.Module):
    """K = h(a₁) · h(a₂). With `norm`, h is first scaled to that length."""

    def __init__(self, in_features: int, width: int, norm: float | None = None) -> None:
        super().__init__()
        self.projection = nn.Linear(in_features, width)
        self.norm = norm

    def forward(self, features: Tensor) -> Tensor:
        vectors = self.projection(features)
        return vectors if self.norm is None else self.norm * _directions(vectors)

    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        return precise_product(left, right.T)


class LogKernelHead(nn.Module):
    """log K = u(a₁) · u(a₂) + c(a₁) + c(a₂). An embedding is u, followed by a column of c."""

    initial_global_bias = -2.0
    largest_log_kernel = 20.0
    """`kernel` stops at e to this power, so that its square and gradients fit in float32."""

    def __init__(self, temperature: float, learn_temperature: bool, global_bias: bool) -> None:
        super().__init__()
        start = self.initial_global_bias if global_bias else 0.0
        self.global_bias = nn.Parameter(torch.tensor(start), global_bias)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)), learn_temperature)

    @full_precision
    def log_kernel(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.addmm(left[:, -1:] + right[:, -1], left[:, :-1], right[:, :-1].T)

    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        return self.log_kernel(left, right).clamp(max=self.largest_log_kernel).exp()


class GaussianHead(LogKernelHead):
    """log K = −‖z₁ − z₂‖² / τ + b₀, where z is the features themselves."""

    def forward(self, features: Tensor) -> Tensor:
        vectors = at_least_float32(features) * (-self.log_temperature / 2).exp()
        bias = self.global_bias / 2 - vectors.square().sum(1, keepdim=True)
        return torch.cat([math.sqrt(2) * vectors, bias], dim=1)


class HypersphereHead(LogKernelHead):
    """log K = ĥ(a₁) · ĥ(a₂) / τ + b₀ + b(a₁) + b(a₂), where ĥ has length 1.

    An embedding is ĥ / √τ, followed by one column that holds b₀ / 2 + b(a).
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        temperature: float,
        learn_temperature: bool,
        global_bias: bool,
        input_bias: bool,
    ) -> None:
        super().__init__(temperature, learn_temperature, global_bias)
        self.projection = nn.Linear(in_features, width)
        self.input_bias = nn.Linear(in_features, 1, bias=False) if input_bias else None

    def forward(self, features: Tensor) -> Tensor:
        vectors = _directions(self.projection(features)) * (-self.log_temperature / 2).exp()
        bias = (self.global_bias / 2).expand(len(features), 1)
        if self.input_bias is not None:
            bias = bias + at_least_float32(self.input_bias(features))
        return torch.cat([vectors, bias], dim=1)


class EigenfunctionHead(nn.Module):
    """K = Σ_i λ_i f_i(a₁) f_i(a₂), where f and λ follow from moving averages of linear outputs u.

    `moments` holds Σ = E[u uᵀ] and Π = sym E[u(a₁) u(a₂)ᵀ]. The embedding is f = W u, with
    W = `normaliser(Σ)`, and λ = diag(W Π Wᵀ). Before training, Σ and Π are the identity.

    Args:
        in_features: The width of the features.
        width: The number of eigenfunctions.
        normaliser: Maps Σ to W.
        momentum: The weight of the newest batch in the moving averages.
    """

    def __init__(
        self, in_features: int, width: int, normaliser: Callable[[Tensor], Tensor], momentum: float
    ) -> None:
        super().__init__()
        self.projection = nn.Linear(in_features, width)
        self.normaliser = normaliser
        self.moments = MovingAverage(torch.eye(width).repeat(2, 1, 1), momentum)

    def forward(self, features: Tensor) -> Tensor:
        weights = self.normaliser(self.moments.average[0])
        return precise_product(self.projection(features), weights.T)

    def eigenvalues(self) -> Tensor:
        view_moment, pair_moment = self.moments.average
        weights = self.normaliser(view_moment)
        return (precise_product(weights, pair_moment) * weights).sum(1)

    @full_precision
    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        return left * self.eigenvalues().to(left) @ right.T


@full_precision
def precise_product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right
