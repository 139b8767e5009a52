"""A frame as counts of edges: for each shade, where along x and where along y it starts and stops.

Summing over the other axis makes an object's x features the same at any y, and the other way round.
So each position of a sprite is one pattern for a linear probe, where a grid would give hundreds.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lightning_atlas.errors import InputError

_SHADES, _SIDES = 256, 2
_VARIANCE_FLOOR = 0.1
"""As a share of the mean variance. Without it a very rare edge would outweigh the rest."""
_RAREST = 1e-4


class EdgeCounts(nn.Module):
    """`[batch, channels, height, width]` images to `[batch, num_edges]` counts. It has no weights.

    Pixels that equal the background get shade 0. An edge lies between two neighbours of different
    shades, and counts once for each. Its kind is (side, shade, channel, column), or (…, row) if
    one neighbour is above the other. Until `keep_commonest` is called, kinds share the outputs.

    Args:
        input_shape: `[channels, height, width]`.
        num_edges: How many kinds of edge are counted.
    """

    background: Tensor
    slots: Tensor
    """For each kind, its output. `num_edges` stands for none."""
    mean: Tensor
    scale: Tensor
    log_odds: Tensor
    """Of each output being above 0."""

    def __init__(self, input_shape: Sequence[int], num_edges: int) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise InputError(
                "Edges are counted in [channels, height, width] images, and the data has shape "
                f"{list(input_shape)}. Use KernelContrastive."
            )
        self.input_shape, self.num_edges = list(input_shape), num_edges
        channels, height, width = input_shape
        kinds = torch.arange(_SIDES * _SHADES * channels * (height + width), dtype=torch.int32)
        self.register_buffer("background", torch.zeros(*input_shape, dtype=torch.uint8))
        self.register_buffer("slots", kinds % num_edges)
        self.register_buffer("mean", torch.zeros(num_edges))
        self.register_buffer("scale", torch.ones(num_edges))
        self.register_buffer("log_odds", torch.zeros(num_edges))

    def forward(self, images: Tensor) -> Tensor:
        """Images are uint8, or floats in [0, 1]. The counts are int32."""
        shades = _shades(images, self.background)
        counts = shades.new_zeros(shades.shape[0], self.num_edges + 1, dtype=torch.int32)
        if shades.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            rows, kinds = _edges(shades)
            places = rows * counts.shape[1] + self.slots[kinds]
            counts.view(-1).index_add_(0, places, counts.new_ones(len(places)))
        else:  # Shapes that depend on the data would stall a GPU or break a trace.
            for is_edge, kinds in _all_neighbours(shades):
                counts.scatter_add_(1, self.slots[kinds].long(), is_edge.int())
        return counts[:, :-1]

    def standardise(self, counts: Tensor) -> Tensor:
        """Square roots, which keep long edges from swamping small objects, centred and scaled."""
        return counts.to(self.mean.dtype).sqrt_().sub_(self.mean).mul_(self.scale)

    def tally(self, batches: Iterable[Tensor]) -> Tensor:
        """`[4, kinds]`: the sums over the images of 1, and of each count's sign, root and value."""
        sums = torch.zeros(4, len(self.slots), dtype=torch.float64, device="cpu")
        for images in batches:
            rows, kinds = _edges(_shades(images.cpu(), self.background.cpu()))
            places, counts = np.unique((rows * len(self.slots) + kinds).numpy(), return_counts=True)
            powers = torch.from_numpy(np.stack([np.sign(counts), np.sqrt(counts), counts]))
            sums[0] += len(images)
            sums[1:].index_add_(1, torch.from_numpy(places % len(self.slots)), powers)
        return sums

    def keep_commonest(self, tally: Tensor) -> None:
        """Choose the outputs, and their means and scales."""
        means = tally[1:] / tally[0]
        kinds = means[0].argsort(descending=True, stable=True)[: self.num_edges]
        kinds = kinds[means[0, kinds] > 0]
        share, mean, square = nn.functional.pad(means[:, kinds], (0, self.num_edges - len(kinds)))
        variance = (square - mean.square()).clamp(min=0)
        floor = _VARIANCE_FLOOR * (float(variance.sum()) / max(len(kinds), 1) or 1)
        self.slots.fill_(self.num_edges)
        self.slots[kinds] = torch.arange(len(kinds)).to(self.slots)
        self.mean.copy_(mean)
        self.scale.copy_((variance + floor).rsqrt())
        self.log_odds.copy_(share.logit(_RAREST))

    def extra_repr(self) -> str:
        return f"{self.input_shape} -> {self.num_edges}"


def as_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (255 * images).round().clamp(0, 255).byte()


def _shades(images: Tensor, background: Tensor) -> Tensor:
    """0 for the background, and else the value plus 1. The two brightest values share a shade."""
    pixels = as_bytes(images)
    return (pixels.clamp(max=_SHADES - 2) + 1) * (pixels != background)


def _kinds(side: int, shade: Tensor, channel: Tensor, place: Tensor, shape: torch.Size) -> Tensor:
    _, channels, height, width = shape
    return ((side * _SHADES + shade.long()) * channels + channel) * (height + width) + place


def _edges(shades: Tensor) -> tuple[Tensor, Tensor]:
    """The image and the kind of every edge, on the CPU."""
    _, channels, height, width = shades.shape
    flat = shades.flatten()
    rows, kinds = [], []
    for step, length, first_place in ((width, height, 0), (1, width, height)):
        values = flat.numpy()
        pixels = torch.from_numpy(np.flatnonzero(values[:-step] != values[step:]))
        positions = pixels // step % length
        inside = positions < length - 1  # A border pixel has no next neighbour.
        pixels, places = pixels[inside], first_place + positions[inside]
        planes = pixels // (height * width)
        for side in range(_SIDES):
            shade = flat[pixels + side * step]
            rows.append(planes // channels)
            kinds.append(_kinds(side, shade, planes % channels, places, shades.shape))
    return torch.cat(rows), torch.cat(kinds)


def _all_neighbours(shades: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each axis and side: whether each pair of neighbours is an edge, and of what kind."""
    _, channels, height, width = shades.shape
    channel = torch.arange(channels, device=shades.device)[:, None, None]
    every = torch.arange(height + width - 1, device=shades.device)
    for axis, places in ((2, every[: height - 1, None]), (3, every[height:])):
        sides = [shades.narrow(axis, side, len(places)) for side in range(_SIDES)]
        is_edge = (sides[0] != sides[1]).flatten(1)
        for side, shade in enumerate(sides):
            yield is_edge, _kinds(side, shade, channel, places, shades.shape).flatten(1)
