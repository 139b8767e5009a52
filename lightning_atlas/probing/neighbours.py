"""Classification by nearest neighbours."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_atlas.probing.readout import Labelled

_QUERIES_AT_ONCE = 256


def knn_predictions(bank: Labelled, queries: Tensor, num_neighbours: int) -> Tensor:
    """`[queries, variables]`: the commonest label among the nearest by cosine similarity.

    A tie goes to the label of the nearer neighbour.
    """
    directions = normalize(bank.features)
    predictions = []
    for rows in queries.split(_QUERIES_AT_ONCE):
        nearest = (normalize(rows) @ directions.T).topk(min(num_neighbours, len(directions)))
        labels = bank.labels[nearest.indices].mT.contiguous()  # [rows, variables, neighbours]
        ordered = labels.sort().values
        first, past_last = (torch.searchsorted(ordered, labels, side=s) for s in ("left", "right"))
        votes = past_last - first
        predictions.append(labels.gather(2, votes.argmax(2, keepdim=True))[..., 0])
    return torch.cat(predictions)
