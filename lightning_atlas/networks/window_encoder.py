"""An encoder for the windows of any recording."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.networks.encoders import MLP
from lightning_atlas.networks.temporal import channels_of, require_windows
from lightning_atlas.networks.window_features import DenoisedSpectrum


class WindowEncoder(nn.Module):
    """An MLP on each channel's cosines and log band powers, less those that are only noise.

    It maps scaled `[batch, channels, window]` to `[batch, widths[-1]]`. Our methods find the noise
    in the training data, without labels. See docs/reference/signal-encoders.md.

    Args:
        channels: The number of channels. None lets a method take it from the data.
        window: The rows in a window. It goes with `channels`.
        widths: Those of the MLP's layers.
    """

    def __init__(
        self,
        channels: int | None = None,
        window: int | None = None,
        widths: Sequence[int] = (256, 256),
    ) -> None:
        super().__init__()
        if (channels is None) != (window is None):
            raise InputError("Give WindowEncoder both channels and window, or neither.")
        self.channels, self.window, self.widths = channels, window, list(widths)
        if channels is not None and window is not None:
            self._make_layers(channels, window)

    def adapt(self, input_shape: Sequence[int], sampling_rate: float | None) -> None:
        if self.channels is None:
            self._make_layers(channels_of(self, input_shape), input_shape[1])

    def forward(self, inputs: Tensor) -> Tensor:
        require_windows(self, inputs, self.channels)
        if inputs.shape[2] != self.window:
            raise InputError(f"This WindowEncoder takes {self.window} rows, not {inputs.shape[2]}.")
        return self.layers(self.spectrum(inputs))

    def _make_layers(self, channels: int, window: int) -> None:
        require_at_least(1, channels=channels, window=window)
        self.channels, self.window = channels, window
        self.spectrum = DenoisedSpectrum(channels, window)
        self.layers = MLP(self.spectrum.gains.numel(), self.widths)
