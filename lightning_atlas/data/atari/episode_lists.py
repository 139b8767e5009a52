"""Episodes that the user already has, as `atariari`'s `get_episodes` returns them."""

from collections.abc import Mapping, Sequence, Sized
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Variable
from lightning_atlas.data.atari import splits
from lightning_atlas.data.atari.emulator import FramePacker
from lightning_atlas.data.atari.frames import unpack
from lightning_atlas.errors import InputError

EpisodeList = Sequence[Sequence[Any]]


class GivenFrames:
    """A compressed copy of some episodes, in memory."""

    def __init__(self, episodes: EpisodeList) -> None:
        self.episode_lengths = np.array([len(episode) for episode in episodes])
        if not self.episode_lengths.all():
            raise InputError(f"Episode {self.episode_lengths.argmin()} has no frames. Remove it.")
        self.shape = _pixels(episodes[0][0], "Frame 0 of episode 0").shape
        pack = FramePacker()
        self._fingerprints = bytearray()
        self._packed_frames = []
        for number, episode in enumerate(episodes):
            for position, frame in enumerate(episode):
                where = f"Frame {position} of episode {number}"
                pixels = _pixels(frame, where)
                if pixels.shape != self.shape:
                    raise InputError(
                        f"{where} has shape {pixels.shape}, and the first has {self.shape}. "
                        "Give frames of one shape."
                    )
                fingerprint, packed_frame = pack(pixels)
                self._fingerprints += fingerprint
                self._packed_frames.append(packed_frame)

    def read(self, indices: np.ndarray) -> Tensor:
        frames = torch.empty(len(indices), *self.shape, dtype=torch.uint8)
        unpack((self._packed_frames[index] for index in indices), frames, range(len(indices)))
        return frames

    def fingerprints(self) -> np.ndarray:
        return np.frombuffer(self._fingerprints, "V16")


def read_lists(
    lists: Sequence[EpisodeList], categories: Mapping[str, tuple[str, ...]]
) -> splits.PairSplits:
    """The splits of `lists`, which are `ProbeSplits` if they have labels."""
    parts, label_parts = _episodes_and_labels(lists)
    episodes = list(chain.from_iterable(parts))
    if len(parts) > 1:
        if not all(map(len, parts)):
            raise InputError("One of the lists has no episodes. Every split needs at least one.")
        ranges = splits.consecutive_splits(*accumulate(map(len, parts)))
    else:
        needed = 3 if label_parts else 2
        if len(episodes) < needed:
            raise InputError(f"The splits need {needed} episodes, and there are {len(episodes)}.")
        split = splits.split_for_probing if label_parts else splits.split_for_pretraining
        ranges = split(len(episodes))
    for part, label_part in zip(parts, label_parts, strict=False):
        if list(map(len, part)) != list(map(len, label_part)):
            raise InputError("Episodes and labels differ in length. Give one label for each frame.")

    frames = GivenFrames(episodes)
    if not label_parts:
        return splits.PairSplits(frames, ranges)
    names, labels = _label_table([row for part in label_parts for rows in part for row in rows])
    variables = [Variable(name, categories.get(name, ())) for name in names]
    if len(parts) == 1:  # `get_episodes` has already filtered the variables of ready-made splits.
        variables, labels = splits.drop_low_entropy(variables, labels)
    probe = splits.ProbeSplits(frames, ranges, variables, labels)
    if not len(probe.indices["test"]):
        raise InputError("Every test frame also occurs in an earlier split. Give more episodes.")
    return probe


def _episodes_and_labels(
    lists: Sequence[EpisodeList],
) -> tuple[Sequence[EpisodeList], Sequence[EpisodeList]]:
    episodes = (episode for part in lists for episode in (part if _is_list(part) else [None]))
    if not all(map(_is_list, episodes)):
        raise InputError("Each list must hold episodes, and each episode frames or their labels.")
    if len(lists) == 6:
        train, val, train_labels, val_labels, test, test_labels = lists
        return [train, val, test], [train_labels, val_labels, test_labels]
    if len(lists) == 2 and isinstance(next(chain.from_iterable(lists[1]), None), Mapping):
        return lists[:1], lists[1:]
    if len(lists) in (1, 2):
        return lists, []
    raise InputError(
        f"from_episodes got {len(lists)} lists. Give (episodes), (episodes, labels), "
        "(train episodes, validation episodes), or the six lists of get_episodes' probe mode."
    )


def _is_list(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | Mapping)


def _pixels(frame: Any, where: str) -> np.ndarray:
    """uint8 `[channels, height, width]`. `get_episodes` gives the bytes as floats."""
    values = frame.numpy(force=True) if isinstance(frame, Tensor) else np.asarray(frame)
    values = values[None] if values.ndim == 2 else values
    if values.ndim != 3 or values.dtype.kind not in "uif" or values.shape[0] > values.shape[2]:
        raise InputError(f"{where} must be numbers in the shape [channels, height, width].")
    with np.errstate(invalid="ignore"):
        pixels = values.astype(np.uint8, copy=False)
    if pixels is not values and not np.array_equal(pixels, values):
        raise InputError(f"{where} must hold whole numbers from 0 to 255. Undo any scaling.")
    return pixels


def _label_table(rows: Sequence[Any]) -> tuple[list[str], np.ndarray]:
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise InputError("Each frame's labels must be a dict with the same variables as the first.")
    names = list(rows[0])
    labels = np.array([[row[name] for name in names] for row in rows])
    if labels.ndim != 2 or labels.dtype.kind not in "buif" or (labels % 1 != 0).any():
        raise InputError("Labels must be whole numbers, one for each variable and frame.")
    return names, labels
