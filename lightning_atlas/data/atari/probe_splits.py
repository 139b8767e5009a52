"""The benchmark's rules for labelled frames: no duplicates in the test, no idle variables."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.episodes.splits import Episodes, PairSplits
from lightning_atlas.gpu.resident import Reader

MIN_ENTROPY = 0.6
"""In nats. A variable that changes less than this is not probed."""


class ProbeSplits(PairSplits):
    """Labelled frames. The test split keeps only frames that the other two do not hold."""

    def __init__(
        self, frames: Frames, episodes: Episodes, variables: Sequence[Variable], labels: np.ndarray
    ) -> None:
        super().__init__(frames, episodes)
        self.variables = list(variables)
        self.indices = {split: self.frames_of(split) for split in episodes}
        self.indices["test"] = _unseen(frames, self.indices["test"])
        self._labels = labels

    def with_episodes(self, episodes: Episodes) -> "ProbeSplits":
        return ProbeSplits(self.frames, episodes, self.variables, self._labels)

    def fills_every_split(self) -> bool:
        return super().fills_every_split() and len(self.indices["test"]) > 0

    def labels(self, split: Split, rows: slice = slice(None)) -> Tensor:
        return torch.from_numpy(self._labels[self.indices[split][rows]].astype(np.int64))

    def batch(self, read: Reader, split: Split, start: int, stop: int) -> tuple[Tensor, Tensor]:
        rows = slice(start, stop)
        return read(self.indices[split][rows]), self.labels(split, rows)


def _unseen(frames: Frames, test_frames: np.ndarray) -> np.ndarray:
    same_as = np.unique(frames.fingerprints(), return_inverse=True)[1]
    return test_frames[~np.isin(same_as[test_frames], np.delete(same_as, test_frames))]


def drop_low_entropy(
    variables: Sequence[Variable], labels: np.ndarray
) -> tuple[list[Variable], np.ndarray]:
    """The variables that are worth probing, and their columns of `labels [frames, variables]`."""
    keep = np.array([_entropy(column) >= MIN_ENTROPY for column in labels.T], dtype=bool)
    return list(compress(variables, keep)), labels[:, keep]


def _entropy(values: np.ndarray) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float(-shares @ np.log(shares))
