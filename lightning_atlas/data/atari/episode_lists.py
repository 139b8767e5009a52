"""Episodes that the user already has, as `atariari`'s `get_episodes` returns them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from lightning_atlas.contracts import Variable
from lightning_atlas.data.atari.protocol import EpisodeSet, drop_low_entropy, ordered_splits
from lightning_atlas.data.episodes.frames import frames_in_memory
from lightning_atlas.data.episodes.inputs import is_list
from lightning_atlas.data.labels import Labels
from lightning_atlas.data.splits import SPLITS
from lightning_atlas.errors import InputError

EpisodeList = Sequence[Sequence[Any]]


def read_lists(lists: Sequence[EpisodeList], categories: Mapping[str, Any]) -> EpisodeSet:
    parts, label_parts = _episodes_and_labels(lists)
    episodes, sizes = list(chain.from_iterable(parts)), list(map(len, parts))
    if not all(sizes):
        raise InputError("One of the lists has no episodes. Every split needs at least one.")
    if len(parts) == 1 and len(episodes) < (needed := 3 if label_parts else 2):
        raise InputError(f"The splits need {needed} episodes, and there are {len(episodes)}.")
    for part, label_part in zip(parts, label_parts, strict=False):
        if list(map(len, part)) != list(map(len, label_part)):
            raise InputError("Episodes and labels differ in length. Give one label for each frame.")
    frames = frames_in_memory((f"episode {i}", _pixels(i, own)) for i, own in enumerate(episodes))
    rows = [row for part in label_parts for episode in part for row in episode]
    labels = _labels(rows, categories) if rows else None
    if len(parts) == 1:  # `get_episodes` has already filtered the variables of ready-made splits.
        splits = ordered_splits(len(episodes), bool(rows))
        labels = labels and drop_low_entropy(labels)
    else:
        splits = np.repeat(SPLITS[: len(parts)], sizes)
    return EpisodeSet(frames, frames.content_keys(frames.episode_lengths), splits, labels)


def _episodes_and_labels(lists: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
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


def _pixels(number: int, episode: Sequence[Any]) -> Iterator[np.ndarray]:
    """uint8 `[channels, height, width]`. `get_episodes` gives the bytes as floats."""
    for position, frame in enumerate(episode):
        where = f"Frame {position} of episode {number}"
        values = frame.numpy(force=True) if isinstance(frame, Tensor) else np.asarray(frame)
        values = values[None] if values.ndim == 2 else values
        if values.ndim != 3 or values.dtype.kind not in "uif" or values.shape[0] > values.shape[2]:
            raise InputError(f"{where} must be numbers in the shape [channels, height, width].")
        with np.errstate(invalid="ignore"):
            pixels = values.astype(np.uint8, copy=False)
        if pixels is not values and not np.array_equal(pixels, values):
            raise InputError(f"{where} must hold whole numbers from 0 to 255. Undo any scaling.")
        yield pixels


def _labels(rows: Sequence[Any], categories: Mapping[str, Any]) -> Labels:
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise InputError("Each frame's labels must be a dict with the same variables as the first.")
    values = np.array([[row[name] for name in rows[0]] for row in rows])
    if values.ndim != 2 or values.dtype.kind not in "buif" or (values % 1 != 0).any():
        raise InputError("Labels must be whole numbers, one for each variable and frame.")
    return Labels([Variable(name, categories.get(name, ())) for name in rows[0]], values)
