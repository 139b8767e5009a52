"""General encoders. Each keeps its arguments as attributes, so a checkpoint can rebuild it."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import Any

from torch import Tensor, nn

from lightning_atlas.errors import InputError, require_at_least


class MLP(nn.Sequential):
    """Linear layers with GELU, on flattened inputs. Returns `[batch, widths[-1]]`."""

    def __init__(self, in_features: int, widths: Sequence[int] = (128, 128)) -> None:
        super().__init__(nn.Flatten())
        require_at_least(1, in_features=in_features, widths=min(widths, default=1))
        self.in_features, self.widths = in_features, list(widths)
        for fan_in, fan_out in pairwise([in_features, *widths]):
            self.extend([nn.Linear(fan_in, fan_out), nn.GELU()])


class ConvNet(nn.Sequential):
    """Strided 3×3 convolutions and a global average. Returns `[batch, widths[-1]]`.

    It has no BatchNorm, so it learns the same on any number of processes, on the CPU too.
    """

    def __init__(self, in_channels: int, widths: Sequence[int] = (32, 64, 128, 256)) -> None:
        super().__init__()
        require_at_least(1, in_channels=in_channels, widths=min(widths, default=1))
        self.in_channels, self.widths = in_channels, list(widths)
        for fan_in, fan_out in pairwise([in_channels, *widths]):
            convolution = nn.Conv2d(fan_in, fan_out, 3, stride=2, padding=1)
            self.extend([convolution, nn.GroupNorm(1, fan_out), nn.ReLU()])
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])


def encoder_for(input_shape: Sequence[int]) -> nn.Module:
    """A small encoder for vectors, `[channels, time]` windows or `[channels, height, width]`."""
    if len(input_shape) in (1, 2):
        return MLP(prod(input_shape))
    if len(input_shape) == 3:
        return ConvNet(input_shape[0])
    raise InputError(
        f"There is no default encoder for inputs of shape {list(input_shape)}. Pass `encoder`."
    )


def feature_width(encoded: Any) -> int:
    """The width of an encoder's `[batch, features]` output."""
    if not isinstance(encoded, Tensor) or encoded.ndim != 2:
        found = list(encoded.shape) if isinstance(encoded, Tensor) else type(encoded).__name__
        raise InputError(
            f"The encoder must return [batch, features], but it returned {found}. "
            "End it with nn.Flatten() or a pooling layer."
        )
    return encoded.shape[1]
