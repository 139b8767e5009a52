"""ST-DIM's two InfoNCE terms (Anand et al., 2019), with all patch positions in one product.

The positives may hold more rows than the anchors, as when they are gathered from all processes:
anchor i is paired with positive `first_row + i`, and every other positive is a negative.
"""

from torch import Tensor

from lightning_atlas.precision import full_precision


@full_precision
def global_local_infonce(prediction: Tensor, patches: Tensor, first_row: int = 0) -> Tensor:
    """At each position, cross-entropy over the batch of `prediction · patch`; then their mean.

    Args:
        prediction: `[anchors, channels]`, a linear map of each anchor's summary.
        patches: `[positives, channels, height, width]`, or `[positives, channels, time]`.
        first_row: The positive that belongs to the first anchor.
    """
    return _cross_entropy(prediction @ _by_position(patches).mT, first_row)


@full_precision
def local_local_infonce(prediction: Tensor, patches: Tensor, first_row: int = 0) -> Tensor:
    """The same for a prediction at each position, `[anchors, channels, height, width]`."""
    return _cross_entropy(_by_position(prediction) @ _by_position(patches).mT, first_row)


def _by_position(patches: Tensor) -> Tensor:
    """`[positions, batch, channels]`"""
    return patches.flatten(2).permute(2, 0, 1)


def _cross_entropy(scores: Tensor, first_row: int) -> Tensor:
    return -scores.log_softmax(dim=2).diagonal(first_row, dim1=1, dim2=2).mean()
