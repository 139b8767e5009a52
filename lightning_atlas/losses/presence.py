"""Predicting which of many things are present."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from lightning_atlas.precision import full_precision


@full_precision
def presence_loss(logits: Tensor, counts: Tensor) -> Tensor:
    """The cross-entropy of `counts > 0`, summed over the columns and averaged over the rows."""
    present = (counts > 0).to(logits.dtype)
    return binary_cross_entropy_with_logits(logits, present, reduction="sum") / len(logits)
