"""The initial weights of ST-DIM's layers."""

from typing import TypeVar

from torch import nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer) -> Layer:
    """ST-DIM's initialisation: orthogonal weights with gain √2, and zero biases."""
    nn.init.orthogonal_(layer.weight, gain=nn.init.calculate_gain("relu"))
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
