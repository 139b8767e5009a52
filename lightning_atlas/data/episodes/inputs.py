"""From stored frames to a model's inputs: scaled as in training, and stacked in their episode."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.data.scaling import USUAL_LIMIT, centre_and_scale, limited
from lightning_atlas.data.source import at_most
from lightning_atlas.errors import InputError
from lightning_atlas.gpu.resident import Reader
from lightning_atlas.networks.foreground import BACKGROUND_FRAMES
from lightning_atlas.playing.observations import as_pixels, as_vectors

_MOST_SCALING_FRAMES = 100_000
_FRAMES_AT_ONCE = 1024
_FEWEST_LEVELS = 16
_ONE, _BYTE = 1.001, 255.5  # With room for rounding.


class Inputs:
    """Prepares the frames of unbroken stretches of these `lengths` as `preparation` says.

    That has `frame_shape`, and perhaps `frame_stack`; the `centre` and `scale` of vectors, or the
    pixels' background as `centre`; and the `range` of pixels that are not bytes.
    """

    def __init__(self, read: Reader, lengths: np.ndarray, preparation: Mapping[str, Any]) -> None:
        self._starts, self._shape = lengths.cumsum() - lengths, preparation["frame_shape"]
        example = read(np.zeros(1, np.int64))[0]
        if list(example.shape) != self._shape:
            raise InputError(
                f"The checkpoint was trained on frames of shape {self._shape}, and these have "
                f"{list(example.shape)}. Use the run's observation, image_size and grey."
            )
        self._earlier = np.arange(1 - preparation.get("frame_stack", 1), 1)
        self._range, self._clip = None, preparation.get("clip", USUAL_LIMIT)  # As older states did.
        if example.ndim > 1 and example.is_floating_point():
            self._range = _checked_range(read, lengths.sum(), preparation.get("range"))
        dtype = torch.float32 if example.ndim == 1 else torch.uint8
        lists = (preparation.get(name) for name in ("centre", "scale"))
        self._fitted = [
            torch.tensor(values, dtype=dtype).view_as(example) for values in lists if values
        ]

    def __call__(self, read: Reader, rows: np.ndarray) -> Tensor:
        """Each frame after those before it. An episode's first stands in for earlier ones."""
        firsts = self._starts[self._starts.searchsorted(rows, side="right") - 1]
        frames = read(np.maximum(rows[:, None] + self._earlier, firsts[:, None]).ravel())
        frames = _as_bytes(frames, self._range)
        # They stay on the device, since a copy at every step would wait for it.
        fitted = self._fitted = [values.to(frames.device) for values in self._fitted]
        if frames.ndim == 2:
            frames = limited((frames - fitted[0]) / fitted[1], self._clip)
        elif fitted:
            frames = frames.maximum(fitted[0]) - frames.minimum(fitted[0])
        return frames.reshape(len(rows), -1, *self._shape[1:])


def fit_scaling(read: Reader, training: np.ndarray, subtract_background: bool) -> dict[str, Any]:
    """What `Inputs` needs, from the `training` frames."""
    example = read(training[:1])[0]
    fitted: dict[str, Any] = {"frame_shape": list(example.shape), "centre": [], "scale": []}
    if example.ndim == 1:
        values = read(at_most(training, _MOST_SCALING_FRAMES)).numpy()
        centre, scale = zip(*map(centre_and_scale, values.T), strict=True)
        return fitted | {"centre": list(centre), "scale": list(scale), "clip": None}
    if example.is_floating_point():
        lows, highs = _extents(read, training)
        low, high = float(lows.min()), float(highs.max())
        white = 1 if high <= _ONE else 255
        is_usual = low >= 0 and low + white / _FEWEST_LEVELS <= high <= _BYTE
        fitted["range"] = [0, white] if is_usual else [low, high if high > low else low + 1]
        span = np.quantile(highs, 0.9) - np.quantile(lows, 0.1)
        if not is_usual and 0 < span < (high - low) / _FEWEST_LEVELS:
            raise InputError(
                f"A few frames have pixels from {low:.4g} to {high:.4g}, and in that range most "
                f"would keep under {_FEWEST_LEVELS} levels. Clip those pixels, or give uint8."
            )
    if subtract_background:
        sample = _as_bytes(read(at_most(training, BACKGROUND_FRAMES)), fitted.get("range"))
        # Not the median: a distance from that gives lighter and darker things one level.
        middle = sample.median(0).values.short()
        changes = (sample - middle).abs_().flatten(1).median(1).values
        dark, light = sample[changes <= 2 * changes.median()].aminmax(dim=0)  # Without flashes.
        is_dark = (middle - dark).sum((1, 2), True) <= (light - middle).sum((1, 2), True)
        fitted["centre"] = dark.where(is_dark, light).flatten().tolist()
    return fitted


def raw_frames(raw: Any, shape: Sequence[int]) -> np.ndarray:
    """A sequence of images at any size, or of vectors if `shape` has one side."""
    if not (is_list(raw) and len(raw)):
        raise InputError("Give one episode, as an array or a list with at least one frame.")
    raw = raw.numpy(force=True) if isinstance(raw, Tensor) else raw
    first, found = np.shape(raw[0]), f"the episode has shape {[len(raw), *np.shape(raw[0])]}"
    if len(shape) == 1:
        if (frames := as_vectors(raw, "The episode")).shape[1] != shape[0]:
            raise InputError(
                f"The model takes observations of {shape[0]} values, and {found}. Give [steps, "
                f"{shape[0]}], flattened as by gymnasium.spaces.flatten."
            )
        return frames
    if first == tuple(shape):  # As the model's own batches are. Each channel is an image.
        planes = [as_pixels(plane, (1, *shape[1:]), "A frame") for image in raw for plane in image]
        return np.reshape(planes, (len(raw), *shape))
    if len(first) < 2 or (len(first) == 2 and first[1] <= 4):
        raise InputError(
            f"The model takes images, and {found}. Give [steps, height, width, channels], as in "
            "[env.render()] for one step."
        )
    return np.stack([as_pixels(image, shape, f"Frame {i}") for i, image in enumerate(raw)])


def is_list(value: Any) -> bool:
    """Whether it is a list, an array or anything else with rows."""
    is_sized = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, str | Mapping)


def _checked_range(read: Reader, count: int, trained: Sequence[float] | None) -> Sequence[float]:
    """A model that was trained on bytes takes values from 0 to 255, or from 0 to 1."""
    lows, highs = _extents(read, rows := np.arange(count))
    low, high = lows.min(), highs.max()
    if not trained and high == 1 and not any(part.frac().any() for part in _in_parts(read, rows)):
        raise InputError(
            "These frames have whole numbers up to 1, which could be white or nearly black. "
            "Give uint8, as in training."
        )
    black, white = trained or (0, 1 if high <= _ONE else 255)
    room = white - black if trained else _BYTE - 255
    if not (black - room <= low and high <= white + room):
        raise InputError(
            f"These frames have pixels from {low:.4g} to {high:.4g}, far outside the range of the "
            f"training frames, {black:.4g} to {white:.4g}. Scale them alike, or give uint8."
        )
    return black, white


def _extents(read: Reader, rows: np.ndarray) -> np.ndarray:
    """`[2, rows]`: each frame's lowest and highest value."""
    parts = (frames.flatten(1).numpy(force=True) for frames in _in_parts(read, rows))
    return np.hstack([[part.min(1), part.max(1)] for part in parts]).astype(float)


def _in_parts(read: Reader, rows: np.ndarray) -> Iterator[Tensor]:
    return map(read, np.array_split(rows, len(rows) // _FRAMES_AT_ONCE + 1))


def _as_bytes(frames: Tensor, pixel_range: Sequence[float] | None) -> Tensor:
    if pixel_range is None:
        return frames
    black, white = pixel_range
    return ((frames - black) * (255 / (white - black))).round_().clamp_(0, 255).to(torch.uint8)
