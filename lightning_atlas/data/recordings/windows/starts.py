"""Where windows start. Rows are numbered through all recordings, laid end to end."""

from collections.abc import Sequence

import numpy as np


class Starts:
    """The first row of every `stride`-th run of `span` rows that lies within one block.

    They are worked out on demand, because hours of signal have millions.
    """

    def __init__(self, blocks: Sequence[range], span: int, stride: int) -> None:
        runs = [range(rows.start, rows.stop - span + 1, stride) for rows in blocks]
        self.counts = np.array([len(run) for run in runs], np.int64)
        self._ends, self._stride = self.counts.cumsum(), stride
        firsts = np.array([rows.start for rows in blocks], np.int64)
        self._offsets = firsts - stride * (self._ends - self.counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __getitem__(self, items: slice | np.ndarray) -> np.ndarray:
        numbers = np.arange(*items.indices(len(self))) if isinstance(items, slice) else items
        return self._offsets[self._ends.searchsorted(numbers, "right")] + self._stride * numbers
