"""Windows of a signal, and pairs of them a set lag apart."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lightning_atlas.contracts import PairBatch
from lightning_atlas.data.sampling import Draw
from lightning_atlas.gpu.resident import Reader


def windows_at(read: Reader, starts: np.ndarray, window: int) -> Tensor:
    """`[len(starts), channels, window]` from a signal whose rows are `[channels]`."""
    rows = read((starts[:, None] + np.arange(window)).ravel())
    return rows.unflatten(0, (len(starts), window)).mT.contiguous()


@dataclass
class WindowPairs:
    read: Reader
    starts: np.ndarray
    """The first row of each anchor."""
    window: int
    lag: int
    random_views: bool = False

    def __len__(self) -> int:
        return len(self.starts)

    def pairs(self, draw: Draw) -> PairBatch:
        starts = self.starts[draw.indices[draw.share]]
        return PairBatch(*(windows_at(self.read, starts + k, self.window) for k in (0, self.lag)))
