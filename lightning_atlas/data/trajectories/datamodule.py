"""Episodes of any environment: a pair is two stacks of frames a set lag apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import isclose, prod
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from lightning_atlas.data.episodes.collection import NUM_ROLLOUTS
from lightning_atlas.data.episodes.frames import Frames, played_keys
from lightning_atlas.data.episodes.inputs import fit_scaling
from lightning_atlas.data.episodes.module import EpisodeDataModule
from lightning_atlas.data.history.hashes import fingerprint
from lightning_atlas.data.history.preparing import require_as_trained
from lightning_atlas.data.labels import Labels, encode_labels
from lightning_atlas.data.listings import add_listed_owners
from lightning_atlas.data.names import listed
from lightning_atlas.data.source import Lengths, Source, Starts
from lightning_atlas.data.splits import SPLITS, Plan, SplitRule
from lightning_atlas.data.trajectories.arrays import Episode
from lightning_atlas.data.trajectories.files import read_episodes
from lightning_atlas.data.trajectories.labels import (
    constants,
    find_label,
    identifies_frames,
    label_table,
    usual_name,
    within,
)
from lightning_atlas.data.trajectories.parts import in_known_order, parts_of, sorting_columns
from lightning_atlas.data.trajectories.played import Environment, notes_of
from lightning_atlas.data.trajectories.stored import episodes_of_lists, store
from lightning_atlas.errors import InputError, require_choice, require_counts, warn
from lightning_atlas.limits import require_memory
from lightning_atlas.playing.user_code import checked_policy
from lightning_atlas.storage import data_folder


class TrajectoryDataModule(EpisodeDataModule):
    """Pairs from a gymnasium environment or stored episodes. See docs/reference/trajectories.md.

    Pixels are uint8 `[batch, frame_stack * channels, height, width]`, and vectors are float32
    `[batch, frame_stack * values]`, the oldest frame first.

    Args:
        env: A gymnasium id, such as `Pendulum-v1` or `my_package:MyEnv-v0`, or a function that
            makes the environment.
        path: In place of `env`: a Minari data set, an HDF5 or `.npz` file, a video, or a folder
            of such files, or a pattern with `*`.
        observation: "pixels" or "vectors". None is pixels, unless stored episodes have none.
        frame_stack: Frames in one input. Velocities need at least two.
        lag: Steps from the anchor to the positive. None means `frame_stack`: no shared frames.
        image_size: The side of a resized frame, or its height and width.
        grey: False keeps the colours.
        labels: What to probe: "state", "action", "reward", keys of `info`, or names of stored
            arrays and columns. None is an environment's state, or a file's state, actions,
            rewards and the table beside it.
        policy: A function, or its import path, from the environment's own observation to an
            action. None plays at random.
        steps: Frames to collect from `env`, for all splits together.
        env_kwargs: Keyword arguments for `gymnasium.make`.
        cache_name: Keeps the frames of your own policy or `env` function in the cache under this
            name, so change it whenever they change. None plays them afresh in every run.
        observation_key: The stored array or group to learn from. "" takes the usual names, and so
            does None, unless a model that is scored or resumed was trained with a key.
        label_tasks: "classification" or "regression", by variable. By default text and up to 32
            whole numbers are classes.
        max_probe_frames: The most labelled frames of each split, drawn at random.
        data_dir: Where frames are cached. None is the user's cache folder.
        batch_size: Pairs in a batch, for each process.
        seed: Decides the collected frames and every batch. None follows `seed_everything`.
        num_workers: Processes that play. None is one for each core, up to 8, and 0 plays in this
            process.
        subtract_background: Replaces each pixel by its distance from its darkest or lightest in
            training, so that a still background is mostly black. Not for a moving camera.
        group_by: What keeps episodes in one split: "folder", a pattern in the file names such as
            "^[^_]+", or a label that is constant in each episode. None takes a stated subject.
        split_by: What is held out. None is groups, or else episodes, or with under three, time.
        splits: The groups or files of each split, with `*` as a wildcard.
    """

    state_format = 2
    _opened_key: str | None = None

    def __init__(
        self,
        env: str | Callable[..., Any] | None = None,
        path: str | Path | None = None,
        observation: Literal["pixels", "vectors"] | None = None,
        frame_stack: int = 1,
        lag: int | None = None,
        image_size: int | tuple[int, int] = 64,
        grey: bool = True,
        labels: Sequence[str] | str | None = None,
        policy: str | Callable[..., Any] | None = None,
        steps: int = 20_000,
        env_kwargs: dict[str, Any] | None = None,
        cache_name: str | None = None,
        observation_key: str | None = None,
        label_tasks: dict[str, Literal["classification", "regression"]] | None = None,
        max_probe_frames: int = 20_000,
        data_dir: str | Path | None = None,
        batch_size: int = 64,
        seed: int | None = None,
        num_workers: int | None = None,
        subtract_background: bool = False,
        group_by: str | None = None,
        split_by: Literal["group", "episode", "time"] | None = None,
        splits: dict[str, list[str]] | None = None,
    ) -> None:
        rule = SplitRule("episode", group_by, split_by, named=splits, in_order=True)
        super().__init__(None, rule, label_tasks, max_probe_frames, batch_size, seed)
        self.group_by, self.split_by, self.splits = group_by, split_by, splits
        self.max_probe_frames = max_probe_frames
        self.env, self.env_kwargs = env, dict(env_kwargs or {})
        self.path = None if path is None else Path(path).expanduser()
        self.observation, self.observation_key = observation, observation_key
        self.frame_stack, self.lag = frame_stack, frame_stack if lag is None else lag
        self.image_size, self.grey, self.subtract_background = image_size, grey, subtract_background
        self.labels = [labels] if isinstance(labels, str) else labels
        self.policy, self.cache_name, self.steps = checked_policy(policy), cache_name, steps
        self.data_dir, self.num_workers = data_folder(data_dir), num_workers
        sides = image_size if isinstance(image_size, Sequence) else [image_size] * 2
        self._image_shape = 1 if grey else 3, *sides
        self._default_labels = ["state"] if env else ["state", "action", "reward", "table"]
        self._title = str(path or "Arrays")
        self._opened: tuple[Frames, list[Episode]] | None = None
        if path == "" or (env is not None and path is not None):
            raise InputError(
                "Give env or a path, not both. To clear one, write as in --data.env null."
            )
        self._check_arguments()

    @classmethod
    def from_episodes(
        cls,
        episodes: Sequence[Any],
        labels: Mapping[str, Sequence[Any]] | None = None,
        **options: Any,
    ) -> Self:
        """From a list of arrays of `[steps, height, width, channels]` or `[steps, values]`.

        `labels` maps each name to a list with an array of `[steps, ...]` for each episode.
        `options` are the constructor's.
        """
        data = cls(**options)
        if data.env is not None or data.path is not None:
            raise InputError("from_episodes takes no env or path. Leave them out.")
        given = episodes_of_lists(episodes, labels or {})
        data._opened = store(given, data.observation, data._image_shape)
        data._default_labels = [usual_name(name) for name in labels or ()]
        return data

    def prepare_data(self) -> None:
        """Collect what the cache lacks."""
        if self.env is not None:
            self._episodes()

    def open(self, raw: None, preparation: Mapping[str, Any], with_labels: bool) -> Source:
        frames, episodes = self._episodes()
        read = in_known_order(frames.read, episodes, preparation, self._title)
        if self.frame_stack > 1:
            _require_one_rate(episodes, preparation.get("rate"))
        counts = frames.episode_lengths
        edges = [[0, *episode.breaks, n] for episode, n in zip(episodes, counts, strict=True)]
        owners = np.arange(len(episodes)).repeat([len(own) - 1 for own in edges])
        paths = [(episode.name, episode.file, episode.origin) for episode in episodes]
        units = pd.DataFrame(paths, columns=["name", "file", "origin"])
        units = units.iloc[owners].assign(length=np.concatenate(list(map(np.diff, edges))))
        units["key"] = frames.content_keys(units["length"].to_numpy())
        if self.env is not None:  # A fixed start and a fixed policy make copies, which share a key.
            play = {"env": self._title, "seed": self.seed, "policy": self.policy is not None}
            keys = pd.Series(played_keys(frames.rollouts, play, "trajectories"))
            units["key"] = keys.groupby(units["key"]).transform("first")
        stated = pd.DataFrame([constants(episode.notes) for episode in episodes])
        source = Source(
            self._title,
            units,
            read,
            owners=stated.iloc[owners].reset_index(drop=True),
            positions=np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts),
            row_hashes=frames.row_hashes(),
        )
        if self.path is not None:
            add_listed_owners(source, self.path, self.rule)
        return source

    @property
    def lengths(self) -> Lengths:
        return Lengths(lag=self.lag, gap=self.frame_stack + self.lag)

    def plan_splits(self) -> Plan:
        if (longest := self.source.lengths.max()) <= self.lag:
            raise InputError(
                f"A pair needs {self.lag + 1} frames in a row, and {self._title} has at most "
                f"{longest}. Lower lag or frame_stack. If it is a file, check that its rows are in "
                "order, and agree with any next_observations."
            )
        return super().plan_splits()

    @cached_property
    def preparation(self) -> dict[str, Any]:
        """Bytes that keep their background have nothing to fit, and so need no splits."""
        if self.trained or self.subtract_background or self._episodes()[0].dtype != np.uint8:
            return super().preparation
        return self.fit_preparation(self.source.blocks())

    def fit_preparation(self, training: pd.DataFrame) -> dict[str, Any]:
        fitted = fit_scaling(self.source.read, Starts(training)[:], self.subtract_background)
        episodes = self._episodes()[1]
        fitted["parts"] = list(max(map(parts_of, episodes)))
        stated = {
            "frame_stack": self.frame_stack,
            "raw_columns": sorting_columns(episodes[0], episodes[0].space),
            "rate": next((rate for episode in episodes for rate in episode.rates), None),
        }
        return fitted | {name: value for name, value in stated.items() if value}

    def settings_to_keep(self) -> dict[str, Any]:
        return {"observation_key": self.observation_key}

    def read_labels(self) -> Labels:
        table, constant = self._noted
        for name in self.label_tasks:
            require_choice("A key of label_tasks", name, [*table, *constant])
        tasks = {name: task for name, task in self.label_tasks.items() if name in table}
        variables, values = encode_labels(table, len(table), tasks)
        if constant and self.labels is not None:
            warn(self, f"These labels never change, so they are not probed: {listed(constant)}.")
        for index, name in enumerate(table):
            steers = name.startswith("action") and np.nanmax(np.abs(values[:, index])) <= 1
            # With a category of its own, a variable's score is a metric too.
            variables[index] = replace(
                variables[index], categories=(name,), is_signed=steers or name.startswith("reward")
            )
        return Labels(variables, values)

    def describe(self) -> Iterator[str]:
        frames, episodes = self._episodes()
        lengths, size = self.source.lengths, self.source.num_rows
        yield f"{self._title}: {len(episodes):,} episode(s), {size:,} frames {frames.shape}"
        if breaks := len(lengths) - len(episodes):
            yield f"{breaks:,} break(s) within episodes, which no stack or pair crosses"
        if self._predicting:
            return
        if short := lengths[lengths <= self.lag].sum():
            yield f"{short:,} frames are in stretches too short for a pair, and are only probed"
        by_role = {"constant, so not probed": self._noted[1]}
        by_role["other possible labels"] = [n for n in _names(episodes) if n not in self._chosen()]
        yield from (f"{role}: {listed(names)}" for role, names in by_role.items() if names)

    def budget(self) -> dict[str, Any]:
        budget, names = super().budget(), self.source.units["name"]
        if self.env is not None:  # Played frames differ between the seeds of one experiment.
            budget["fingerprint"] = self._identity and fingerprint(self._identity.encode())
            budget["env"] = self._title
        return budget | {
            "frames": self.source.num_rows,
            "frame_shape": list(self._episodes()[0].shape),
            "frame_stack": self.frame_stack,
            "lag": self.lag,
            "labels": [variable.name for variable in self.label_variables()],
            "constant_labels": self._noted[1],
            **{f"{s}_episodes": names[self.blocks(s)["unit"]].nunique() for s in SPLITS},
        }

    def prepare_as(self, state: dict[str, Any]) -> None:
        """Prepare frames as in training from now on, whatever the data."""
        require_as_trained(state, "frame_stack", self.frame_stack)
        super().prepare_as(state)

    def _check_arguments(self) -> None:
        if not (self.env is None or isinstance(self.env, str) or callable(self.env)):
            raise InputError(
                "env must be a gymnasium id, or a function that makes the environment, since "
                "every worker needs its own: env=lambda: gymnasium.make(...)."
            )
        require_choice("observation", self.observation or "pixels", ("pixels", "vectors"))
        if len(self._image_shape) != 3:
            raise InputError("image_size must be one number, or a height and a width.")
        for side in self._image_shape[1:]:
            require_counts(1, image_size=side)
        require_counts(1, frame_stack=self.frame_stack, lag=self.lag)
        require_counts(1, max_probe_frames=self.max_probe_frames)
        require_counts(NUM_ROLLOUTS * (self.lag + 1), steps=self.steps)
        require_counts(0, num_workers=self.num_workers or 0)
        if self.observation != "vectors":
            size = 8 * self.measuring_batch_size * self.frame_stack * prod(self._image_shape)
            job = f"A batch of image_size={self.image_size} and frame_stack={self.frame_stack}"
            require_memory(size, job, "Lower them.")

    def _episodes(self) -> tuple[Frames, list[Episode]]:
        key = self._with_settings(self.trained).get("observation_key")
        if self.path is not None and (self._opened is None or key != self._opened_key):
            episodes = read_episodes(self.path, key, partial(warn, self))
            self._opened = store(episodes, self.observation, self._image_shape)
            self._opened_key = key
        self._opened = self._opened or self._play()
        return self._opened

    def _play(self) -> tuple[Frames, list[Episode]]:
        if self.env is None:
            raise InputError(
                "Name an environment with --data.env or `env=`, or stored episodes with "
                "--data.path or `path=`."
            )
        shape = None if self.observation == "vectors" else self._image_shape
        env = Environment(self.env, self.env_kwargs, shape)
        plays = env.collection(self.data_dir, self.policy, self.cache_name, self.seed, self.steps)
        frames = Frames(plays.rollouts(self.num_workers), env.frame_shape, "u1" if shape else "f4")
        if (frames.fingerprints == frames.fingerprints[0]).all():
            raise InputError(
                f"All frames of {env.name} are the same. Check what it draws or observes, and "
                f"remove any cached frames of it from {self.data_dir / 'trajectories'}."
            )
        self._title, self._identity = env.name, env.identity
        episode = partial(Episode, images={}, vectors=env.widths, space=list(env.widths))
        notes = enumerate(notes_of(frames))
        return frames, [episode(f"episode {i}", notes=own, breaks=[]) for i, own in notes]

    def _chosen(self) -> list[str]:
        names = _names(episodes := self._episodes()[1])
        if self.labels is not None:
            return [name for wish in self.labels for name in find_label(wish, names)]
        names = [name for name in names if not identifies_frames(name, episodes[0].notes)]
        return [name for group in self._default_labels for name in names if within(name, group)]

    @cached_property
    def _noted(self) -> tuple[pd.DataFrame, list[str]]:
        """The labels that vary, and the names of those that never do."""
        frames, episodes = self._episodes()
        noted = zip(episodes, frames.episode_lengths.tolist(), strict=True)
        table = label_table([(e.name, length, e.notes) for e, length in noted], self._chosen())
        constant = [str(name) for name, column in table.items() if column.nunique() < 2]
        return table.drop(columns=constant), constant


def _names(episodes: list[Episode]) -> list[str]:
    return list(dict.fromkeys(name for episode in episodes for name in episode.notes))


def _require_one_rate(episodes: list[Episode], trained: float | None) -> None:
    """Within a stack, motion at half the frame rate looks twice as fast."""
    rates = [(trained, "the checkpoint")] if trained else []
    rates += [(rate, episode.name) for episode in episodes for rate in episode.rates]
    for rate, name in rates:
        if not isclose(rate, rates[0][0], rel_tol=0.1):  # Containers may round to a millisecond.
            raise InputError(
                f"{rates[0][1]} has {rates[0][0]:.3g} frames a second, and {name} has {rate:.3g}. "
                "Convert the videos to one rate, or train with frame_stack=1."
            )
