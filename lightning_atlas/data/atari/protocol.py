"""The benchmark's rules: what is played, how it is split, and which variables are probed."""

from importlib.metadata import version
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_atlas.data.atari import emulator
from lightning_atlas.data.episodes.collection import Collection, folder_name
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.labels import Labels
from lightning_atlas.data.splits import SPLITS
from lightning_atlas.playing.user_code import Policy, UserCode

MIN_EPISODE_FRAMES = 65
MIN_ENTROPY = 0.6
"""In nats. A variable that changes less than this is not probed."""
_BYTES_PER_STEP = 2_200  # Enough for the games with the busiest screens.


class EpisodeSet(NamedTuple):
    """The episodes for pretraining, or those for the probe, with each one's key and split."""

    frames: Frames
    keys: list[int]
    splits: np.ndarray
    labels: Labels | None


def collection_of(
    root: Path,
    game: str,
    purpose: str,
    seed: int,
    steps: int,
    policy: Policy | None = None,
    cache_name: str | None = None,
) -> Collection:
    """The rollouts of eight emulators. Those of a policy are kept apart, under `cache_name`."""
    folder, settings = root / "atari" / game, {"game": game, "purpose": purpose, "seed": seed}
    if policy is not None:
        identity = repr([cache_name, policy if isinstance(policy, str) else None])
        settings["policy"] = name = folder_name(cache_name or "policy", identity)
        folder /= name
    player = [] if policy is None else [UserCode("policy", policy)]
    return Collection(
        folder / f"{purpose}-seed{seed}-steps{steps}" if policy is None or cache_name else None,
        settings,
        steps,
        emulator,
        lambda number, share: (game, [int(purpose == "probe"), number, seed], share, *player),
        title=f"{game} ({purpose}_steps={steps})",
        bytes_per_step=_BYTES_PER_STEP,
        versions={"ale_py": version("ale-py")},
        min_episode_frames=MIN_EPISODE_FRAMES,
    )


def ordered_splits(count: int, is_probed: bool) -> np.ndarray:
    """Each episode's split: 70/10/20 for the probe, which needs three, and otherwise 80/20."""
    last = count * 8 // 10
    ends = [min(count * 7 // 10, last - 1), last, count] if is_probed else [last, count, count]
    return np.repeat(SPLITS, np.diff([0, *ends]))


def drop_low_entropy(labels: Labels) -> Labels:
    counts = (np.unique(column, return_counts=True)[1] for column in labels.values.T)
    shares = (count / count.sum() for count in counts)
    keep = np.array([-share @ np.log(share) >= MIN_ENTROPY for share in shares], bool)
    return Labels(list(compress(labels.variables, keep)), labels.values[:, keep])
