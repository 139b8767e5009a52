"""How an atlas is used, and which units are dead."""

from itertools import product
from math import comb

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.special import entr


def dead_share(units: Tensor) -> float:
    """The share of the columns of `[samples, units]` that vary by no more than float32 rounding."""
    low, high = units.double().aminmax(dim=0)
    return float((high - low <= 1e-6 * high.abs()).double().mean())


def chart_usage(membership: Tensor) -> Tensor:
    """`[charts]`: the share of the samples that have their largest membership in each chart."""
    return membership.argmax(1).bincount(minlength=membership.shape[1]).double() / len(membership)


def chart_similarity(charts: Tensor) -> Tensor:
    """`[samples]`: the mean cosine between two charts' coordinates. It is 0 for one chart."""
    directions = normalize(charts.float(), dim=2)
    return (directions @ directions.mT).triu(1).sum((1, 2)) / max(comb(charts.shape[1], 2), 1)


def chart_statistics(membership: Tensor, similarity: Tensor) -> dict[str, float]:
    """The metrics of `[samples, charts]` memberships, and of their samples' `chart_similarity`."""
    usage = chart_usage(membership)
    summary = {
        "entropy": float(entr(membership.double()).sum(1).mean()),
        "charts_in_use": float(entr(usage).sum().exp()),
    }
    if len(usage) > 1:
        summary["chart_similarity"] = float(similarity.double().mean())
    return summary | {f"usage_{k}": share for k, share in enumerate(usage.tolist())}


def adjusted_rand_index(left: Tensor, right: Tensor) -> float:
    """Hubert and Arabie (1985), for two groupings of the same samples.

    torchmetrics' version builds a sparse tensor, which makes torch warn at every run.
    """

    def pairs_within(*groupings: Tensor) -> int:
        sizes = torch.stack(groupings, dim=1).unique(dim=0, return_counts=True)[1]
        return int((sizes * (sizes - 1)).sum()) // 2

    both, in_left, in_right = pairs_within(left, right), pairs_within(left), pairs_within(right)
    if both == in_left == in_right:
        return 1.0
    by_chance = in_left * in_right / comb(len(left), 2)
    return (both - by_chance) / ((in_left + in_right) / 2 - by_chance)


def adjusted_mutual_information(counts: Tensor) -> float:
    """Vinh, Epps and Bailey (2010), from the `[groups, charts]` counts of two groupings.

    It is 0 by chance and 1 for the same grouping, and is normalised by the mean of both entropies.
    """
    counts = counts.double()
    total, margins = counts.sum(), (counts.sum(1), counts.sum(0))
    entropies = sum(float(entr(sizes / total).sum()) for sizes in margins)
    information = entropies - float(entr(counts / total).sum())
    cells = product(*(sizes[sizes > 0] for sizes in margins))
    by_chance = sum(_expected_information(left, right, total) for left, right in cells)
    room = entropies / 2 - by_chance
    return (information - by_chance) / room if room > 1e-12 else 1.0


def _expected_information(left: Tensor, right: Tensor, total: Tensor) -> float:
    """One cell's term, averaged over the hypergeometric overlap of two sets of these sizes."""

    def log_choose(n: Tensor, k: Tensor) -> Tensor:
        return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()

    overlap = torch.arange(max(1, int(left + right - total)), int(left.minimum(right)) + 1).double()
    ways = log_choose(left, overlap) + log_choose(total - left, right - overlap)
    probability = (ways - log_choose(total, right)).exp()
    return float(probability @ (overlap / total * (total * overlap / (left * right)).log()))
