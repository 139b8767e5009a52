"""Three losses whose minimum is the positive-pair kernel K⁺ = p⁺(a₁, a₂) / (p(a₁) p(a₂)).

Table 1 of Johnson, El Hanchi and Maddison (2023). Each loss takes an `[n, m]` table between n
anchors and m positives. Row i's own positive is column `first_row + i`, and the other columns are
its negatives. `pos` is the mean over the positive entries, and `neg` the mean over the others.
"""

import math

from torch import Tensor
from torch.nn.functional import softplus

from lightning_atlas.precision import full_precision


@full_precision
def spectral_loss(kernel: Tensor, first_row: int = 0) -> Tensor:
    """−2 pos(K) + neg(K²) (HaoChen, Wei, Gaidon and Ma, 2021). Its minimum is K⁺."""
    return _negative_mean(kernel.square(), first_row) - 2 * kernel.diagonal(first_row).mean()


@full_precision
def nt_xent_loss(log_kernel: Tensor, first_row: int = 0) -> Tensor:
    """Each row's cross-entropy. Its minimum is K⁺ times one constant per communicating class."""
    return -log_kernel.log_softmax(1).diagonal(first_row).mean()


@full_precision
def nt_logistic_loss(log_kernel: Tensor, negative_weight: float, first_row: int = 0) -> Tensor:
    """pos(softplus(log ν − log K)) + ν neg(softplus(log K − log ν)), with ν = `negative_weight`.

    Its minimum is K⁺ for any ν.
    """
    log_odds = log_kernel - math.log(negative_weight)
    positives = softplus(-log_odds.diagonal(first_row)).mean()
    return positives + negative_weight * _negative_mean(softplus(log_odds), first_row)


def _negative_mean(table: Tensor, first_row: int) -> Tensor:
    rows, columns = table.shape
    # A loader's last batch may hold a single pair, which has no negatives.
    return (table.sum() - table.diagonal(first_row).sum()) / (rows * max(columns - 1, 1))
