"""A gymnasium environment as a collection of rollouts."""

import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from importlib import import_module
from importlib.metadata import version
from math import prod
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from weakref import WeakKeyDictionary

from lightning_atlas.data.episodes.collection import Collection, folder_name
from lightning_atlas.data.episodes.frames import Frames
from lightning_atlas.data.trajectories.labels import Notes, flattened
from lightning_atlas.data.trajectories.parts import widths_of
from lightning_atlas.errors import InputError
from lightning_atlas.playing import environment
from lightning_atlas.playing.user_code import Policy, UserCode

_NOTES_BYTES = 500
_first_digests: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class Environment:
    """An environment that has been made once, to check it and to learn what it is.

    Args:
        env: A gymnasium id, or a function that makes the environment.
        options: Keyword arguments for `gymnasium.make`, or for that function.
        image_shape: `(channels, height, width)`, or None for vectors.
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        options: Mapping[str, Any],
        image_shape: tuple[int, ...] | None,
    ) -> None:
        import gymnasium

        self.image_shape, self._options = image_shape, _as_json(options) or None
        with closing(_make(env, options)) as made:
            self.name = made.spec.id if made.spec else type(made.unwrapped).__name__
            must_render = image_shape is not None and not environment.observes_images(made)
            can_render = "rgb_array" in made.metadata.get("render_modes", ())
            if must_render and made.render_mode != "rgb_array":
                if not (isinstance(env, str) and can_render):
                    raise InputError(
                        f'{self.name} gives no pixels: it must be made with render_mode="rgb_array"'
                        ", and list that in its metadata. Or use --data.observation vectors."
                    )
                options = {**options, "render_mode": "rgb_array"}
            if image_shape is None and not _is_flattenable(made.observation_space):
                raise InputError(f"The observations of {self.name} are not vectors. Use pixels.")
            self.frame_shape = image_shape or (gymnasium.spaces.flatdim(made.observation_space),)
            self.widths = {} if image_shape else dict(widths_of(made.observation_space))
            self.identity = _identity(made, options) if isinstance(env, str) else None
            """All that decides how it behaves, or None if that can't be known."""
            if isinstance(env, str):
                # A worker's registry lacks what the user's script has registered.
                spec: Any = gymnasium.spec(made.spec.id)
                if str(spec.entry_point).startswith("__main__:"):
                    spec = replace(spec, entry_point=type(made.unwrapped))
                self._make = UserCode("env", partial(gymnasium.make, spec, **options))
            else:
                self._make = UserCode("env", partial(env, **options))

    def collection(
        self, root: Path, policy: Policy | None, cache_name: str | None, seed: int, steps: int
    ) -> Collection:
        policy_key = policy if isinstance(policy, str | None) else "callable"
        known = self.identity or self._options
        identity = json.dumps([known, self.image_shape, policy_key, cache_name])
        name = folder_name("-".join(filter(None, [self.name, cache_name])), identity)
        player = None if policy is None else UserCode("policy", policy)
        folder = root / "trajectories" / name / f"seed{seed}-steps{steps}"
        return Collection(
            folder if cache_name or (policy is None and self.identity) else None,
            {"env": name, "seed": seed},
            steps,
            environment,
            lambda number, share: (self._make, player, self.image_shape, [number, seed], share),
            title=f"{self.name} (steps={steps})",
            bytes_per_step=prod(self.frame_shape) * (1 if self.image_shape else 4) + _NOTES_BYTES,
            versions={"gymnasium": version("gymnasium")},
        )


def notes_of(frames: Frames) -> Iterator[Notes]:
    """What was noted in each episode: for each name, a value or None at every frame."""
    texts = (row.tobytes() for rollout in frames.rollouts for row in rollout.records["notes"])
    rows = (dict(flattened(json.loads(text))) for text in texts)
    for length in frames.episode_lengths:
        episode = [next(rows) for _ in range(length)]
        names = dict.fromkeys(name for row in episode for name in row)
        yield {name: [row.get(name) for row in episode] for name in names}


def _make(env: str | Callable[..., Any], options: Mapping[str, Any]) -> Any:
    import gymnasium

    if not isinstance(env, str):
        if not isinstance(made := env(**options), gymnasium.Env):
            raise InputError(f"env must make one gymnasium.Env, but it made {made!r}.")
        return made
    if env.startswith("ALE/") or "NoFrameskip" in env:
        import_module("ale_py")  # It registers the Atari games.
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return gymnasium.make(env, **options)
    except Exception as error:  # Importing OpenGL's bindings fails in many ways.
        cure = "Check env and env_kwargs. For an environment of another package, write module:ID."
        if "MUJOCO_GL" in os.environ and "mujoco" not in sys.modules:
            cure += f" For MuJoCo, unset MUJOCO_GL or install {os.environ['MUJOCO_GL']}."
        if isinstance(error, gymnasium.error.DependencyNotInstalled):
            cure = "For MuJoCo's tasks, run: pip install 'lightning-atlas[mujoco]'"
        raise InputError(f"Cannot make {env}: {str(error).rstrip('.')}. {cure}") from error


def _is_flattenable(space: Any) -> bool:
    with suppress(NotImplementedError):  # A space of a user's own need not say.
        return space.is_np_flattenable
    return False


def _as_json(options: Mapping[str, Any]) -> Any:
    """With the values of arrays, and the text of paths and other objects, less their addresses."""

    def stand_in(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", repr(value))

    return json.loads(json.dumps(dict(options), default=stand_in, skipkeys=True))


def _identity(made: Any, options: Mapping[str, Any]) -> str | None:
    """The registration, the arguments, the files that they name, and the source files."""
    kind = type(made.unwrapped)
    if not isinstance(made.spec.entry_point, str) and made.spec.entry_point is not kind:
        return None
    if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
        return None
    try:
        spec = replace(made.spec, entry_point=f"{kind.__module__}:{kind.__qualname__}").to_json()
        entry, layer = made.spec.entry_point, made
        code = [*kind.__mro__, resolve_name(entry) if isinstance(entry, str) else entry]
        while layer is not made.unwrapped:
            code += [c for c in type(layer).__mro__ if not c.__module__.startswith("gymnasium.")]
            layer = layer.env
        code = [c for c in dict.fromkeys(code) if c.__module__ != "builtins"]
        files = list(map(inspect.getfile, code))
        files += [v for v in options.values() if isinstance(v, str) and Path(v).is_file()]
        digests = [sha256(Path(file).read_bytes()).hexdigest() for file in files]
    except (TypeError, ValueError, OSError):
        return None
    if any(_first_digests.setdefault(c, own) != own for c, own in zip(code, digests, strict=False)):
        return None  # The file was edited and not reloaded, so the old code may play.
    if environment.observes_images(made) and made.observation_space.dtype != "uint8":
        digests.append(str(made.observation_space))  # Its bounds decide what is black and white.
    return json.dumps([spec, digests, version("gymnasium")])
