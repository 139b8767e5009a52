"""SimCLR's augmentation (Chen et al., 2020) on whole batches, with new parameters for each image.

Parameters are drawn on the host, with torchvision's distributions. The pixels are touched only on
their own device. Nothing is read back from it, and on a GPU all shapes are fixed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.errors import InputError

JITTER_PROBABILITY = 0.8
MAX_ASPECT_RATIO = 4 / 3
CROP_ATTEMPTS = 10

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


class ViewParameters(NamedTuple):
    """All that is random about a view, with one row for each image."""

    box: np.ndarray
    """`[images, 4]`: the crop's top, left, height and width, in pixels."""
    flip: np.ndarray
    jitter: np.ndarray
    """Whether the image gets the colour jitter at all."""
    order: np.ndarray
    """`[images, 4]`: a permutation of the columns of `amounts`."""
    amounts: np.ndarray
    """`[images, 4]`: factors of brightness, contrast and saturation, and the turn of the hue."""
    greyscale: np.ndarray

    def rows(self, index: slice | np.ndarray) -> "ViewParameters":
        return ViewParameters(*(field[index] for field in self))


@dataclass(frozen=True)
class Augmentation:
    """The distribution of views: a resized crop, a flip, colour jitter, then greyscale."""

    min_crop_area: float = 0.08
    flip_probability: float = 0.5
    colour_strength: float = 0.5
    greyscale_probability: float = 0.2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value <= 1:
                raise InputError(f"{name} must be between 0 and 1, but it is {value}.")

    def draw(self, rng: np.random.Generator, count: int, side: int) -> ViewParameters:
        """Parameters for `count` square images of `side` pixels."""
        spans = self.colour_strength * np.array([0.8, 0.8, 0.8, 0.2])
        return ViewParameters(
            box=self._draw_boxes(rng, count, side),
            flip=rng.random(count) < self.flip_probability,
            jitter=rng.random(count) < JITTER_PROBABILITY,
            order=rng.random((count, 4)).argsort(axis=1),
            amounts=np.array([1, 1, 1, 0]) + spans * rng.uniform(-1, 1, (count, 4)),
            greyscale=rng.random(count) < self.greyscale_probability,
        )

    def _draw_boxes(self, rng: np.random.Generator, count: int, side: int) -> np.ndarray:
        area = side**2 * rng.uniform(self.min_crop_area, 1, (count, CROP_ATTEMPTS))
        ratio = MAX_ASPECT_RATIO ** rng.uniform(-1, 1, (count, CROP_ATTEMPTS))
        sizes = np.sqrt(np.stack([area / ratio, area * ratio], axis=2)).round().astype(np.int64)
        fits = (sizes.min(axis=2) > 0) & (sizes.max(axis=2) <= side)
        first_fit = sizes[np.arange(count), fits.argmax(axis=1)]
        size = np.where(fits.any(axis=1, keepdims=True), first_fit, side)
        return np.concatenate([rng.integers(side - size + 1), size], axis=1)


def augment(images: Tensor, parameters: ViewParameters, size: int) -> Tensor:
    """uint8 `[batch, 1 or 3, height, width]` to uint8 `[batch, 1 or 3, size, size]`."""
    views = _resized_crop(images.float(), parameters, size)
    has_colour = views.shape[1] == 3
    for slot, (due, amounts) in enumerate(zip(*_blend_slots(parameters, has_colour), strict=True)):
        if has_colour and slot == _HUE:
            views = _adjust(views, parameters.jitter, _hue, parameters.amounts[:, _HUE:])
        views = _adjust(views, due, _blend, amounts)
    if has_colour:
        views = _adjust(views, parameters.greyscale, _greyscale, parameters.amounts[:, :0])
    return views.round_().to(torch.uint8)


def _blend_slots(parameters: ViewParameters, has_colour: bool) -> tuple[np.ndarray, np.ndarray]:
    """`[slots, images]`: whether a blend is due, and `[slots, images, 3]`: its amounts.

    Each image has its own order of adjustments. All but the hue's are blends, so three slots
    before the hue and three after it hold any order.
    """
    turns, images = parameters.order.argsort(axis=1), np.arange(len(parameters.order))
    due = np.zeros((2 * _HUE, len(images)), bool)
    amounts = np.zeros((*due.shape, 3), np.float32)
    for kind in (_BRIGHTNESS, _CONTRAST, _SATURATION) if has_colour else (_BRIGHTNESS, _CONTRAST):
        slots = turns[:, kind] + (_HUE - 1) * (turns[:, kind] > turns[:, _HUE])
        factor = parameters.amounts[:, kind].astype(np.float32)
        shares = [(1 - factor) * (kind == target) for target in (_CONTRAST, _SATURATION)]
        due[slots, images] = parameters.jitter
        amounts[slots, images] = np.stack([factor, *shares], axis=1)
    return due, amounts


def _adjust(
    views: Tensor, due: np.ndarray, adjust: Callable[..., Tensor], amounts: np.ndarray
) -> Tensor:
    """`adjust(views, *columns of amounts)` for the images that it is `due` on."""
    amounts = amounts.astype(np.float32).T[..., None, None, None]
    if views.is_cpu and not torch.compiler.is_compiling():  # Here skipping images saves time.
        rows = torch.from_numpy(np.flatnonzero(due))
        adjusted = adjust(views.index_select(0, rows), *torch.from_numpy(amounts[:, due]))
        return views.index_copy_(0, rows, adjusted)
    adjusted = adjust(views, *_beside(views, amounts).unbind())
    return torch.where(_beside(views, due[:, None, None, None]), adjusted, views)


def _beside(tensor: Tensor, array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(tensor.device, non_blocking=True)


def _resized_crop(images: Tensor, parameters: ViewParameters, size: int) -> Tensor:
    """Resampling is linear along each axis, so crop, resize and flip are two matrix products."""
    batch, channels, height, width = images.shape
    top, left, box_height, box_width = _beside(images, parameters.box.astype(np.float32)).T
    forwards = (torch.arange(size, device=images.device) + 0.5).expand(batch, -1)
    flip = _beside(images, parameters.flip)[:, None]
    rows = _resampling(top, box_height, forwards, height)
    columns = _resampling(left, box_width, torch.where(flip, size - forwards, forwards), width)
    narrowed = images.reshape(batch, channels * height, width) @ columns.mT
    return rows[:, None] @ narrowed.view(batch, channels, height, size)


def _resampling(start: Tensor, length: Tensor, outputs: Tensor, num_pixels: int) -> Tensor:
    """`[batch, outputs, num_pixels]` antialiased bilinear weights, zero outside the crop."""
    start, length = start[:, None, None], length[:, None, None]
    step = length / outputs.shape[1]
    reach = step.clamp(min=1)
    pixels = torch.arange(num_pixels, device=start.device) + 0.5 - start
    inside = ((pixels > 0) & (pixels < length)).float()
    distance = (pixels / reach - outputs[:, :, None] * (step / reach)).abs_()
    weights = distance.neg_().add_(inside).clamp_(min=0)
    return weights.div_(weights.sum(dim=2, keepdim=True))


# The adjustments take pixels in [0, 255].


def _luma(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _greyscale(images: Tensor) -> Tensor:
    return _luma(images).expand_as(images)


def _blend(images: Tensor, factor: Tensor, mean_share: Tensor, grey_share: Tensor) -> Tensor:
    """Brightness blends with black, contrast with the mean grey, and saturation with the grey."""
    mean = _luma(images.mean(dim=(2, 3), keepdim=True))
    offset = (_luma(images) * grey_share).add_(mean * mean_share)
    return (images * factor).add_(offset).clamp_(0, 255)


def _hue(images: Tensor, turn: Tensor) -> Tensor:
    """A turn of the HSV hue, which keeps each pixel's largest and smallest channel value."""
    red, green, blue = images.split(1, dim=1)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    chroma = high - low
    # The way from red to cyan is three edges of the hue hexagon: the middle channel rises, red
    # falls, the last channel rises. Adding up the progress along each needs no branches.
    progress = (high - red).add_(green).add_(blue).sub_(low, alpha=2)
    hue = progress.div_(chroma.clamp(min=1e-6).mul_(6)).copysign_(green - blue)
    # A channel is full within a sixth of a turn of its own hue, and empty beyond a third.
    own_hues = torch.arange(3, device=images.device).view(3, 1, 1) / 3
    offset = (hue + (turn + 2 - own_hues)).frac_()
    fullness = offset.sub_(0.5).abs_().mul_(6).sub_(1).clamp_(0, 1)
    return fullness.mul_(chroma).add_(low).clamp_(0, 255)
