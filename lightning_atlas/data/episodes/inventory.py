"""Sets of episodes as an inventory, such as Atari's for pretraining and for the probe."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar, cast

import numpy as np

from lightning_atlas.data.episodes.frames import CachedFrames, Frames
from lightning_atlas.data.episodes.splits import PairSplits
from lightning_atlas.data.history.inventory import (
    PLACES,
    Entry,
    Inventory,
    content_key,
    pack,
    unpack_array,
    unpack_list,
)
from lightning_atlas.data.history.stretches import carry_over
from lightning_atlas.data.history.unrecorded import require_unchanged

Splits = TypeVar("Splits", bound=PairSplits)


class EpisodeInventory(Inventory):
    """Collected episodes are known by where they were played, and given ones by their frames.

    Frames alone can't tell collected episodes apart: two plays of a game often start alike.

    Args:
        parts: The splits of each set of episodes, by what messages call it.
        play: The game or environment and the seed of collected episodes. Empty if they were given.
        steps: The settings that move the splits which are in use.
    """

    kind = "episodes"

    def __init__(
        self, parts: Mapping[str, PairSplits], play: Mapping[str, Any], steps: Mapping[str, int]
    ) -> None:
        self.parts, self.play, self.steps = list(parts.values()), play, steps
        names, keys, places = [], [], []
        for purpose, part in parts.items():
            own = np.zeros(len(part.frames.episode_lengths))
            for split, episodes in part.episodes.items():
                own[episodes] = PLACES[split]
            places.append(own)
            names += [f"{purpose} episode {number}" for number in range(len(own))]
            keys += _episode_keys(part.frames, f"{sorted(play.items())} {purpose}")
        super().__init__(names, keys, np.concatenate(places))
        self._frame_counts = np.concatenate([part.frames.episode_lengths for part in self.parts])
        self._latest: tuple[object, list[PairSplits]] = None, []

    def kept(self, planned: Splits, places: np.ndarray) -> Splits:
        """One of the parts, with its episodes in `places`."""
        if self._latest[0] is not places:
            self._latest = places, self._resplit(places)
        return cast(Splits, self._latest[1][self.parts.index(planned)])

    def _resplit(self, places: np.ndarray) -> list[PairSplits]:
        return [
            part.with_episodes({s: np.flatnonzero(own == PLACES[s]) for s in part.episodes})
            for part, own in zip(self.parts, self._by_part(places), strict=True)
        ]

    def can_use(self, places: np.ndarray) -> bool:
        return all(part.fills_every_split() for part in self._resplit(places))

    def sketch(self) -> dict[str, Any]:
        return {"frame_counts": pack(self._frame_counts.tolist()), "trace": pack(self._trace())}

    def recognise(self, entry: Entry, unknown: np.ndarray) -> np.ndarray | int:
        """A given episode that was cut or extended: most of it, or of the old one, is shared."""
        if self.play:
            return 0
        counts = np.array(unpack_list(entry["frame_counts"]))
        marks, trace = unpack_array(entry["places"]).repeat(counts), unpack_array(entry["trace"])
        carried = carry_over(marks, trace, counts, self._trace(), self._frame_counts)
        starts = np.cumsum(self._frame_counts) - self._frame_counts
        enough = np.minimum(self._frame_counts, np.median(counts)) / 2
        return sum(
            place * (np.add.reduceat(carried & place > 0, starts, dtype=int) > enough)
            for place in PLACES.values()
        )

    def infer(self, facts: Mapping[str, Any]) -> int:
        if self.play and all(facts.get(name) == value for name, value in self.play.items()):
            require_unchanged({k: v for k, v in facts.items() if v is not None}, self.steps)
        return 0

    def _by_part(self, places: np.ndarray) -> Sequence[np.ndarray]:
        ends = accumulate(len(part.frames.episode_lengths) for part in self.parts[:-1])
        return np.split(places, list(ends))

    def _trace(self) -> np.ndarray:
        return np.concatenate([p.frames.fingerprints().view(np.uint8)[::16] for p in self.parts])


def _episode_keys(frames: Frames, play: str) -> list[int]:
    if isinstance(frames, CachedFrames):
        return [content_key(f"{play} {origin}".encode()) for origin in frames.episode_origins]
    return content_keys(frames)


def content_keys(frames: Frames) -> list[int]:
    """For each episode, a number that only episodes with the same frames share."""
    episodes = np.split(frames.fingerprints(), np.cumsum(frames.episode_lengths)[:-1])
    return [content_key(episode) for episode in episodes]
