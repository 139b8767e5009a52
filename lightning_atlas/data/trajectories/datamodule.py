"""Episodes of any environment: a pair is two stacks of frames a set lag apart."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_atlas.contracts import Split, Variable
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.episodes.collection import NUM_ROLLOUTS, private_cache
from lightning_atlas.data.episodes.frames import CachedFrames
from lightning_atlas.data.episodes.inventory import EpisodeInventory, content_keys
from lightning_atlas.data.episodes.raw import raw_frames
from lightning_atlas.data.episodes.splits import PairSplits, split_for_probing
from lightning_atlas.data.history.inventory import HISTORY_KEY, Inventory, fingerprint
from lightning_atlas.data.sampling import Batches, Pairs
from lightning_atlas.data.shape_and_size import Outline
from lightning_atlas.data.trajectories.description import describe, reasons_to_doubt
from lightning_atlas.data.trajectories.files import read_episodes
from lightning_atlas.data.trajectories.inputs import Preparation, at_most, fit_preparation
from lightning_atlas.data.trajectories.labels import Labels, read_labels, usual_name
from lightning_atlas.data.trajectories.played import Environment, notes_of
from lightning_atlas.data.trajectories.stored import Trajectories, episodes_of_lists, store
from lightning_atlas.errors import AtlasWarning, InputError, require_at_least, require_choice, show
from lightning_atlas.gpu.resident import Reader, take_rows
from lightning_atlas.limits import require_memory
from lightning_atlas.playing.user_code import checked_policy
from lightning_atlas.storage import check_format, data_folder

STATE_FORMAT = 1
_INDEX_BYTES_PER_STEP = 500


class TrajectoryDataModule(PairDataModule):
    """Pairs from a gymnasium environment or stored episodes. See docs/reference/trajectories.md.

    Pixels are uint8 `[batch, frame_stack * channels, height, width]`, and vectors are float32
    `[batch, frame_stack * values]`, the oldest frame first.

    Args:
        env: A gymnasium id, or a function that makes the environment.
        path: In place of `env`: a Minari data set, an HDF5 or `.npz` file, a video, or a folder
            of such files.
        observation: "pixels" or "vectors". None is pixels, unless stored episodes have none.
        frame_stack: Frames in one input. Velocities need at least two.
        lag: Steps from the anchor to the positive. None means `frame_stack`: no shared frames.
        image_size: The side of a resized frame, or its height and width.
        grey: False keeps the colours.
        labels: What to probe: "state", "action", "reward", keys of `info`, or names of stored
            arrays. None is an environment's state, or a file's state, actions and rewards.
        policy: A function, or its import path, from the environment's own observation to an
            action. None plays at random.
        steps: Frames to collect from `env`, for all splits together.
        env_kwargs: Keyword arguments for `gymnasium.make`.
        cache_name: Keeps the frames of your own policy or `env` function in the cache under this
            name, so change it whenever they change. None plays them afresh in every run.
        observation_key: The stored array or group to learn from. None takes the usual names.
        label_tasks: "classification" or "regression", by variable. By default text and up to 32
            whole numbers are classes.
        max_probe_frames: The most labelled frames of each split, drawn at random.
        data_dir: Where frames are cached. None is the user's cache folder.
        batch_size: Pairs in a batch, for each process.
        seed: Decides the collected frames and every batch. None follows `seed_everything`.
        num_workers: Processes that play. None is one for each core, and 0 plays in this process.
        subtract_background: Replaces each pixel by its distance from its median in the training
            frames, so that what stands still is black. Vectors are always centred.
    """

    symmetric_pairs = False
    _inventory: EpisodeInventory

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
    ) -> None:
        super().__init__(batch_size, seed)
        self.env, self.env_kwargs = env, dict(env_kwargs or {})
        self.path = None if path is None else Path(path).expanduser()
        self.observation, self.observation_key = observation, observation_key
        self.frame_stack, self.lag = frame_stack, frame_stack if lag is None else lag
        self.image_size, self.grey, self.subtract_background = image_size, grey, subtract_background
        self.labels = [labels] if isinstance(labels, str) else labels
        self.label_tasks, self.max_probe_frames = dict(label_tasks or {}), max_probe_frames
        self.policy, self.cache_name, self.steps = checked_policy(policy), cache_name, steps
        self.data_dir, self.num_workers = data_folder(data_dir), num_workers
        self._check_arguments()
        self._default_labels = ["state", "action", "reward"] if self._is_stored else ["state"]
        self._trained: Preparation | None = None
        self._announced = False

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
        data._trajectories = store(given, data.observation, data._image_shape)
        data._default_labels = [usual_name(name) for name in labels or ()]
        return data

    def outline(self) -> Outline:
        if self._is_stored:
            shape, items = self._trajectories.frames.shape, len(self._planned.anchors["train"])
        else:
            shape, items = self._environment.frame_shape, self.steps
        stacked = self.frame_stack * shape[0], *shape[1:]
        dtype = torch.float32 if len(shape) == 1 else torch.uint8
        return Outline(stacked, dtype, items, min(items, self.max_probe_frames), random_views=False)

    def prepare_data(self) -> None:
        """Collect what the cache lacks."""
        if not self._is_stored:
            _ = self._trajectories

    def setup(self, stage: str | None = None) -> None:
        """Read and check everything, and say once what is used."""
        if stage == "predict" or self._announced:
            return
        lines = describe(self._source, self._splits, self._labels, self.max_probe_frames)
        doubts = list(reasons_to_doubt(self._splits, self._labels, self.labels is not None))
        self._announced = True
        if self.trainer is None or self.trainer.is_global_zero:
            show("\n  ".join(lines))
            for doubt in doubts:
                warnings.warn(doubt, AtlasWarning, stacklevel=2)

    def pair_source(self, split: Split) -> Pairs:
        require_choice("split", split, get_args(Split))
        splits = self._splits
        pairs = partial(splits.pairs, self._resident_inputs(), split)
        return Pairs(len(splits.anchors[split]), pairs, random_views=False)

    def label_variables(self) -> list[Variable]:
        return list(self._labels.variables)

    def labelled_batches(self, split: Split) -> Batches[tuple[Tensor, Tensor]]:
        """`(inputs, float64 labels)` for the frames that have every label, in order."""
        frames, values = self._labelled_frames(split), self._labels.values
        inputs = self._resident_inputs()

        def make(start: int, stop: int) -> tuple[Tensor, Tensor]:
            return inputs(frames[start:stop]), torch.from_numpy(values[frames[start:stop]])

        return Batches(len(frames) if values.size else 0, self.measuring_batch_size, make)

    def label_episodes(self, split: Split) -> list[int]:
        """The episode of each frame of `labelled_batches`."""
        return self._splits.episodes_of(self._labelled_frames(split))

    def prediction_batches(self) -> Batches[tuple[Tensor, list[str], np.ndarray]]:
        """Every frame in order, with its episode's name and its step, from 0."""
        frames, names, _ = self._trajectories
        owners = np.arange(len(names)).repeat(frames.episode_lengths)

        def make(start: int, stop: int) -> tuple[Tensor, list[str], np.ndarray]:
            rows = np.arange(start, stop)
            steps = rows - self._first_frames[rows]
            return self._inputs(frames.read, rows), [names[i] for i in owners[rows]], steps

        return Batches(len(owners), self.measuring_batch_size, make)

    def predict_dataloader(self) -> Batches[tuple[Tensor, list[str], np.ndarray]]:
        return self.prediction_batches()

    def raw_batches(self, raw: Any) -> Batches[Tensor]:
        """One input for each frame of an episode of vectors, or of images in gymnasium's order."""
        preparation = self._trained or self._fitted
        frames = torch.from_numpy(raw_frames(raw, preparation.frame_shape))

        def make(start: int, stop: int) -> Tensor:
            rows = np.arange(start, stop)
            return preparation.inputs(partial(take_rows, frames), rows, np.zeros_like(rows))

        return Batches(len(frames), self.measuring_batch_size, make)

    def budget(self) -> dict[str, Any]:
        frames, labels = self._trajectories.frames, self._labels
        if self._is_stored:
            origin = {"fingerprint": fingerprint(self._inventory.keys, labels.values)}
        else:
            origin = {"env": self._environment.name}
        return super().budget() | {
            **origin,
            "frames": int(frames.episode_lengths.sum()),
            "frame_shape": list(frames.shape),
            "frame_stack": self.frame_stack,
            "lag": self.lag,
            "labels": [variable.name for variable in labels.variables],
            "constant_labels": labels.constant,
            "unlabelled_frames": int(np.isnan(labels.values).any(1).sum()),
            **{f"{split}_episodes": len(own) for split, own in self._splits.episodes.items()},
        }

    def take_inventory(self) -> EpisodeInventory:
        play: dict[str, Any] = {}
        if not self._is_stored:
            play = {"env": self._source, "seed": self.seed, "policy": self.policy is not None}
        return _TrajectoryInventory(self._planned, play, self._trajectories.names)

    def state_dict(self) -> dict[str, Any]:
        preparation = {"format": STATE_FORMAT, **(self._trained or self._fitted)._asdict()}
        return preparation | {HISTORY_KEY: []} | super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Prepare frames as in training from now on, whatever the data."""
        check_format(state_dict.get("format"), STATE_FORMAT, "The checkpoint's preparation")
        trained = Preparation(*(state_dict[field] for field in Preparation._fields))
        if trained.frame_stack != self.frame_stack:
            raise InputError(
                f"The checkpoint was trained with frame_stack = {trained.frame_stack}, "
                f"not {self.frame_stack}. Use that value."
            )
        super().load_state_dict(state_dict)
        self._trained = trained

    def _check_arguments(self) -> None:
        if self.env is not None and self.path is not None:
            raise InputError(
                "Give env or path, not both. On the command line, clear one as in --data.env null."
            )
        if not (self.env is None or isinstance(self.env, str) or callable(self.env)):
            raise InputError(
                "env must be a gymnasium id, or a function that makes the environment, since "
                "every worker needs its own: env=lambda: gymnasium.make(...)."
            )
        if self.observation is not None:
            require_choice("observation", self.observation, ("pixels", "vectors"))
        for task in self.label_tasks.values():
            require_choice("A value of label_tasks", task, ("classification", "regression"))
        if len(self._image_shape) != 3:
            raise InputError("image_size must be one number, or a height and a width.")
        counts = {
            "frame_stack": self.frame_stack,
            "lag": self.lag,
            "image_size": min(self._image_shape[1:]),
            "max_probe_frames": self.max_probe_frames,
            "steps": self.steps,
        }
        for name, count in counts.items():
            if not isinstance(count, int | np.integer):
                raise InputError(f"{name} must be a whole number, but it is {count!r}.")
        require_at_least(1, **counts)
        require_at_least(NUM_ROLLOUTS * (self.lag + 1), steps=self.steps)
        require_at_least(0, num_workers=self.num_workers or 0)

    @property
    def _is_stored(self) -> bool:
        return self.env is None

    @property
    def _source(self) -> str:
        return str(self.path or "Arrays") if self._is_stored else self._environment.name

    @property
    def _image_shape(self) -> tuple[int, ...]:
        sides = self.image_size if isinstance(self.image_size, Sequence) else [self.image_size] * 2
        return 1 if self.grey else 3, *sides

    @cached_property
    def _environment(self) -> Environment:
        assert self.env is not None
        shape = None if self.observation == "vectors" else self._image_shape
        return Environment(self.env, self.env_kwargs, shape)

    @cached_property
    def _trajectories(self) -> Trajectories:
        if self.path is not None:
            episodes = read_episodes(self.path, self.observation_key)
            return store(episodes, self.observation, self._image_shape)
        if self.env is None:
            raise InputError(
                "Name an environment with --data.env or `env=`, or stored episodes with "
                "--data.path or `path=`."
            )
        env, job = self._environment, f"Collecting steps={self.steps}"
        require_memory(_INDEX_BYTES_PER_STEP * self.steps, job, "Ask for fewer steps.")
        is_reusable = self.cache_name or (self.policy is None and env.identity)
        root = self.data_dir if is_reusable else private_cache(self)
        collection = env.collection(root, self.policy, self.cache_name, self.seed, self.steps)
        dtype = np.uint8 if env.image_shape else np.float32
        frames = CachedFrames(collection.rollouts(self.num_workers), env.frame_shape, dtype)
        names = [f"episode {number}" for number in range(len(frames.episode_lengths))]
        return Trajectories(frames, names, list(notes_of(frames)))

    @cached_property
    def _labels(self) -> Labels:
        frames, names, notes = self._trajectories
        episodes = list(zip(names, frames.episode_lengths.tolist(), notes, strict=True))
        return read_labels(episodes, self.labels, self._default_labels, self.label_tasks)

    @cached_property
    def _planned(self) -> PairSplits:
        frames = self._trajectories.frames
        lengths = frames.episode_lengths
        if len(lengths) < 3:
            raise InputError(
                f"{self._source} has {len(lengths)} episode(s), and the splits need 3. Give more, "
                "or mark where episodes end with arrays named terminals and timeouts."
            )
        splits = PairSplits(frames, split_for_probing(len(lengths)), self.lag)
        if not splits.fills_every_split():
            raise InputError(
                f"A pair needs an episode of {self.lag + 1} frames, and a split of {self._source} "
                f"has none (the median episode has {np.median(lengths):.0f}). Lower lag or "
                "frame_stack, or give longer episodes."
            )
        return splits

    @property
    def _splits(self) -> PairSplits:
        places = self.kept_places()
        return self._planned if places is None else self._inventory.kept(self._planned, places)

    @cached_property
    def _fitted(self) -> Preparation:
        frames = self._trajectories.frames
        # `predict` looks at a batch before it loads the checkpoint, and may have a single episode.
        count = len(frames.episode_lengths)
        training = split_for_probing(count)["train"] if count >= 3 else range(count)
        rows = np.arange(frames.episode_lengths[: len(training)].sum())
        return fit_preparation(frames, rows, self.frame_stack, self.subtract_background)

    @cached_property
    def _first_frames(self) -> np.ndarray:
        """For each frame, the first of its episode."""
        lengths = self._trajectories.frames.episode_lengths
        return (np.cumsum(lengths) - lengths).repeat(lengths)

    def _labelled_frames(self, split: Split) -> np.ndarray:
        require_choice("split", split, get_args(Split))
        frames = self._splits.frames_of(split)
        return at_most(frames[~np.isnan(self._labels.values[frames]).any(1)], self.max_probe_frames)

    def _resident_inputs(self) -> Reader:
        frames = self._trajectories.frames
        read = self.resident(frames, "frames", len(self._first_frames), frames.read)
        return partial(self._inputs, read)

    def _inputs(self, read: Reader, rows: np.ndarray) -> Tensor:
        preparation, shape = self._trained or self._fitted, list(self._trajectories.frames.shape)
        if shape != preparation.frame_shape:
            raise InputError(
                f"The checkpoint was trained on frames of shape {preparation.frame_shape}, and "
                f"these have {shape}. Use the run's observation, image_size and grey."
            )
        return preparation.inputs(read, rows, self._first_frames[rows])


class _TrajectoryInventory(EpisodeInventory):
    def __init__(self, splits: PairSplits, play: Mapping[str, Any], names: list[str]) -> None:
        super().__init__({"trajectories": splits}, play, steps={})
        self.names, self._contents = names, content_keys(splits.frames)

    def places_of_copies(self, places: np.ndarray) -> np.ndarray:
        """Played episodes can be copies too: a fixed start and a fixed policy repeat one."""
        return Inventory(self.names, self._contents, places).places_of_copies(places)
