"""Windows put together as pairs, as labelled batches, and as batches to predict on."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch
from lightning_atlas.data.recordings.collection import gather
from lightning_atlas.data.recordings.corpus import Corpus
from lightning_atlas.data.recordings.windows.signal import Signal
from lightning_atlas.data.recordings.windows.starts import Starts
from lightning_atlas.data.sampling import Batches, Draw, Pairs
from lightning_atlas.errors import InputError
from lightning_atlas.gpu.resident import Reader

Windows = Callable[[np.ndarray], Tensor]
"""First rows to `[len(starts), channels, window]`."""
Located = tuple[Tensor, list[str], np.ndarray]
"""Windows, with each one's recording and middle row."""


def windows_of_rows(read: Reader, window: int, starts: np.ndarray) -> Tensor:
    rows = read((starts[:, None] + np.arange(window)).ravel())
    return rows.unflatten(0, (len(starts), window)).mT.contiguous()


def pairs(
    corpus: Corpus, windows: Windows, blocks: Sequence[range], negatives_from: str | None = None
) -> Pairs:
    sizes = []
    if negatives_from is not None:
        owners = corpus.groups if negatives_from == "group" else corpus.recordings.sessions
        if not owners:
            raise InputError("negatives_from='group' needs group_by: 'folder', 'sub' or a column.")
        pools = gather(blocks, corpus.recordings.per_block(owners, blocks))
        blocks = [block for pool in pools for block in pool]
        sizes = [len(corpus.pair_starts(pool)) for pool in pools]
    starts = corpus.pair_starts(blocks)
    draw = partial(_draw_pairs, windows, starts, corpus.lengths.lag)
    return Pairs(len(starts), draw, random_views=False, pools=sizes)


def labelled(
    corpus: Corpus, windows: Windows, starts: np.ndarray, batch_size: int
) -> Batches[tuple[Tensor, Tensor]]:
    def make(start: int, stop: int) -> tuple[Tensor, Tensor]:
        middles = starts[start:stop] + corpus.lengths.window // 2
        labels = np.stack([labels.values[middles] for labels in corpus.labels.values()], 1)
        dtype = torch.float64 if labels.dtype.kind == "f" else torch.int64
        return windows(starts[start:stop]), torch.tensor(labels, dtype=dtype)

    return Batches(len(starts), batch_size, make)


def every_window(corpus: Corpus, signal: Signal, batch_size: int) -> Batches[Located]:
    starts, window = corpus.prediction_starts(), corpus.lengths.window

    def make(start: int, stop: int) -> Located:
        names, rows = corpus.recordings.locate(starts[start:stop] + window // 2)
        return signal.windows(starts[start:stop], window), names, rows

    return Batches(len(starts), batch_size, make)


def _draw_pairs(windows: Windows, starts: Starts, lag: int, draw: Draw) -> PairBatch:
    anchors = starts[draw.indices[draw.share]]
    return PairBatch(windows(anchors), windows(anchors + lag))
