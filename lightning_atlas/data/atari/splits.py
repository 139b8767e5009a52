"""The benchmark's splits: whole episodes, in the order in which they were played."""

from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import PairBatch, Split, Variable
from lightning_atlas.data.atari.frames import Frames
from lightning_atlas.data.sampling import Draw
from lightning_atlas.gpu.resident import Reader

MIN_ENTROPY = 0.6
"""In nats. A variable that changes less than this is not probed."""

Episodes = Mapping[Split, range | np.ndarray]


def split_for_pretraining(num_episodes: int) -> Episodes:
    """80/20. Two episodes are enough."""
    return consecutive_splits(num_episodes * 8 // 10, num_episodes)


def split_for_probing(num_episodes: int) -> Episodes:
    """70/10/20. Three episodes are enough."""
    test_start = num_episodes * 8 // 10
    val_start = min(num_episodes * 7 // 10, test_start - 1)
    return consecutive_splits(val_start, test_start, num_episodes)


def consecutive_splits(*stops: int) -> Episodes:
    """The train, validation and perhaps test episodes, given where each split ends."""
    ranges = [range(start, stop) for start, stop in pairwise((0, *stops))]
    return dict(zip(get_args(Split), ranges, strict=False))


def _frames_of(frames: Frames, episodes: range | np.ndarray) -> np.ndarray:
    lengths = frames.episode_lengths
    return np.flatnonzero(np.isin(np.arange(len(lengths)), episodes).repeat(lengths))


class PairSplits:
    """Each split's anchors: the frames that have a next frame in the same episode."""

    def __init__(self, frames: Frames, episodes: Episodes) -> None:
        self.frames, self.episodes = frames, episodes
        last_frames = np.cumsum(frames.episode_lengths) - 1
        self.anchors = {
            split: np.setdiff1d(_frames_of(frames, part), last_frames, assume_unique=True)
            for split, part in episodes.items()
        }

    def with_episodes(self, episodes: Episodes) -> "PairSplits":
        return PairSplits(self.frames, episodes)

    def fills_every_split(self) -> bool:
        return all(map(len, self.anchors.values()))

    def pairs(self, read: Reader, split: Split, draw: Draw) -> PairBatch:
        anchors = self.anchors[split][draw.indices[draw.share]]
        return PairBatch(*read(np.concatenate([anchors, anchors + 1])).chunk(2))


class ProbeSplits(PairSplits):
    """Labelled frames. The test split keeps only frames that the other two do not hold."""

    def __init__(
        self, frames: Frames, episodes: Episodes, variables: Sequence[Variable], labels: np.ndarray
    ) -> None:
        super().__init__(frames, episodes)
        self.variables = list(variables)
        self.indices = {split: _frames_of(frames, part) for split, part in episodes.items()}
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
