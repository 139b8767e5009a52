"""Classification by nearest neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lightning_atlas.contracts import Variable
from lightning_atlas.probing.jackknife import Units
from lightning_atlas.probing.labels import columns_to_fit_together, labelled_rows
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.scores import average_scores, score_variables
from lightning_atlas.products import linear

_QUERIES_AT_ONCE = 256


def knn_predictions(bank: Labelled, queries: Tensor, num_neighbours: int) -> Tensor:
    """`[queries, variables]`: the commonest label among the nearest by cosine similarity.

    A tie goes to the label of the nearer neighbour.
    """
    # Equally near rows are taken by position, and the bank may be sorted by class.
    order = torch.randperm(len(bank.labels), generator=torch.Generator().manual_seed(0))
    directions, known = _directions(bank.features[order]), bank.labels[order]
    # Beside a large common offset, float32 would round the cosines themselves to 1.
    directions -= (centre := directions.mean(0))
    weight, bias, predictions = directions.float(), (directions @ centre).float(), []
    for rows in queries.split(_QUERIES_AT_ONCE):
        nearness = linear((_directions(rows) - centre).float(), weight, bias)
        nearest = nearness.topk(min(num_neighbours, len(known)))
        labels = known[nearest.indices].mT.contiguous()  # [rows, variables, neighbours]
        ordered = labels.sort().values
        first, past_last = (torch.searchsorted(ordered, labels, side=s) for s in ("left", "right"))
        votes = past_last - first
        predictions.append(labels.gather(2, votes.argmax(2, keepdim=True))[..., 0])
    return torch.cat(predictions)


def _directions(features: Tensor) -> Tensor:
    return normalize(features.double(), eps=1e-150)


def knn_accuracy(
    bank: Labelled,
    held_out: Labelled,
    variables: Sequence[Variable],
    num_neighbours: int,
    ignore_label: int | None = None,
    units: Units | None = None,
) -> float:
    """The mean accuracy over variables. Entries of `ignore_label` neither vote nor are scored."""
    by_column: dict[int, Tensor] = {}
    for columns in columns_to_fit_together(bank.labels, variables, ignore_label):
        voters = labelled_rows(bank.columns(columns), ignore_label)
        votes = knn_predictions(voters, held_out.features, num_neighbours)
        by_column.update(zip(columns, votes.T, strict=True))
    predictions = [by_column[column] for column in range(len(variables))]
    scores = score_variables(predictions, held_out.labels, variables, ignore_label, units=units)
    return average_scores(scores, variables)["accuracy"]
