"""How many nearly separate pieces the pairs fall into, from their spectrum.

A chain with n separate pieces has the eigenvalue 1 exactly n times. We cut the inputs into small
cells and count which cells the pairs join. That is Rayleigh-Ritz on the cells' indicators, so it
needs no training, and up to sampling error it never overestimates an eigenvalue.
"""

from dataclasses import dataclass

import torch
from scipy.linalg import qr
from torch import Tensor

MOST_PIECES = 32
MOST_LEAK = 0.02
"""The largest 1 − λ that counts as separate: about the share of pairs that leave a piece."""
LEAST_GAP = 5
"""How many times larger the next 1 − λ must be. Along a line, 1 − λ grows by 4 times at most."""

_MOST_CELLS, _PAIRS_PER_CELL, _FEWEST_IN_CELL = 512, 32, 10
_LLOYD_STEPS = 5
_UNSEEN_LEAK = 10
"""Up to this many pairs leaving a piece cannot be told from none, given sampling error."""


@dataclass(frozen=True)
class Pieces:
    eigenvalues: Tensor
    """Descending, from the constant function's 1."""
    count: int
    centres: Tensor
    """`[cells, width]`"""
    piece_of_cell: Tensor
    shares: Tensor
    """`[count]`: the share of the anchors in each piece."""

    def assign(self, points: Tensor) -> Tensor:
        """`[n]`: the piece of each point."""
        return self.piece_of_cell[_cells(points, self.centres)]


def find_pieces(anchors: Tensor, positives: Tensor, seeds: Tensor) -> Pieces:
    """`seeds` are distinct inputs in a random order, from which the cells are made."""
    num_cells = max(min(_MOST_CELLS, len(anchors) // _PAIRS_PER_CELL, len(seeds)), 1)
    centres = _well_filled(_k_means(seeds, num_cells), anchors)
    num_cells = len(centres)
    starts = _cells(anchors, centres)
    links = starts * num_cells + _cells(positives, centres)
    counts = links.bincount(minlength=num_cells**2).view(num_cells, num_cells).double()
    counts = counts + counts.T
    weights = counts.sum(dim=1).rsqrt()
    eigenvalues, vectors = torch.linalg.eigh(weights[:, None] * counts * weights)
    eigenvalues, vectors = eigenvalues.flip(0), vectors.flip(1)
    count = count_pieces(eigenvalues, len(anchors))
    piece_of_cell = _group(vectors[:, :count])
    shares = piece_of_cell[starts].bincount(minlength=count) / len(anchors)
    return Pieces(eigenvalues, count, centres, piece_of_cell, shares)


def count_pieces(eigenvalues: Tensor, num_pairs: int) -> int:
    """The last n whose 1 − λ_n is small, and far smaller than the next. 1 if there is none."""
    leaks = (1 - eigenvalues[: MOST_PIECES + 1]).clamp(min=_UNSEEN_LEAK / num_pairs)
    is_cut = (leaks[:-1] <= MOST_LEAK) & (leaks[1:] >= LEAST_GAP * leaks[:-1])
    return int(is_cut.nonzero()[-1]) + 1 if is_cut.any() else 1


def _cells(points: Tensor, centres: Tensor) -> Tensor:
    origin = centres.mean(dim=0)
    centred = centres - origin
    return torch.cat([torch.cdist(rows - origin, centred).argmin(1) for rows in points.split(4096)])


def _k_means(points: Tensor, count: int) -> Tensor:
    centres = points[:count].clone()
    for _ in range(_LLOYD_STEPS):
        cells = _cells(points, centres)
        sizes = cells.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, cells, points)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    return centres


def _well_filled(centres: Tensor, anchors: Tensor) -> Tensor:
    """Drop nearly empty cells, whose few pairs could all stay inside and fake a separate piece."""
    sizes = _cells(anchors, centres).bincount(minlength=len(centres))
    return centres[sizes >= sizes.max().clamp(max=_FEWEST_IN_CELL)]


def _group(vectors: Tensor) -> Tensor:
    """Rotate the eigenvectors onto indicators (Damle, Minden and Ying, 2019)."""
    *_, pivots = qr(vectors.T.numpy(), mode="economic", pivoting=True)
    left, _, right = torch.linalg.svd(vectors[pivots[: vectors.shape[1]]].T)
    return (vectors @ left @ right).abs().argmax(dim=1)
