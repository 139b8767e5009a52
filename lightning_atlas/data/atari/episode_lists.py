"""Episodes that the user already has, as `atariari`'s `get_episodes` returns them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from torch import Tensor

from lightning_atlas.contracts import Variable
from lightning_atlas.data.atari.probe_splits import ProbeSplits, drop_low_entropy
from lightning_atlas.data.episodes import splits
from lightning_atlas.data.episodes.frames import GivenFrames
from lightning_atlas.data.episodes.raw import is_list
from lightning_atlas.errors import InputError

EpisodeList = Sequence[Sequence[Any]]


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

    frames = GivenFrames(map(_named_frames, range(len(episodes)), episodes))
    if not label_parts:
        return splits.PairSplits(frames, ranges)
    names, labels = _label_table([row for part in label_parts for rows in part for row in rows])
    variables = [Variable(name, categories.get(name, ())) for name in names]
    if len(parts) == 1:  # `get_episodes` has already filtered the variables of ready-made splits.
        variables, labels = drop_low_entropy(variables, labels)
    probe = ProbeSplits(frames, ranges, variables, labels)
    if not len(probe.indices["test"]):
        raise InputError("Every test frame also occurs in an earlier split. Give more episodes.")
    return probe


def _episodes_and_labels(
    lists: Sequence[EpisodeList],
) -> tuple[Sequence[EpisodeList], Sequence[EpisodeList]]:
    episodes = (episode for part in lists for episode in (part if is_list(part) else [None]))
    if not all(map(is_list, episodes)):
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


def _named_frames(number: int, episode: Sequence[Any]) -> tuple[str, Iterator[np.ndarray]]:
    name = f"episode {number}"
    return name, (_pixels(frame, f"Frame {i} of {name}") for i, frame in enumerate(episode))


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
