"""Initial weights: those of ST-DIM's layers, and of random controls."""

from typing import TypeVar

import torch
from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_TINY_SCALE = 1e-3


def orthogonal(layer: Layer) -> Layer:
    """ST-DIM's initialisation: orthogonal weights with gain √2, and zero biases."""
    nn.init.orthogonal_(layer.weight, gain=nn.init.calculate_gain("relu"))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def keep_variance(network: nn.Module) -> None:
    """An untrained BatchNorm rescales nothing, so MobileNet's features would underflow."""
    if any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")


@torch.no_grad()
def open_residual_branches(module: nn.Module) -> None:
    """A scale that starts at or near 0 would cut its block out of a random network."""
    for name, scale in module.named_parameters():
        if nn.parameter.is_lazy(scale) or scale.ndim != 1 or len(scale) < 2:
            continue
        if "bias" not in name and 0 <= scale.min() == scale.max() < _TINY_SCALE:
            if scale.any():
                scale.fill_(1)
            elif name.endswith("weight"):  # Other zeros may be tokens or offsets.
                scale.fill_(0.5)  # At 1, a deep ResNet overflows float16.
