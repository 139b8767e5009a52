"""Splits of whole episodes, in the order in which they were played, as in AtariARI."""

from collections.abc import Mapping
from itertools import pairwise
from typing import get_args

import numpy as np

from lightning_atlas.contracts import PairBatch, Split
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.sampling import Draw
from lightning_atlas.gpu.resident import Reader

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


class PairSplits:
    """Each split's anchors: the frames whose episode goes on for `lag` more."""

    def __init__(self, frames: Frames, episodes: Episodes, lag: int = 1) -> None:
        self.frames, self.episodes, self.lag = frames, episodes, lag
        ends = np.cumsum(frames.episode_lengths).repeat(frames.episode_lengths)
        members = {split: self.frames_of(split) for split in episodes}
        self.anchors = {split: own[own + lag < ends[own]] for split, own in members.items()}

    def frames_of(self, split: Split) -> np.ndarray:
        lengths = self.frames.episode_lengths
        is_member = np.isin(np.arange(len(lengths)), self.episodes[split])
        return np.flatnonzero(is_member.repeat(lengths))

    def episodes_of(self, frames: np.ndarray) -> list[int]:
        ends = np.cumsum(self.frames.episode_lengths)
        return list(map(int, np.searchsorted(ends, frames, side="right")))

    def with_episodes(self, episodes: Episodes) -> "PairSplits":
        return PairSplits(self.frames, episodes, self.lag)

    def fills_every_split(self) -> bool:
        return all(map(len, self.anchors.values()))

    def pairs(self, read: Reader, split: Split, draw: Draw) -> PairBatch:
        anchors = self.anchors[split][draw.indices[draw.share]]
        return PairBatch(*read(np.concatenate([anchors, anchors + self.lag])).chunk(2))
