"""The AtariARI benchmark as a DataModule."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_atlas.contracts import Benchmark, Split, Variable
from lightning_atlas.data.atari import protocol
from lightning_atlas.data.atari.annotations import categories_by_variable, game_annotations
from lightning_atlas.data.atari.emulator import SCREEN_WIDTH, Emulator
from lightning_atlas.data.atari.episode_lists import EpisodeList, read_lists
from lightning_atlas.data.atari.games import plain_name
from lightning_atlas.data.atari.protocol import MIN_EPISODE_FRAMES, EpisodeSet
from lightning_atlas.data.atari.published import atari_benchmark
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.episodes.collection import NUM_ROLLOUTS, Collection, require_room
from lightning_atlas.data.episodes.frames import Frames, played_keys
from lightning_atlas.data.episodes.module import EpisodeDataModule
from lightning_atlas.data.labels import Labels
from lightning_atlas.data.module import pairs_at_lag
from lightning_atlas.data.sampling import Batches, Pairs
from lightning_atlas.data.source import Lengths, Source, Starts
from lightning_atlas.data.splits import SPLITS, Plan, SplitRule
from lightning_atlas.errors import InputError, require_counts
from lightning_atlas.gpu.resident import Reader
from lightning_atlas.playing.user_code import checked_policy
from lightning_atlas.storage import data_folder

_STEPS_FOR_ANY_GAME = 4_000


class AtariARIDataModule(EpisodeDataModule):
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
            up to 8, and 0 plays in this process. The frames do not depend on it.
        policy: A function, or its import path, from a uint8 `[210, 160]` frame to the number of
            an action in the game's minimal set. None plays at random.
        cache_name: Keeps the policy's frames in the cache under this name, so change it whenever
            the policy changes. None plays them afresh in every run.
    """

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
        super().__init__(None, SplitRule("episode"), None, None, batch_size, seed)
        self.game, self._annotations = game_annotations(game, annotations)
        self.annotations, self._title = annotations, self.game
        self.data_dir, self.num_workers = data_folder(data_dir), num_workers
        self.pretrain_steps, self.probe_steps = pretrain_steps, probe_steps
        self.policy, self.cache_name = checked_policy(policy), cache_name
        self._steps = {"probe": probe_steps, "pretrain": pretrain_steps}
        """What is played, by purpose. Empty if the episodes were given."""
        self._sets: dict[str, EpisodeSet] = {}
        """The source holds those that were needed so far, the probe's first."""
        require_counts(0, pretrain_steps=pretrain_steps, probe_steps=probe_steps)
        require_counts(0, num_workers=num_workers or 0)
        for purpose, steps in self._steps.items():
            if steps < NUM_ROLLOUTS * MIN_EPISODE_FRAMES:
                raise _too_few(purpose, steps, "is too few for an episode in every emulator", steps)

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
            game: The name to report.
            batch_size: Pairs in a batch, for each process.
            seed: Decides every batch. None follows `seed_everything`.
            annotations: A table that gives the variables' categories. None is the benchmark's.
        """
        data = cls(batch_size=batch_size, seed=seed)
        del data.game, data.pretrain_steps, data.probe_steps  # A run would record them as true.
        data._title, data._steps = plain_name(game or "unknown"), {}
        categories = categories_by_variable(annotations, data._title)
        given = read_lists(lists, categories)
        data._sets = {"probe" if given.labels else "pretrain": given}
        if pretrain is not None:
            data._sets["pretrain"] = read_lists(pretrain, categories)
            if data._sets["pretrain"].frames.shape != (shape := given.frames.shape):
                raise InputError(f"pretrain must hold frames of shape {shape}, like the others.")
        if given.labels:
            data.labelled_rows("test")  # Refuses a test split of nothing but duplicates.
        return data

    def prepare_data(self) -> None:
        """Collect what the cache lacks, and check that it is enough for every split."""
        if self._steps:
            require_room(*map(self._collection, self._steps))
        self._collect(*self._steps)

    def setup(self, stage: str | None = None) -> None:
        self._collect(*self._steps)
        super().setup(stage)

    def open(self, raw: None, preparation: Mapping[str, Any], with_labels: bool) -> Source:
        if not self._sets:
            self._collect("probe")
        sets = {name: self._sets[name] for name in ("probe", "pretrain") if name in self._sets}
        rollouts = [rollout for own in sets.values() for rollout in own.frames.rollouts]
        frames = Frames(rollouts, next(iter(sets.values())).frames.shape, np.uint8)
        units = pd.DataFrame(
            [
                (f"{purpose} episode {number}", purpose, key, str(split))
                for purpose, own in sets.items()
                for number, (key, split) in enumerate(zip(own.keys, own.splits, strict=True))
            ],
            columns=["name", "purpose", "key", "split"],
        ).assign(length=frames.episode_lengths)
        hashes = None if self._steps else frames.row_hashes()  # Two plays often start alike.
        return Source(self._title, units, frames.read, row_hashes=hashes)

    @property
    def lengths(self) -> Lengths:
        return Lengths(lag=1)

    @cached_property
    def preparation(self) -> dict[str, Any]:
        """The frames' shape, so that raw screens can be resized without collecting any."""
        if self.trained:
            return self.trained
        if self._sets:
            return {"frame_shape": list(next(iter(self._sets.values())).frames.shape)}
        return {"frame_shape": [1, *Emulator(self.game, np.random.default_rng(0)).frame().shape]}

    def plan_splits(self) -> Plan:
        return Plan("episode", self.source.blocks().assign(split=self.source.units["split"]))

    def pair_source(self, split: Split) -> Pairs:
        """The benchmark has no test split for pretraining, so test pairs are the probe's."""
        if split != "test":
            self._collect("pretrain")
        purpose = "pretrain" if split != "test" and "pretrain" in self._sets else "probe"
        blocks = self._blocks_for(purpose, split)
        return pairs_at_lag(self._reader(purpose), blocks, self.lengths)

    def row_reader(self, source: Source) -> Reader:
        return self._reader("probe")

    def read_labels(self) -> Labels:
        """The annotated variables whose entropy is at least 0.6 nats."""
        self._collect("probe")
        labels = self._sets["probe"].labels if "probe" in self._sets else None
        return labels or Labels([], np.empty((0, 0)))

    def labelled_rows(self, split: Split) -> np.ndarray:
        """The test split keeps only the frames that the probe's other splits do not hold."""
        rows = Starts(self._blocks_for("probe", split))[:]
        if split == "test":
            hashes = self._sets["probe"].frames.row_hashes()
            rows = rows[~np.isin(hashes[rows], np.delete(hashes, rows))]
        if not len(rows):
            cure = "Raise probe_steps." if self._steps else "Give more episodes."
            raise InputError(f"Every {split} frame of {self._title} is in an earlier split. {cure}")
        return rows

    def labels(self, split: Split) -> Tensor:
        """int64 `[frames, variables]`: the labels of `labelled_batches`, without the frames."""
        rows = self.labelled_rows(split)
        return self.label_table.of_rows(rows)

    def prediction_batches(self) -> Batches[tuple[Any, ...]]:
        """The test split's frames."""
        batches = list(PairDataModule.prediction_batches(self))
        # Lightning would take a list for several loaders.
        return Batches(len(batches), 1, lambda index, _: batches[index])

    def budget(self) -> dict[str, Any]:
        self._collect(*self._steps)
        budget = super().budget() | {"game": self._title}
        if self._steps:  # Played frames differ between the seeds of one experiment.
            del budget["fingerprint"], budget["fingerprint_without_labels"]
        budget |= {f"{name}_steps": self._steps.get(name) for name in ("pretrain", "probe")}
        budget |= {f"{name}_frames": len(s.frames.fingerprints) for name, s in self._sets.items()}
        if "probe" in self._sets:
            budget |= {f"probe_{split}_frames": len(self.labelled_rows(split)) for split in SPLITS}
        return budget

    def benchmark(self) -> Benchmark:
        """It has published scores only for the benchmark's variables, played here at random."""
        is_standard = self.policy is None and self.annotations is None
        return atari_benchmark(self._title, bool(self._steps) and is_standard)

    def _reader(self, purpose: str) -> Reader:
        """`FastPath` keeps each set apart, so that pretraining's can fit where both would not."""
        frames = self._sets[purpose].frames
        return self.resident(frames, "frames", len(frames.fingerprints), frames.read)

    def _blocks_for(self, purpose: str, split: Split) -> pd.DataFrame:
        """In rows of that purpose's own frames."""
        self._collect(purpose)
        if purpose not in self._sets:
            raise InputError(
                "These episodes came without labels, so they have no probe or test split. "
                "Give from_episodes the labels too."
            )
        blocks, is_own = self.blocks(split), self.source.units["purpose"].to_numpy() == purpose
        return blocks.loc[is_own[blocks["unit"]], ["start", "stop"]] - self.source.starts[is_own][0]

    def _collection(self, purpose: str) -> Collection:
        settings = self.game, purpose, self.seed, self._steps[purpose], self.policy, self.cache_name
        return protocol.collection_of(self.data_dir, *settings)

    def _collect(self, *purposes: str) -> None:
        for purpose in purposes:
            if purpose in self._steps and purpose not in self._sets:
                self._sets[purpose] = self._play(purpose)
                self._forget()

    def _play(self, purpose: str) -> EpisodeSet:
        rollouts = self._collection(purpose).rollouts(self.num_workers)
        play = {"game": self.game, "seed": self.seed}
        play |= {} if self.policy is None else {"policy": "own"}
        is_probed, steps, labels = purpose == "probe", self._steps[purpose], None
        keys = played_keys(rollouts, play, "probe" if is_probed else "pretraining")
        if len(keys) < (needed := 3 if is_probed else 2):
            cause = f"gives {len(keys)} episode(s) of {self.game}, and the splits need {needed}"
            raise _too_few(purpose, steps, cause, 2 * steps * needed / max(len(keys), 1))
        if is_probed:
            addresses = [row.address for row in self._annotations]
            ram = np.concatenate(
                [r.records["notes"][:, addresses] for r in rollouts if r.records.size]
            )
            variables = [Variable(row.variable, row.categories) for row in self._annotations]
            labels = protocol.drop_low_entropy(Labels(variables, ram))
        frames = Frames(rollouts, (1, -1, SCREEN_WIDTH), np.uint8)
        return EpisodeSet(frames, keys, protocol.ordered_splits(len(keys), is_probed), labels)


def _too_few(purpose: str, steps: int, cause: str, enough: float) -> InputError:
    advice = max(1000 * math.ceil(enough / 1000), _STEPS_FOR_ANY_GAME)
    return InputError(
        f"{purpose}_steps={steps} {cause}. An episode counts from {MIN_EPISODE_FRAMES} frames. "
        f"Ask for {purpose}_steps={advice} or more."
    )
