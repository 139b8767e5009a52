"""Where a game's rollouts are cached, and how their frames and RAM are read."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from lightning_atlas.data.atari import emulator
from lightning_atlas.data.episodes.collection import Collection, Job, folder_name, shares_of
from lightning_atlas.data.episodes.frames import CachedFrames
from lightning_atlas.data.episodes.rollout import Rollout
from lightning_atlas.playing.user_code import Policy, UserCode

Purpose = Literal["pretrain", "probe"]

MIN_EPISODE_FRAMES = 65
_BYTES_PER_STEP = 2_200  # Enough for the games with the busiest screens.


class AtariFrames(CachedFrames):
    def __init__(self, rollouts: Sequence[Rollout]) -> None:
        super().__init__(rollouts, (1, -1, emulator.SCREEN_WIDTH), np.uint8)

    def ram(self, addresses: Sequence[int]) -> np.ndarray:
        """uint8 `[frames, len(addresses)]`"""
        return np.concatenate([notes[:, addresses] for notes in self.notes()])


def collection_of(
    root: Path,
    game: str,
    purpose: Purpose,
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
    jobs = []
    for index, share in enumerate(shares_of(steps)):
        key = [get_args(Purpose).index(purpose), index, seed]
        arguments = game, key, share, *([] if policy is None else [UserCode("policy", policy)])
        jobs.append(Job(settings | {"emulator": index, "steps": share}, arguments))
    return Collection(
        folder / f"{purpose}-seed{seed}-steps{steps}",
        jobs,
        emulator,
        title=f"{game} ({purpose})",
        size_setting=f"{purpose}_steps={steps}",
        bytes_per_step=_BYTES_PER_STEP,
        versions={"ale_py": version("ale-py")},
        min_episode_frames=MIN_EPISODE_FRAMES,
    )
