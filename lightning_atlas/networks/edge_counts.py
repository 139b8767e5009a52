"""A frame as counts of edges: for each shade, where along x and where along y it starts and stops.

Summing over the other axis makes an object's x features the same at any y, and the other way round.
So each position of a sprite is one pattern for a linear probe, where a grid would give hundreds.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_atlas.errors import InputError
from lightning_atlas.networks.corner_kinds import NUM_KINDS, corner_kinds, is_corner
from lightning_atlas.networks.foreground import NUM_LEVELS, foreground_levels

_SIDES = 2
_VARIANCE_FLOOR = 0.1
"""As a share of the mean variance. Without it a very rare edge would outweigh the rest."""
_RAREST = 1e-4


class EdgeCounts(nn.Module):
    """`[batch, channels, height, width]` images to `[batch, num_counts]`. It has no weights.

    Pixels that equal the background get shade 0. An edge lies between two neighbours of different
    shades, and counts once for each. Its kind is (side, shade, channel, column), or (…, row) if
    one neighbour is above the other. Until `keep_commonest` is called, kinds share the outputs.

    Args:
        input_shape: `[channels, height, width]`.
        num_edges: How many kinds of edge are counted.
        num_shapes: How many kinds of corner are counted after those, by their shape.
        num_cells: How many are counted after those, by their cell. See `corner_kinds`.
    """

    background: Tensor
    slots: Tensor
    """For each kind, its output. `num_counts` stands for none."""
    mean: Tensor
    scale: Tensor
    log_odds: Tensor
    """Of each output being above 0."""

    def __init__(
        self, input_shape: Sequence[int], num_edges: int, num_shapes: int = 0, num_cells: int = 0
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise InputError(
                "Edges are counted in [channels, height, width] images, and the data has shape "
                f"{list(input_shape)}. Use KernelContrastive."
            )
        self.input_shape, self.num_edges = list(input_shape), num_edges
        channels, height, width = input_shape
        self._edge_kinds = _SIDES * NUM_LEVELS * channels * (height + width)
        self._families = [(self._edge_kinds, num_edges)]
        """The numbers of kinds and of outputs: of edges, and perhaps of shapes and of cells."""
        if num_shapes or num_cells:
            self._families += [(NUM_KINDS, num_shapes), (NUM_KINDS, num_cells)]
        self.num_counts = num_edges + num_shapes + num_cells
        kinds = torch.arange(sum(kinds for kinds, _ in self._families), dtype=torch.int32)
        self.register_buffer("background", torch.zeros(*input_shape, dtype=torch.uint8))
        self.register_buffer("slots", kinds % self.num_counts)
        self.register_buffer("mean", torch.zeros(self.num_counts))
        self.register_buffer("scale", torch.ones(self.num_counts))
        self.register_buffer("log_odds", torch.zeros(self.num_counts))

    def forward(self, images: Tensor, edges_only: bool = False) -> Tensor:
        """Images are uint8, or floats in [0, 1]. The counts are int32."""
        shades = foreground_levels(images, self.background)
        corners = self.num_counts > self.num_edges and not edges_only
        counts = shades.new_zeros(shades.shape[0], self.num_counts + 1, dtype=torch.int32)
        if shades.is_cpu and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            rows, kinds = self._found(shades, corners)
            places = rows * counts.shape[1] + self.slots[kinds]
            counts.view(-1).index_add_(0, places, counts.new_ones(len(places)))
        else:  # Shapes that depend on the data would stall a GPU or break a trace.
            for is_present, kinds in self._at_every_pixel(shades, corners):
                counts.scatter_add_(1, self.slots[kinds].long(), is_present.int())
        return counts[:, : self.num_edges if edges_only else self.num_counts]

    def standardise(self, counts: Tensor) -> Tensor:
        """Square roots, which keep long edges from swamping small objects, centred and scaled."""
        roots = counts.to(self.mean.dtype).rsqrt_().reciprocal_()  # MKL's `sqrt` is slow at 0.
        return roots.sub_(self.mean).mul_(self.scale)

    def tally(self, batches: Iterable[Tensor]) -> Tensor:
        """`[4, kinds]`: the sums over the images of 1, and of each count's sign, root and value."""
        sums = torch.zeros(4, len(self.slots), dtype=torch.float64, device="cpu")
        count = 0
        for images in batches:
            shades = foreground_levels(images.cpu(), self.background.cpu())
            rows, kinds = self._found(shades, corners=self.num_counts > self.num_edges)
            places, counts = np.unique((rows * len(self.slots) + kinds).numpy(), return_counts=True)
            powers = torch.from_numpy(np.stack([np.sign(counts), np.sqrt(counts), counts]))
            count += len(images)
            sums[1:].index_add_(1, torch.from_numpy(places % len(self.slots)), powers)
        sums[0] = count
        return sums

    def keep_commonest(self, tally: Tensor) -> None:
        """Choose the outputs, and their means and scales."""
        means = tally[1:] / tally[0]
        chosen, outputs = [], []
        first_kind = first_output = 0
        for num_kinds, num_outputs in self._families:
            shares = means[0, first_kind : first_kind + num_kinds]
            commonest = shares.argsort(descending=True, stable=True)[:num_outputs]
            chosen.append(first_kind + commonest[shares[commonest] > 0])
            outputs.append(first_output + torch.arange(len(chosen[-1])))
            first_kind, first_output = first_kind + num_kinds, first_output + num_outputs
        kinds, slots = torch.cat(chosen), torch.cat(outputs)
        share, mean, square = means.new_zeros(3, self.num_counts).index_copy(
            1, slots, means[:, kinds]
        )
        variance = (square - mean.square()).clamp(min=0)
        floor = _VARIANCE_FLOOR * (float(variance.sum()) / max(len(kinds), 1) or 1)
        self.slots.fill_(self.num_counts)
        self.slots[kinds] = slots.to(self.slots)
        self.mean.copy_(mean)
        self.scale.copy_((variance + floor).rsqrt())
        self.log_odds.copy_(share.logit(_RAREST))

    def extra_repr(self) -> str:
        return f"{self.input_shape} -> {self.num_counts}"

    def _found(self, shades: Tensor, corners: bool) -> tuple[Tensor, Tensor]:
        """The image and the kind of every edge, and perhaps of every corner, on the CPU."""
        rows, kinds = _edges(shades)
        if corners:
            pixels = torch.from_numpy(np.flatnonzero(is_corner(shades.numpy())))
            rows = torch.cat([rows, (pixels // self.background.numel()).repeat(4)])
            kinds = torch.cat([kinds, *self._corner_kinds(shades, pixels)])
        return rows, kinds

    def _at_every_pixel(self, shades: Tensor, corners: bool) -> Iterator[tuple[Tensor, Tensor]]:
        yield from _all_neighbours(shades)
        if corners:
            is_present = is_corner(shades).flatten(1)
            pixels = torch.arange(shades.numel(), device=shades.device)
            for kinds in self._corner_kinds(shades, pixels):
                yield is_present, kinds.view_as(is_present)

    def _corner_kinds(self, shades: Tensor, pixels: Tensor) -> list[Tensor]:
        shapes, cells = corner_kinds(shades, pixels) + self._edge_kinds
        return [*shapes.unbind(), *(cells + NUM_KINDS).unbind()]


def _kinds(side: int, shade: Any, channel: Any, place: Any, shape: torch.Size) -> Any:
    """For int64 tensors or arrays."""
    _, channels, height, width = shape
    return ((side * NUM_LEVELS + shade) * channels + channel) * (height + width) + place


def _edges(shades: Tensor) -> tuple[Tensor, Tensor]:
    """The image and the kind of every edge, on the CPU, where NumPy divides far faster."""
    _, channels, height, width = shades.shape
    flat = shades.flatten().numpy()
    rows, kinds = [], []
    for step, length, first_place in ((width, height, 0), (1, width, height)):
        differs = flat[:-step] != flat[step:]
        # A border pixel has no next neighbour.
        differs[: len(flat) - length * step].reshape(-1, length, step)[:, -1] = False
        pixels = np.flatnonzero(differs)
        lines, planes = pixels // step, pixels // (height * width)
        images = planes // channels
        places, own_channels = lines - lines // length * length, planes - images * channels
        for side in range(_SIDES):
            shade = flat[pixels + side * step].astype(np.int64)
            rows.append(images)
            kinds.append(_kinds(side, shade, own_channels, first_place + places, shades.shape))
    return torch.from_numpy(np.concatenate(rows)), torch.from_numpy(np.concatenate(kinds))


def _all_neighbours(shades: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each axis and side: whether each pair of neighbours is an edge, and of what kind."""
    _, channels, height, width = shades.shape
    channel = torch.arange(channels, device=shades.device)[:, None, None]
    every = torch.arange(height + width - 1, device=shades.device)
    for axis, places in ((2, every[: height - 1, None]), (3, every[height:])):
        sides = [shades.narrow(axis, side, len(places)) for side in range(_SIDES)]
        is_edge = (sides[0] != sides[1]).flatten(1)
        for side, shade in enumerate(sides):
            yield is_edge, _kinds(side, shade.long(), channel, places, shades.shape).flatten(1)
