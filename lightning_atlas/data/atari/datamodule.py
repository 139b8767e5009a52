"""The AtariARI benchmark as a DataModule."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Benchmark, Split, Variable
from lightning_atlas.data.atari.annotations import categories_by_variable, game_annotations
from lightning_atlas.data.atari.collection import (
    MIN_EPISODE_FRAMES,
    AtariFrames,
    Purpose,
    collection_of,
)
from lightning_atlas.data.atari.emulator import Emulator
from lightning_atlas.data.atari.episode_lists import EpisodeList, read_lists
from lightning_atlas.data.atari.games import plain_name
from lightning_atlas.data.atari.probe_splits import ProbeSplits, drop_low_entropy
from lightning_atlas.data.atari.published import atari_benchmark, published_f1
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.episodes import splits
from lightning_atlas.data.episodes.collection import NUM_ROLLOUTS, Collection, private_cache
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.episodes.inventory import EpisodeInventory, Splits
from lightning_atlas.data.episodes.raw import raw_frames
from lightning_atlas.data.history.inventory import fingerprint
from lightning_atlas.data.sampling import Batches, Pairs
from lightning_atlas.data.shape_and_size import Outline
from lightning_atlas.errors import InputError, require_at_least, require_choice
from lightning_atlas.gpu.resident import Reader
from lightning_atlas.limits import require_disk, require_memory
from lightning_atlas.playing.user_code import checked_policy
from lightning_atlas.storage import data_folder

_STEPS_FOR_ANY_GAME = 4_000
_INDEX_BYTES_PER_STEP = 40


class AtariARIDataModule(PairDataModule):
    """Consecutive Atari frames, and frames labelled by the console's RAM.

    This is the benchmark of "Unsupervised State Representation Learning in Atari" (Anand et al.,
    2019). Frames are uint8 `[batch, 1, 210, 160]`, and a pair's anchor is the earlier frame. They
    are collected when first needed, cached, and read from disk batch by batch.

    Args:
        game: One of the 24 annotated games, such as Pong, ms_pacman or ALE/MsPacman-v5.
        data_dir: Where frames are cached. None is the user's cache folder.
        batch_size: Pairs in a batch, for each process.
        pretrain_steps: Steps played for the training and validation pairs.
        probe_steps: Steps played, in other rollouts, for the labelled splits and the test pairs.
        seed: Decides the frames and every batch. None follows `seed_everything`.
        annotations: Your own table of variables: a CSV file with the columns variable, address
            and perhaps game and categories, or a mapping from variable to RAM address.
        num_workers: Processes that play while frames are collected. None is one for each core,
            and 0 plays in this process. The frames do not depend on it.
        policy: A function, or its import path, from a uint8 `[210, 160]` frame to the number of
            an action in the game's minimal set. None plays at random.
        cache_name: Keeps the policy's frames in the cache under this name, so change it whenever
            the policy changes. None plays them afresh in every run.
    """

    symmetric_pairs = False
    _inventory: EpisodeInventory

    def __init__(
        self,
        game: str = "Pong",
        data_dir: str | Path | None = None,
        batch_size: int = 64,
        pretrain_steps: int = 100_000,
        probe_steps: int = 50_000,
        seed: int | None = None,
        annotations: str | Path | Mapping[str, Any] | None = None,
        num_workers: int | None = None,
        policy: str | Callable[..., Any] | None = None,
        cache_name: str | None = None,
    ) -> None:
        super().__init__(batch_size, seed)
        self.game, self._annotations = game_annotations(game, annotations)
        self.data_dir = data_folder(data_dir)
        self.pretrain_steps = _checked_steps("pretrain", pretrain_steps)
        self.probe_steps = _checked_steps("probe", probe_steps)
        self.num_workers = num_workers
        require_at_least(0, num_workers=num_workers or 0)
        self._was_given_episodes = False
        self.policy, self.cache_name = checked_policy(policy), cache_name

    @classmethod
    def from_episodes(
        cls,
        *lists: EpisodeList,
        pretrain: Sequence[EpisodeList] | None = None,
        game: str | None = None,
        batch_size: int = 64,
        seed: int | None = None,
        annotations: str | Path | Mapping[str, Any] | None = None,
    ) -> Self:
        """Use episodes that you have: `from_episodes(*get_episodes(...))`, in any of its modes.

        An episode is a list of frames `[channels, height, width]` with values from 0 to 255, and
        its labels are a list of `{variable: value}`.

        Args:
            lists: `episodes, labels`; the six lists of the probe mode; or, without labels,
                `episodes` or `train_episodes, val_episodes`.
            pretrain: `(episodes,)` or `(train_episodes, val_episodes)` to pretrain on. None
                pretrains on the training and validation episodes of `lists`.
            game: The name to report, beside the published scores if it has any.
            batch_size: Pairs in a batch, for each process.
            seed: Decides every batch. None follows `seed_everything`.
            annotations: A table that gives the variables' categories. None is the benchmark's.
        """
        data = cls(batch_size=batch_size, seed=seed)
        data.game = plain_name(game or "unknown")
        data._was_given_episodes = True
        categories = categories_by_variable(annotations, data.game)
        data._pretraining = given = read_lists(lists, categories)
        data._probe = given if isinstance(given, ProbeSplits) else None
        if pretrain is not None:
            data._pretraining = read_lists(pretrain, categories)
            if data._pretraining.frames.shape != (shape := given.frames.shape):
                raise InputError(f"pretrain must hold frames of shape {shape}, like the others.")
        return data

    def outline(self) -> Outline:
        if self._was_given_episodes:
            items = len(self._pretraining.anchors["train"])
            labelled = len(self._probe.indices["train"]) if self._probe else 0
        else:
            self._require_room()
            items, labelled = self.pretrain_steps, self.probe_steps * 7 // 10
        return Outline(self._frame_shape, torch.uint8, items, labelled, random_views=False)

    def prepare_data(self) -> None:
        """Collect what the cache lacks, and check that it is enough for every split."""
        if not self._was_given_episodes:
            self._require_room()
        _ = self._probe, self._pretraining

    def pair_source(self, split: Split) -> Pairs:
        """The benchmark has no test split for pretraining, so test pairs are the probe's."""
        require_choice("split", split, get_args(Split))
        source = self._labelled() if split == "test" else self._kept(self._pretraining)
        pairs = partial(source.pairs, self._reader(source.frames), split)
        return Pairs(len(source.anchors[split]), pairs, random_views=False)

    def label_variables(self) -> Sequence[Variable]:
        """The annotated variables whose entropy is at least 0.6 nats."""
        return [] if self._probe is None else list(self._probe.variables)

    def labels(self, split: Split) -> Tensor:
        """int64 `[frames, variables]`: the labels of `labelled_batches`, without the frames."""
        require_choice("split", split, get_args(Split))
        return self._labelled().labels(split)

    def label_episodes(self, split: Split) -> list[int]:
        """The episode of each frame of `labelled_batches`."""
        require_choice("split", split, get_args(Split))
        probe = self._labelled()
        return probe.episodes_of(probe.indices[split])

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        """`(frames, labels)` for one of the probe's splits, in the order in which it was played."""
        require_choice("split", split, get_args(Split))
        probe = self._labelled()
        make = partial(probe.batch, self._reader(probe.frames), split)
        return Batches(len(probe.indices[split]), self.measuring_batch_size, make)

    def raw_batches(self, raw: Any) -> Batches[Tensor]:
        """For screens `[frames, height, width]`, grey or with their colours last, at any size."""
        if getattr(raw, "shape", ())[1:] == self._frame_shape:  # As this module's batches are.
            raw = np.moveaxis(np.asarray(raw), 1, -1)
        frames = torch.from_numpy(raw_frames(raw, self._frame_shape))
        return Batches(len(frames), self.measuring_batch_size, lambda i, j: frames[i:j])

    def budget(self) -> dict[str, Any]:
        collected = not self._was_given_episodes
        budget = super().budget() | {
            "game": self.game,
            "pretrain_steps": self.pretrain_steps if collected else None,
            "probe_steps": self.probe_steps if collected else None,
            "pretrain_frames": int(self._pretraining.frames.episode_lengths.sum()),
            "published_f1": published_f1(self.game) if self.policy is None else None,
        }
        if not collected:  # Collected frames differ between the seeds of one experiment.
            budget["fingerprint"] = fingerprint(self._inventory.keys)
        if self._probe is not None:
            budget["probe_frames"] = int(self._probe.frames.episode_lengths.sum())
            indices = self._labelled().indices
            budget |= {f"probe_{split}_frames": len(own) for split, own in indices.items()}
        return budget

    def benchmark(self) -> Benchmark:
        return atari_benchmark(self.game, is_comparable=self.policy is None)

    def take_inventory(self) -> EpisodeInventory:
        parts = {"pretraining": self._pretraining}
        if self._probe is self._pretraining:
            parts = {"given": self._pretraining}
        elif self._probe is not None:
            parts["probe"] = self._probe
        play = {} if self._was_given_episodes else {"game": self.game, "seed": self.seed}
        if self.policy is not None:  # Not its name: the same policy may come under another.
            play["policy"] = "own"
        steps = {"probe_steps": self.probe_steps}
        if self._trainer_fn() != "test":  # The test reads no pretraining frames.
            steps["pretrain_steps"] = self.pretrain_steps
        return EpisodeInventory(parts, play, steps)

    def _kept(self, planned: Splits) -> Splits:
        places = self.kept_places()
        return planned if places is None else self._inventory.kept(planned, places)

    @cached_property
    def _frame_shape(self) -> tuple[int, ...]:
        if self._was_given_episodes:
            return self._pretraining.frames.shape
        return 1, *Emulator(self.game, np.random.default_rng(0)).frame().shape

    @cached_property
    def _pretraining(self) -> splits.PairSplits:
        frames = self._collect("pretrain", self.pretrain_steps, min_episodes=2)
        return splits.PairSplits(frames, splits.split_for_pretraining(len(frames.episode_lengths)))

    @cached_property
    def _probe(self) -> ProbeSplits | None:
        frames = self._collect("probe", self.probe_steps, min_episodes=3)
        variables, labels = drop_low_entropy(
            [Variable(row.variable, row.categories) for row in self._annotations],
            frames.ram([row.address for row in self._annotations]),
        )
        episodes = splits.split_for_probing(len(frames.episode_lengths))
        probe = ProbeSplits(frames, episodes, variables, labels)
        if not len(probe.indices["test"]):
            raise InputError(
                f"With probe_steps={self.probe_steps}, every test frame of {self.game} also occurs "
                f"in an earlier split. {_ask_for('probe', 4 * self.probe_steps)}"
            )
        return probe

    def _reader(self, frames: Frames) -> Reader:
        return self.resident(frames, "frames", int(frames.episode_lengths.sum()), frames.read)

    def _labelled(self) -> ProbeSplits:
        if self._probe is None:
            raise InputError(
                "These episodes came without labels, so they have no probe or test split. "
                "Give from_episodes the labels too."
            )
        return self._kept(self._probe)

    def _require_room(self) -> None:
        """For both purposes, before the first is played."""
        steps: dict[Purpose, int] = {"pretrain": self.pretrain_steps, "probe": self.probe_steps}
        job = f"Collecting pretrain_steps={self.pretrain_steps} and probe_steps={self.probe_steps}"
        size = sum(
            self._collection(self.data_dir, *item).bytes_to_collect() for item in steps.items()
        )
        require_disk(size, self.data_dir, job, "Ask for fewer steps, or choose another data_dir.")
        require_memory(_INDEX_BYTES_PER_STEP * sum(steps.values()), job, "Ask for fewer steps.")

    def _collection(self, root: Path, purpose: Purpose, steps: int) -> Collection:
        policy = self.policy, self.cache_name
        return collection_of(root, self.game, purpose, self.seed, steps, *policy)

    def _collect(self, purpose: Purpose, steps: int, min_episodes: int) -> AtariFrames:
        root = self.data_dir if self.policy is None or self.cache_name else private_cache(self)
        rollouts = self._collection(root, purpose, steps).rollouts(self.num_workers)
        found = sum(len(rollout.episode_lengths) for rollout in rollouts)
        if found < min_episodes:
            enough = 2 * steps * min_episodes / max(found, 1)  # Twice the estimate, to be safe.
            raise InputError(
                f"{purpose}_steps={steps} gives {found} episode(s) of {self.game} with at least "
                f"{MIN_EPISODE_FRAMES} frames, and the splits need {min_episodes}. "
                f"{_ask_for(purpose, enough)}"
            )
        return AtariFrames(rollouts)


def _checked_steps(purpose: Purpose, steps: int) -> int:
    if not isinstance(steps, Integral) or isinstance(steps, bool):
        raise InputError(f"{purpose}_steps must be a whole number, but it is {steps!r}.")
    if steps < NUM_ROLLOUTS * MIN_EPISODE_FRAMES:
        raise InputError(
            f"{purpose}_steps={steps} is too few for {NUM_ROLLOUTS} emulators to play episodes of "
            f"{MIN_EPISODE_FRAMES} frames. {_ask_for(purpose, steps)}"
        )
    return int(steps)


def _ask_for(purpose: Purpose, steps: float) -> str:
    rounded = max(1000 * math.ceil(steps / 1000), _STEPS_FOR_ANY_GAME)
    return f"Ask for {purpose}_steps={rounded} or more."
