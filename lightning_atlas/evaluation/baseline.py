"""The baseline: what a careful user would try before training anything."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_atlas import distributed
from lightning_atlas.contracts import HasBenchmark, inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.digests import weights_digest
from lightning_atlas.evaluation.gathering import gathered
from lightning_atlas.evaluation.splits import Splits
from lightning_atlas.networks.window_features import band_means, cosines
from lightning_atlas.precision import full_precision
from lightning_atlas.spectral.rayleigh_ritz import principal_directions
from lightning_atlas.spectral.spectrum import with_columns

Features = Callable[[Tensor], Tensor]

_NUM_COMPONENTS, _FITTED_INPUTS = 128, 4096
_MOST_VALUES = 4096  # Larger inputs are averaged down to about this many.
_ROUNDING = 1e-7  # A channel that varies by less than this share of its mean is constant.
_LEAST_POWER = 1e-4  # Each channel is scaled to a variance near 1.


class Baseline(nn.Module):
    """The leading principal components of some plain features of the inputs. It runs on the CPU.

    Args:
        kind: What the features are, in words.
        features: Computes them, `[batch, n]`.
        sample: Those of some training inputs.
    """

    def __init__(self, kind: str, features: Features, sample: Tensor) -> None:
        super().__init__()
        self.kind, self.features = kind, features
        directions = principal_directions(sample, _NUM_COMPONENTS)
        directions = with_columns(directions, max(directions.shape[1], 1)).to(sample)
        self.centre = nn.Buffer(sample.mean(0))
        self.directions = nn.Buffer(distributed.first_tensor(directions))
        self.digest = distributed.first_value(weights_digest(self))

    @full_precision
    def forward(self, inputs: Tensor) -> Tensor:
        return (self.features(inputs) - self.centre) @ self.directions


def baselines_of(data: Splits) -> list[Baseline]:
    """The candidates, fitted on training inputs. A benchmark has published baselines instead."""
    if isinstance(data.datamodule, HasBenchmark) and data.datamodule.benchmark().protocol:
        return []
    example = data.example()
    is_numbers = example.is_floating_point() or (example.dtype == torch.uint8 and example.ndim > 1)
    if not (is_numbers and data.has("train")):  # Whole numbers may be tokens.
        return []
    # Our DataModules have scaled each channel, and an image's channels share their unit.
    needs_scaling = example.ndim in (2, 3) and not data.is_ours
    shapes = {inputs_of(b).shape[1:] for b in _training_inputs(data)} if needs_scaling else set()
    if len({shape[0] for shape in shapes}) > 1:
        return []  # Padded sequences have no channels along that axis.
    shape = _reduced_shape(example)
    raw = {3: "the raw windows", 4: "the pixels"}.get(example.ndim, "the inputs")
    scaled = _standardiser(data, example.shape) if needs_scaling else _as_numbers
    kinds = {raw: lambda inputs: _pooled(scaled(inputs), shape)}
    if example.ndim == 3 and example.shape[2] > 1:
        kinds["means and band powers"] = lambda x: _means_and_powers(scaled(x), example.shape[2])
    if example.ndim == 3 and len(shapes) == 1 and example.shape[1] > example.shape[2]:
        by_last = _standardiser(data, example.shape, axis=2)  # As recurrent networks take them.
        kinds["means and band powers with time first"] = lambda x: _means_and_powers(
            by_last(x), example.shape[1]
        )

    batches = _training_inputs(data)
    samples = gathered(batches, lambda batch: [f(inputs_of(batch)) for f in kinds.values()])
    return [Baseline(*kind, sample) for kind, sample in zip(kinds.items(), samples, strict=False)]


def _training_inputs(data: Splits) -> Iterable[Any]:
    """Labelled ones if they can be had, since the views of an image are augmented."""
    if data.variables and not data.loaders:
        with suppress(InputError):  # A spectrum stands without them, and a probe has refused them.
            return data.labelled("train", _FITTED_INPUTS)[0]
    return data.inputs("train", _FITTED_INPUTS)


def _standardiser(data: Splits, shape: torch.Size, axis: int = 1) -> Features:
    """Gives each channel a variance of 1, so that its unit cannot hide it from the components.

    The channels are moved from `axis` to 1. If that axis is time after all, its length may vary.
    """
    count = shape[axis]

    def channels_last(inputs: Tensor) -> Tensor:
        values = _as_numbers(inputs).movedim(axis, -1)
        return values if values.shape[-1] == count else F.adaptive_avg_pool1d(values, count)

    def moments(batch: Any) -> list[Tensor]:
        values = channels_last(inputs_of(batch)).double()
        return [*torch.var_mean(values.reshape(len(values), -1, count), 1, correction=0)]

    variances, means = gathered(_training_inputs(data), moments)
    centre, spread = means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt()
    spread = spread.where(spread > _ROUNDING * centre.abs(), 1)
    return lambda inputs: ((channels_last(inputs) - centre) / spread).movedim(-1, 1).float()


def _as_numbers(inputs: Tensor) -> Tensor:
    values = inputs.cpu().to_dense()
    return values.float().nan_to_num(0, 0, 0) / (255 if values.dtype == torch.uint8 else 1)


def _reduced_shape(inputs: Tensor) -> list[int]:
    """One input as `[channels, height, width]`, with its last two sides shrunk if it is large."""
    channels, height, width = _as_planes(inputs).shape[1:]
    shrink = min(_MOST_VALUES / prod(inputs.shape[1:]), 1)
    if inputs.ndim < 4:  # Neighbouring channels, or entries of a vector, are not alike.
        return [channels, height, max(round(width * (shrink if inputs.ndim == 3 else 1)), 1)]
    return [channels, *(max(round(side * shrink**0.5), 1) for side in (height, width))]


def _as_planes(inputs: Tensor) -> Tensor:
    return inputs.reshape(len(inputs), -1, *[1, 1, *inputs.shape[1:]][-2:])


def _pooled(inputs: Tensor, shape: list[int]) -> Tensor:
    """Inputs of any size give the same number of values."""
    planes = _as_planes(inputs)
    is_same = list(planes.shape[1:]) == shape
    return (planes if is_same else F.adaptive_avg_pool3d(planes, shape)).flatten(1)  # type: ignore[arg-type]


def _means_and_powers(windows: Tensor, length: int) -> Tensor:
    windows = windows if windows.shape[2] == length else F.adaptive_avg_pool1d(windows, length)
    powers = band_means(cosines(windows).square())
    return torch.cat([windows.mean(2, keepdim=True), (powers + _LEAST_POWER).log()], 2).flatten(1)
