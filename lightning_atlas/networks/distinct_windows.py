"""Convolutions that compute each distinct window of a batch once.

Game frames are mostly background and repeated sprites, so only a few of the windows that a
convolution slides over differ. A feature map is kept as a table of distinct vectors and a grid of
row numbers. Autograd sums the gradient of each row over its uses, so training is unchanged too.
"""

from math import gcd
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_atlas.products import linear, product

# Odd 64-bit multipliers. Two different windows share a hash about once in 2⁶⁴ comparisons.
_MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=(3, 64), dtype=np.uint64) | 1
_FRAMES_AT_ONCE, _WINDOWS_AT_ONCE = 32, 512


class TableMap(NamedTuple):
    """The feature map whose vector at `[b, y, x]` is `table[rows[b, y, x]]`."""

    table: Tensor
    rows: Tensor

    def dense(self) -> Tensor:
        """`[batch, channels, height, width]`, stored channels-last."""
        vectors = self.table.index_select(0, self.rows.flatten())
        return vectors.unflatten(0, self.rows.shape).permute(0, 3, 1, 2)


def convolve_pixels(
    frames: Tensor, layer: nn.Conv2d, max_share: float, shades: Tensor | None = None
) -> TableMap | None:
    """`relu(layer(frames / 255))`, or of `shades[frames]`, for one-channel uint8 frames on the CPU.

    None if more than `max_share` of the windows are distinct, when a plain convolution is faster.
    """
    size, stride = layer.kernel_size[0], layer.stride[0]
    pixels = frames[:, 0].contiguous()
    word = gcd(size, stride, pixels.shape[2], 8)  # Hash several pixels at a time.
    words = pixels.numpy().view(f"u{word}")
    # Rows first, since that shrinks the array most, and a few frames at a time, to stay in cache.
    parts = np.array_split(words, -(-len(words) // _FRAMES_AT_ONCE))
    columns = (_hash_along(part, 1, size, stride) for part in parts)
    hashes = np.concatenate([_hash_along(c, 2, size // word, stride // word) for c in columns])
    examples, rows = _distinct(hashes)
    if len(examples[0]) > max_share * rows.numel():
        return None
    windows = _windows(pixels, layer)[examples].flatten(1)
    values = windows.to(layer.weight.dtype) / 255 if shades is None else shades[windows.long()]
    # Not our `linear`: each batch has another number of windows, and oneDNN keeps each shape.
    return TableMap(F.linear(values, _matrix(layer), layer.bias).relu_(), rows)


def convolve(inputs: TableMap, layer: nn.Conv2d) -> TableMap:
    """`relu(layer(inputs))` for a square convolution without padding."""
    size, stride = layer.kernel_size[0], layer.stride[0]
    numbers = inputs.rows.numpy().view(np.uint64)
    examples, rows = _distinct(_hash_along(_hash_along(numbers, 2, size, stride), 1, size, stride))
    members = _windows(inputs.rows, layer)[examples]
    table = _LinearOfRows.apply(inputs.table, members.flatten(1), _matrix(layer), layer.bias)
    return TableMap(table.relu_(), rows)


class _LinearOfRows(torch.autograd.Function):
    """`linear(table[members].flatten(1), weight, bias)`, a few windows at a time.

    The windows of a batch fill tens of megabytes. Making them again in the backward pass, while
    they fit the processor's cache, is faster than storing them.
    """

    @staticmethod
    def forward(table: Tensor, members: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        parts = members.split(_WINDOWS_AT_ONCE)
        return torch.cat([linear(_joined(table, rows), weight, bias) for rows in parts])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        table, members, weight = ctx.saved_tensors
        of_table, of_weight = torch.zeros_like(table), torch.zeros_like(weight)
        parts = members.split(_WINDOWS_AT_ONCE), gradient.split(_WINDOWS_AT_ONCE)
        for rows, part in zip(*parts, strict=True):
            of_weight += product(part.T, _joined(table, rows))
            of_table.index_add_(0, rows.flatten(), product(part, weight).view(-1, table.shape[1]))
        return of_table, None, of_weight, gradient.sum(0)


def _joined(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.flatten()).view(len(rows), -1)


def _hash_along(values: np.ndarray, axis: int, size: int, stride: int) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(values, size, axis)
    windows = windows[(*[slice(None)] * axis, slice(None, None, stride))]
    hashes = windows[..., 0] * _MULTIPLIERS[axis, :1]
    for offset in range(1, size):
        hashes += windows[..., offset] * _MULTIPLIERS[axis, offset : offset + 1]
    hashes ^= hashes >> 32  # Products carry differences only upward, so fold them back down.
    return hashes


def _distinct(hashes: np.ndarray) -> tuple[tuple[Tensor, ...], Tensor]:
    """Where one example of each distinct hash is, and each hash's number among them."""
    # Most windows equal the first frame's, and need not be sorted.
    is_new = hashes != hashes[:1]
    is_new[0] = True
    places = np.flatnonzero(is_new)
    distinct, numbers = np.unique(hashes.ravel()[places], return_inverse=True)
    examples = np.empty(len(distinct), dtype=np.int64)
    examples[numbers] = places
    rows = np.tile(numbers[: hashes[0].size], len(hashes))
    rows[places] = numbers
    coordinates = tuple(map(torch.from_numpy, np.unravel_index(examples, hashes.shape)))
    return coordinates, torch.from_numpy(rows.reshape(hashes.shape))


def _windows(grid: Tensor, layer: nn.Conv2d) -> Tensor:
    size, stride = layer.kernel_size[0], layer.stride[0]
    return grid.unfold(1, size, stride).unfold(2, size, stride)


def _matrix(layer: nn.Conv2d) -> Tensor:
    """Its weight, for windows that are flattened with the channels last."""
    return layer.weight.permute(0, 2, 3, 1).flatten(1)
