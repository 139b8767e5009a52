"""A moving average that lives in a module's state."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from lightning_atlas.precision import at_least_float32


class MovingAverage(nn.Module):
    """average ← (1 − momentum) average + momentum newest, in training mode only.

    It is the plain mean of the first 1 / momentum values, so `start` leaves no trace.
    """

    average: Tensor
    count: Tensor

    def __init__(self, start: Tensor, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("average", start)
        self.register_buffer("count", torch.tensor(0))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stay in float32 in a half-precision model, which would round small updates away."""

        def moved(value: Tensor) -> Tensor:
            wide = at_least_float32(cast := fn(value))
            return cast if wide is cast else value.to(wide)

        return super()._apply(moved, recurse)

    @torch.no_grad()
    def update(self, newest: Tensor) -> None:
        if self.training:
            self.count.add_(1)
            weight = self.count.to(self.average).reciprocal().clamp(min=self.momentum)
            self.average.lerp_(newest.to(self.average), weight)
