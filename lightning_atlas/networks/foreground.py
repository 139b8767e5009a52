"""Telling what moves in a frame from its still background."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

NUM_LEVELS = 256
BACKGROUND_FRAMES = 1024
"""How many training frames the background is the median of."""


def as_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (255 * images).round().clamp(0, 255).byte()


def background_of(frames: Tensor) -> Tensor:
    """Each pixel's median over `[frames, channels, height, width]`, in uint8."""
    return as_bytes(frames).median(dim=0).values


def foreground_levels(images: Tensor, background: Tensor) -> Tensor:
    """0 for the background, and else the value plus 1. The two brightest values share a level."""
    pixels = as_bytes(images)
    return (pixels.clamp(max=NUM_LEVELS - 2) + 1) * (pixels != background)


class Foreground(nn.Module):
    """Frames as `shades[levels]`, in which the background is 0 and close greys lie far apart.

    A bright, still background kills a ReLU network's units, and a game tells its objects apart by
    greys that differ little. It suits drawn frames, and not photographs, whose pixels never repeat.
    """

    background: Tensor
    shades: Tensor
    is_fitted: Tensor
    num_fitted_inputs = BACKGROUND_FRAMES

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        # From 0.5 to 2: few pixels are left, so each can be brighter than a raw one.
        shades = (97 * torch.arange(NUM_LEVELS - 1) % 192 + 64) * 2 / 255
        self.register_buffer("shades", torch.cat([torch.zeros(1), shades]))
        self.register_buffer("background", torch.zeros(*input_shape, dtype=torch.uint8))
        self.register_buffer("is_fitted", torch.tensor(False))

    def forward(self, frames: Tensor) -> Tensor:
        """Their uint8 levels, which index `shades`."""
        return foreground_levels(frames, self.background)

    def fit(self, frames: Tensor) -> None:
        self.background.copy_(background_of(frames))
