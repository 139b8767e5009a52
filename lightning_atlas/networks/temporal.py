"""Convolutions over time, and the checks that encoders of signals share."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from lightning_atlas.errors import InputError, require_at_least


class TemporalConvNet(nn.Module):
    """Convolutions over time, each of stride 2, and an average. Windows may have any length.

    It maps `[batch, channels, time]` to `[batch, widths[-1]]`. It has no BatchNorm, so it learns
    the same on any number of processes.

    Args:
        channels: The number of channels. None lets a method take it from the data.
        widths: The number of filters in each layer.
        kernel_size: The length of each filter.
    """

    def __init__(
        self,
        channels: int | None = None,
        widths: Sequence[int] = (32, 64, 64),
        kernel_size: int = 9,
    ) -> None:
        super().__init__()
        require_at_least(1, kernel_size=kernel_size, widths=min(widths, default=0))
        self.channels, self.widths, self.kernel_size = channels, list(widths), kernel_size
        if channels is not None:
            self._make_layers(channels)

    def adapt(self, input_shape: Sequence[int], sampling_rate: float | None) -> None:
        if self.channels is None:
            self._make_layers(channels_of(self, input_shape))

    def forward(self, inputs: Tensor) -> Tensor:
        require_windows(self, inputs, self.channels)
        return self.layers(inputs).mean(-1)

    def _make_layers(self, channels: int) -> None:
        require_at_least(1, channels=channels)
        self.channels, self.layers = channels, nn.Sequential()
        for fan_in, fan_out in pairwise([channels, *self.widths]):
            # On some CPUs, Conv1d's own padding gives a single time step wrong gradients in bf16.
            padding = nn.ZeroPad1d(self.kernel_size // 2)
            convolution = nn.Conv1d(fan_in, fan_out, self.kernel_size, stride=2)
            self.layers.extend([padding, convolution, nn.GELU()])


def channels_of(encoder: nn.Module, input_shape: Sequence[int]) -> int:
    if len(input_shape) != 2:
        raise InputError(
            f"{type(encoder).__name__} takes windows of [channels, time], and the data has "
            f"{list(input_shape)}. Use another encoder."
        )
    return input_shape[0]


def require_windows(encoder: nn.Module, inputs: Tensor, channels: int | None) -> None:
    name = type(encoder).__name__
    if channels is None:
        raise InputError(f"Outside our methods, {name} needs its `channels`. Pass them.")
    if inputs.ndim != 3 or inputs.shape[1] != channels:
        raise InputError(f"{name} takes [batch, {channels}, time], and got {list(inputs.shape)}.")
