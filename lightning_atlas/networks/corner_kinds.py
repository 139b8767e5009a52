"""The corners of a frame's objects, sorted into kinds that tell sprites and their places apart.

A corner is a foreground pixel whose left and upper neighbours both have another shade. Each
corner has a shape kind and a cell kind for its row, and the same for its column.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

NUM_KINDS = 1_048_573
"""For shapes, and as many for cells. A kind is a remainder by this prime, so a few coincide."""
_SHAPE_SIDE = 5
_BAND_HEIGHT, _BAND_WIDTH = 16, 20
_SHADES = 256


def is_corner(shades: Any) -> Any:
    """For a tensor or array `[batch, channels, height, width]`, in which 0 is the background."""
    found = shades != 0
    found[..., 1:] &= shades[..., 1:] != shades[..., :-1]
    found[..., 1:, :] &= shades[..., 1:, :] != shades[..., :-1, :]
    return found


def corner_kinds(shades: Tensor, pixels: Tensor) -> Tensor:
    """`[2, 2, pixels]`: the shape kinds and then the cell kinds, each by row and by column.

    A shape is the shade, and which of the 5×5 pixels below and to the right share it. A cell is
    the shade, and a band across the other axis, which ties an object's x to its y.
    """
    _, channels, height, width = shades.shape
    plane, y, x = pixels // (height * width), pixels // width % height, pixels % width
    margin = _SHAPE_SIDE - 1
    padded = pad(shades, (0, margin, 0, margin)).flatten()
    start = (plane * (height + margin) + y) * (width + margin) + x
    shade, shape = padded.index_select(0, start), torch.zeros_like(pixels)
    for down, right in product(range(_SHAPE_SIDE), repeat=2):
        neighbour = padded[down * (width + margin) + right :].index_select(0, start)
        shape = 2 * shape + (neighbour == shade)
    contexts = torch.stack([shape, shape, x // _BAND_WIDTH, y // _BAND_HEIGHT]).unflatten(0, (2, 2))
    coloured = (contexts * _SHADES + shade) * channels + plane % channels
    return (coloured * (height + width) + torch.stack([y, height + x])) % NUM_KINDS
