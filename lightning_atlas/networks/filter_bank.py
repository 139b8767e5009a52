"""A learned filter bank: the power of a signal in frequency bands, seen through spatial filters."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_atlas.contracts import Filters
from lightning_atlas.errors import InputError, require_at_least, require_positive
from lightning_atlas.networks.temporal import channels_of, require_windows
from lightning_atlas.precision import at_least_float32, full_precision

_NOMINAL_RATE = 100.0
_TAPERED_SHARE = 0.25
_BACKGROUNDS = 11
_RIDGE = 1e-4
_TOP_SHARE = 0.48  # Of the sampling rate, for the last band.
_LEAST_POWER = 1e-8
_CHANNELS_AT_ONCE = 1024


class FilterBank(nn.Module):
    """Log band powers and one linear layer: `[batch, channels, time]` to `[batch, features]`.

    A band is a Gaussian over frequency, with a learned centre and width. It gives log(wᵀCw) for
    each of its learned spatial filters w, where C is the channels' covariance in the band. It also
    gives log tr(B⁻¹C), where B is the window's own covariance at nearby frequencies. That finds a
    rhythm wherever it lies on the head. Windows may have any length, and should be scaled
    to a variance near 1. See docs/reference/signal-encoders.md.

    Args:
        channels: The number of channels. None lets a method take it from the data.
        sampling_rate: In Hz. None lets a method take it from the data. Without any, frequencies
            are in cycles per 100 samples.
        features: The width of the output.
        bands: The number of bands. They start evenly spaced, and one spacing wide.
        spatial_filters: The number of spatial filters in each band.
        lowest: The first band's centre at the start.
        highest: The last band's centre at the start, or 0.48 of the sampling rate if that is less.
    """

    _is_loaded = False  # Loaded weights keep their rate, even if their bands were frozen.

    def __init__(
        self,
        channels: int | None = None,
        sampling_rate: float | None = None,
        features: int = 32,
        bands: int = 96,
        spatial_filters: int = 1,
        lowest: float = 2.0,
        highest: float = 48.0,
    ) -> None:
        super().__init__()
        require_at_least(1, features=features, spatial_filters=spatial_filters)
        require_at_least(2, bands=bands)
        require_at_least(0, lowest=lowest)
        require_positive(sampling_rate=1 if sampling_rate is None else sampling_rate)
        self.channels, self.sampling_rate = channels, sampling_rate
        self.features, self.bands, self.spatial_filters = features, bands, spatial_filters
        self.lowest, self.highest = lowest, highest
        if channels is not None:
            self._make_layers(channels)

    def adapt(self, input_shape: Sequence[int], sampling_rate: float | None) -> None:
        has_room = _TOP_SHARE * (sampling_rate or 0) > self.lowest
        if self.channels is None or (self._is_untrained() and has_room):
            self.sampling_rate = self.sampling_rate or sampling_rate
        if self.channels is None:
            self._make_layers(channels_of(self, input_shape))
        own_rate = self.sampling_rate
        if own_rate and sampling_rate and not math.isclose(own_rate, sampling_rate, rel_tol=1e-3):
            raise InputError(
                f"The FilterBank is made for {own_rate:g} Hz, and the data has {sampling_rate:g}. "
                "Resample the data, or make a new FilterBank without a sampling_rate."
            )

    def forward(self, inputs: Tensor) -> Tensor:
        require_windows(self, inputs, self.channels)
        # In parts, since the working arrays are many times the size of the inputs.
        rows = max(_CHANNELS_AT_ONCE // inputs.shape[1], 1)
        parts = [inputs] if torch.compiler.is_exporting() else inputs.split(rows)
        powers = torch.cat([self.log_powers(part) for part in parts]).flatten(1)
        return self.projection(powers.to(self.projection.weight.dtype))

    @full_precision
    def log_powers(self, inputs: Tensor) -> Tensor:
        """`[batch, bands, spatial_filters + 1]`. The last is relative to the background."""
        frequencies, spectra = self._spectra(inputs)
        weights = self._band_weights(frequencies)
        filtered = self.spatial.flatten(0, 1).to(spectra) @ spectra.transpose(0, 1).flatten(1)
        squares = filtered.square().view(self.bands, -1, len(frequencies))
        powers = (weights[:, None] @ squares.mT).view(self.bands, -1, inputs.shape[0], 2).sum(-1)
        relative = _relative_powers(spectra) @ weights.T
        both = torch.cat([powers.permute(2, 0, 1), relative[..., None]], dim=-1)
        return (both + _LEAST_POWER).log()

    @full_precision
    def band_covariances(self, inputs: Tensor) -> Tensor:
        """`[batch, bands, channels, channels]`: each band's C."""
        frequencies, spectra = self._spectra(inputs)
        return _covariances(spectra, self._band_weights(frequencies))

    @torch.no_grad()
    def filters(self) -> Filters:
        """A filter's importance is the length of its column in the linear layer."""
        lengths = self.projection.weight.float().norm(dim=0).view(self.bands, -1)
        importance = lengths[:, :-1] + lengths[:, -1:] / self.spatial_filters
        centres, widths = self._centres_and_widths()
        unit = "Hz" if self.sampling_rate else "cycles per 100 samples"
        return Filters(centres, widths, self.spatial.detach(), importance, unit)

    def get_extra_state(self) -> Tensor:
        """The rate goes with the weights, since a config leaves it to the data."""
        return torch.tensor(self.sampling_rate or 0, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.sampling_rate, self._is_loaded = float(state) or None, True

    @property
    def _rate(self) -> float:
        return self.sampling_rate or _NOMINAL_RATE

    @property
    def _spacing(self) -> float:
        return (min(self.highest, _TOP_SHARE * self._rate) - self.lowest) / (self.bands - 1)

    def _is_untrained(self) -> bool:
        return not self._is_loaded and (self.shifts.is_meta or not self.shifts.any())

    def _make_layers(self, channels: int) -> None:
        require_at_least(1, channels=channels)
        if not self._spacing > 0:
            raise InputError(
                f"lowest is {self.lowest:g}, and must be below both highest ({self.highest:g}) and "
                f"{_TOP_SHARE} of the sampling rate ({self._rate:g}). Lower it."
            )
        self.channels = channels
        # Both are in units of the spacing, so that one learning rate suits any range of bands.
        self.shifts = nn.Parameter(torch.zeros(self.bands))
        self.log_widths = nn.Parameter(torch.zeros(self.bands))
        shape = self.bands, self.spatial_filters, channels
        self.spatial = nn.Parameter(torch.randn(shape) / channels**0.5)
        self.projection = nn.Linear(self.bands * (self.spatial_filters + 1), self.features)

    def _centres_and_widths(self) -> tuple[Tensor, Tensor]:
        shifts, log_widths = at_least_float32(self.shifts), at_least_float32(self.log_widths)
        places = torch.arange(self.bands, device=shifts.device) + shifts
        return self.lowest + self._spacing * places, self._spacing * log_widths.exp()

    def _band_weights(self, frequencies: Tensor) -> Tensor:
        return _gaussians(frequencies, *self._centres_and_widths())

    def _spectra(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The frequencies, and `[batch, channels, 2, frequencies]`: real and imaginary parts."""
        require_windows(self, inputs, self.channels)
        taper = _tukey(inputs.shape[-1], inputs)
        # Short windows are padded, so that there are about as many frequencies as bands.
        size = max(len(taper), 64 * round(self._rate / self._spacing / 64))
        top = self.lowest + self._spacing * (self.bands + 3)
        count = min(int(top * size / self._rate), size // 2) + 1
        centred = inputs - inputs.mean(-1, keepdim=True)
        spectra = torch.fft.rfft(centred * (taper / taper.norm()), size)[..., :count]
        frequencies = torch.arange(count, device=inputs.device).to(inputs) * (self._rate / size)
        return frequencies, torch.stack([spectra.real, spectra.imag], dim=2)


def _tukey(length: int, like: Tensor) -> Tensor:
    """Flat, with cosine ends. It tells close frequencies apart better than a Hann window."""
    places = (torch.arange(length, device=like.device).to(like) + 0.5) / length
    rise = (torch.minimum(places, 1 - places) / (_TAPERED_SHARE / 2)).clamp(max=1)
    return (rise * (math.pi / 2)).sin().square()


def _gaussians(places: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """`[centres, places]`, with rows that sum to 1."""
    exponents = -0.5 * ((places - centres[:, None]) / widths[:, None]).square()
    # Weights below e⁻³⁰ of the largest would become denormal numbers, which are slow.
    return (exponents - exponents.amax(1, keepdim=True)).clamp(min=-30).softmax(1)


def _covariances(spectra: Tensor, weights: Tensor) -> Tensor:
    """`[batch, len(weights), channels, channels]`: weighted means of the real cross-spectra."""
    rows = spectra.flatten(2)
    weighted = (weights.repeat(1, 2)[:, None] * rows[:, None]).flatten(1, 2)
    return (weighted @ rows.mT).unflatten(1, (len(weights), -1))


def _relative_powers(spectra: Tensor) -> Tensor:
    """`[batch, frequencies]`: xᴴB⁻¹x, with B⁻¹ interpolated between evenly spaced frequencies."""
    _, channels, _, count = spectra.shape
    places = torch.linspace(0, _BACKGROUNDS - 1, count, device=spectra.device).to(spectra)
    knots = torch.arange(_BACKGROUNDS, device=spectra.device).to(spectra)
    weights = _gaussians(places, knots, torch.full_like(knots, 0.8))
    rows, shares = spectra.flatten(2), weights.repeat(1, 2)
    ridge = _RIDGE * (rows.square().mean(1) @ shares.T) + _LEAST_POWER
    nearness = (1 - (places - knots[:, None]).abs()).clamp(min=0)
    if channels <= 2 * count:
        identity = torch.eye(channels, device=spectra.device).to(spectra)
        whitening = _whitened(_covariances(spectra, weights), ridge, identity)
        squares = (whitening.flatten(1, 2) @ rows).square()
        powers = squares.view(spectra.shape[0], _BACKGROUNDS, -1, count).sum(2)
    else:  # The same by Woodbury's identity, at a cost that is linear in the channels.
        roots = shares.sqrt()
        grams = roots[:, :, None] * (rows.mT @ rows)[:, None] * roots[:, None]
        # Only the frequencies near a knot read its background.
        near = nearness.repeat(1, 2).topk(2 * (2 * count // (_BACKGROUNDS - 1) + 1)).indices
        near = near.expand(spectra.shape[0], -1, -1)
        columns = grams.gather(3, near[:, :, None].expand(-1, -1, 2 * count, -1))
        units = torch.zeros_like(columns).scatter_(2, near[:, :, None], 1)
        left, right = _whitened(grams, ridge, torch.cat([columns, units], 3)).chunk(2, 3)
        leverages = torch.zeros_like(grams[..., 0]).scatter(2, near, (left * right).sum(2))
        powers = (leverages / shares).unflatten(2, (2, count)).sum(2)
    return (powers * nearness).sum(1)


def _whitened(matrices: Tensor, ridge: Tensor, columns: Tensor) -> Tensor:
    """L⁻¹ × `columns`, where L Lᵀ is each matrix plus its ridge."""
    identity = torch.eye(matrices.shape[-1], device=matrices.device).to(matrices)
    factors = torch.linalg.cholesky_ex(matrices + ridge[..., None, None] * identity).L
    return torch.linalg.solve_triangular(factors, columns, upper=False)
