"""What a probe can read besides `module(x)`, each as a module that returns `[batch, features]`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class ChartSlots(nn.Module):
    """The likeliest chart's coordinates and a 1, in that chart's own columns, and 0 elsewhere.

    One linear map of these is one affine map for each chart.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module

    def forward(self, inputs: Tensor) -> Tensor:
        _, membership, charts = self.module.atlas_view(inputs)
        chosen = nn.functional.one_hot(membership.argmax(1), membership.shape[1])[..., None]
        return torch.cat([charts * chosen, chosen.to(charts.dtype)], dim=2).flatten(1)


class ChartNumber(nn.Module):
    """`[batch, 1]`: the index of the likeliest chart."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module.atlas_view(inputs).membership.argmax(1, keepdim=True)


class KernelEmbedding(nn.Module):
    """What the module's kernel is computed from."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module.kernel_embedding(inputs)


class Leading(nn.Module):
    """The first `count` of some eigenfunctions."""

    def __init__(self, eigenfunctions: Callable[[Tensor], Tensor], count: int) -> None:
        super().__init__()
        self.eigenfunctions, self.count = eigenfunctions, count

    def forward(self, inputs: Tensor) -> Tensor:
        return self.eigenfunctions(inputs)[:, : self.count]
