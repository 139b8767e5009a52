"""A model's own preparation of images, for whole batches on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from lightning_atlas.precision import at_least_float32

_TOLERANCE = 1 / 255


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, and standardise each channel."""

    resize: Sequence[int]
    """The height and the width, or one length for the shorter side."""
    crop: Sequence[int]
    interpolation: str
    mean: Sequence[float]
    std: Sequence[float]
    rounds_margin: bool
    """torchvision rounds half of an odd margin to the even number, and transformers floors it."""

    @property
    def keeps_proportions(self) -> bool:
        return len(self.resize) == 1

    def at_size(self, side: int) -> Self:
        """The same framing, for a network that gets `side` × `side` pixels."""
        sides = zip(self.resize, self.crop, strict=False)
        return replace(self, resize=[a * side // b for a, b in sides], crop=[side, side])

    def __call__(self, images: Tensor) -> Tensor:
        """`images` are `[batch, channels, height, width]` in [0, 1]. Grey ones may have 1."""
        pixels, size = at_least_float32(images), list(self.resize)
        if self.keeps_proportions:
            size = [size[0] * side // min(images.shape[2:]) for side in images.shape[2:]]
        pixels = self._resized(self._resized(pixels, pixels.shape[2], size[1]), *size)
        top, left = (
            round((whole - kept) / 2) if self.rounds_margin else (whole - kept) // 2
            for whole, kept in zip(size, self.crop, strict=True)
        )
        pixels = pixels[..., top : top + self.crop[0], left : left + self.crop[1]]
        channels = zip(self.mean, self.std, strict=True)
        pixels = pixels.expand(-1, len(self.mean), -1, -1)
        standardised = [(pixels[:, i] - mean) / std for i, (mean, std) in enumerate(channels)]
        return torch.stack(standardised, dim=-1).movedim(-1, 1).to(images.dtype)  # Channels last.

    def _resized(self, pixels: Tensor, height: int, width: int) -> Tensor:
        """Pillow rounds to bytes after each axis. On enlarged images, networks notice that."""
        if pixels.shape[2:] == (height, width):
            return pixels
        pixels = interpolate(pixels, (height, width), mode=self.interpolation, antialias=True)
        rounded = pixels.detach().mul(255).add_(0.5).floor_().clamp_(0, 255).div_(255)
        return rounded + (pixels - pixels.detach()) if pixels.requires_grad else rounded

    def agrees_with(self, pipeline: Callable[[Image.Image], Tensor]) -> bool:
        """Whether a library's own `pipeline` makes the same of a trial image."""
        blobs = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
        image = Image.fromarray(blobs).resize((400, 300), Image.Resampling.BICUBIC)
        image = image.convert("L" if len(self.mean) == 1 else "RGB")
        pixels = torch.tensor(np.atleast_3d(np.asarray(image))).movedim(-1, 0) / 255
        ours, theirs = self(pixels[None])[0], pipeline(image)
        if ours.shape != theirs.shape:
            return False
        return bool((ours - theirs).abs().mean() * max(self.std) < _TOLERANCE)
