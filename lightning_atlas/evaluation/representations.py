"""What a probe can read besides `module(x)`, each as a module that returns `[batch, features]`."""

from collections.abc import Callable
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.errors import InputError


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
    """The likeliest chart, as the one column."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module.atlas_view(inputs).membership.argmax(1, keepdim=True)


class Leading(nn.Module):
    """The first `count` of some eigenfunctions."""

    def __init__(self, eigenfunctions: Callable[[Tensor], Tensor], count: int) -> None:
        super().__init__()
        self.eigenfunctions, self.count = eigenfunctions, count

    def forward(self, inputs: Tensor) -> Tensor:
        return self.eigenfunctions(inputs)[:, : self.count]


def find_kernel_pca(trainer: Trainer) -> KernelPCA:
    """The trainer's first `KernelPCA`."""
    for callback in getattr(trainer, "callbacks", []):
        if isinstance(callback, KernelPCA):
            return callback
    raise InputError(
        "LinearProbe(eigenfunctions=...) gets them from KernelPCA. Add KernelPCA to the "
        "trainer's callbacks, or leave `eigenfunctions` out."
    )
