"""What a window of a signal is made of: cosines, and the power in bands of them."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_atlas.precision import full_precision

_NUM_BANDS, _LONGEST_PRODUCT = 8, 128
_SHORTEST_FILTERED = 8  # A shorter window has too few cosines to show its noise.
_LEAST_POWER = 1e-2  # In units of the scaled channel's variance.
_POWER_WEIGHT = 0.5
_UNEVEN = 3  # The variances of white noise, even of rare spikes, differ by less than this factor.
_MOST_FITTED_VALUES = 2**23


@full_precision
def cosines(windows: Tensor) -> Tensor:
    """The orthonormal cosine transform (DCT-II) of the last axis."""
    length = windows.shape[-1]
    steps = torch.arange(length, device=windows.device).to(windows)
    angles = steps * (math.pi / 2 / length)
    scales = (length * (2 + 2 * (steps == 0).to(steps))).rsqrt()
    if length <= _LONGEST_PRODUCT:  # For short windows, one product is faster than the FFT.
        return windows @ (2 * scales * ((2 * steps[:, None] + 1) * angles).cos())
    spectrum = torch.fft.rfft(torch.cat([windows, windows.flip(-1)], dim=-1))[..., :length]
    return spectrum.real * (scales * angles.cos()) + spectrum.imag * (scales * angles.sin())


@full_precision
def band_means(squares: Tensor) -> Tensor:
    """The last axis as its means in up to 8 bands that widen evenly, without the constant's."""
    length = squares.shape[-1]
    edges = sorted({round(length ** (band / _NUM_BANDS)) for band in range(_NUM_BANDS + 1)})
    steps = torch.arange(length, device=squares.device)
    bands = [(low <= steps) & (steps < high) for low, high in pairwise(edges)]
    members = torch.stack(bands, dim=1).to(squares)
    return squares @ (members / members.sum(0))


def _white_noise(variances: Tensor) -> Tensor:
    """Each channel's, from the faster half of its cosines' variances."""
    slow, fast = variances.tensor_split([variances.shape[1] // 2], dim=1)
    noise = fast.mean(1).minimum(_UNEVEN * fast.median(1).values)  # Mains hum raises only the mean.
    # White noise would be in the slow ones too. Muscle noise is not, and must not erase them.
    return noise * (slow.amin(1) > noise / _UNEVEN)


class DenoisedSpectrum(nn.Module):
    """Each channel's cosines and log band powers: `[batch, channels, window]` to `[batch, n]`.

    `fit` weights each by the share of its variance that exceeds the channel's white noise, as a
    Wiener filter does. Spike counts then keep only their slowest cosines, and clean signals more.
    """

    gains: Tensor
    centres: Tensor
    is_fitted: Tensor

    def __init__(self, channels: int, window: int) -> None:
        super().__init__()
        self.window = window
        self.num_fitted_inputs = min(max(_MOST_FITTED_VALUES // (channels * window), 256), 4096)
        num_powers = self._powers(torch.ones(window)).numel()
        self.register_buffer("gains", torch.ones(channels, window + num_powers))
        self.register_buffer("centres", torch.zeros_like(self.gains))
        self.register_buffer("is_fitted", torch.tensor(window < _SHORTEST_FILTERED))

    def forward(self, windows: Tensor) -> Tensor:
        components = cosines(windows)
        log_powers = (self._powers(components.square()) + _LEAST_POWER).log()
        features = torch.cat([components, log_powers], dim=-1)
        return ((features - self.centres) * self.gains).flatten(1).to(self.gains.dtype)

    def fit(self, windows: Tensor) -> None:
        components = cosines(windows)
        variances = components.var(0, correction=0) + 1e-9
        noise = _white_noise(variances)[:, None]
        gains = (1 - noise / torch.cat([variances, band_means(variances)], dim=1)).clamp(min=0)
        self.gains[:, :-1] = gains  # The power of white noise can still rise and fall.
        self.gains[:, self.window :] *= _POWER_WEIGHT
        log_powers = (self._powers(components.square()) + _LEAST_POWER).log()
        self.centres[:, self.window :] = log_powers.mean(0)

    def _powers(self, squares: Tensor) -> Tensor:
        """Those of the bands, and then that of the whole window."""
        if self.window < _SHORTEST_FILTERED:
            return squares[..., :0]
        return torch.cat([band_means(squares), squares.mean(-1, keepdim=True)], dim=-1)
