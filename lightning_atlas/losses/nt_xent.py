"""SimCLR's normalised, temperature-scaled cross-entropy (Chen et al., 2020)."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightning_atlas.precision import full_precision


def unit_length(vectors: Tensor) -> Tensor:
    """Each row over its length. A zero row stays zero, with a gradient that fits in float16."""
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / torch.where(length > 0, length, 1)


@full_precision
def nt_xent(
    anchor: Tensor, positive: Tensor, temperature: float = 0.5, pairs: slice = slice(None)
) -> Tensor:
    """Each of the 2B views must pick its partner from the other 2B − 1.

    `mean_i −log(exp(cos(z_i, z_partner(i)) / τ) / Σ_{j≠i} exp(cos(z_i, z_j) / τ))`

    Args:
        anchor: `[B, features]`, the projections of the first views.
        positive: `[B, features]`, the projections of the second views.
        temperature: τ.
        pairs: Average over the views of these pairs only. All views still serve as negatives, so
            a process that holds a gathered batch need score only its scored rows.
    """
    views = unit_length(torch.cat([anchor, positive]))
    columns = torch.arange(len(views), device=views.device)
    scored = columns.view(2, -1)[:, pairs]
    rows, partners = scored.flatten(), scored.flip(0).flatten()
    scores = (views[rows] / temperature) @ views.T
    return cross_entropy(scores.masked_fill(rows[:, None] == columns, -torch.inf), partners)
