"""Our own option for an atlas: one chart for each nearly separate piece of the data."""

from torch import Tensor

from lightning_atlas import distributed
from lightning_atlas.losses.kernel import spectral_loss
from lightning_atlas.networks.atlas import AtlasHead, SpecialisedAtlasHead
from lightning_atlas.precision import full_precision


def atlas_kind(specialise: bool) -> type[AtlasHead]:
    return SpecialisedAtlasHead if specialise else AtlasHead


def pieces_term(head: AtlasHead, anchor_trunk: Tensor, positive_trunk: Tensor) -> Tensor:
    """The spectral loss of the gate, whose minimum spans the pairs' n slowest functions.

    It is about −n for n separate pieces, and −1 if every input goes to one chart.
    """
    rows, columns = head.gate(anchor_trunk), distributed.gather(head.gate(positive_trunk))
    return spectral_loss(_products(rows, columns), distributed.first_row(len(rows)))


@full_precision
def _products(rows: Tensor, columns: Tensor) -> Tensor:
    return rows @ columns.T
