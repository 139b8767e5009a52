"""Playing a gymnasium environment. Run as a script, this file is a collection worker."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from ctypes.util import find_library
from itertools import count, islice
from typing import Any

import numpy as np

from lightning_atlas.errors import InputError
from lightning_atlas.playing.observations import as_pixels, as_vectors, looks_like_image
from lightning_atlas.playing.steps import Step, packed, serve
from lightning_atlas.playing.true_state import plain, state_reader
from lightning_atlas.playing.user_code import UserCode, action_number, as_numbers, start_episode


def play(
    make_env: UserCode,
    policy: UserCode | None,
    image_shape: Sequence[int] | None,
    key: Sequence[int],
    steps: int,
) -> Iterator[Step]:
    """The first `steps` frames of the rollout that `key` decides. No `image_shape` means vectors.

    A frame's notes are JSON: the state and the `info` that came with it, the action that was then
    taken, and that action's reward.
    """
    # The environment is made first: with MUJOCO_GL set, a missing library would fail the import.
    with closing(make_env.for_rollout(key)()) as env, _without_a_display():
        env_seed, action_seed = np.random.default_rng(key).integers(2**31, size=2).tolist()
        env.action_space.seed(action_seed)
        act = policy.for_rollout(key) if policy else None
        yield from packed(islice(_frames(env, env_seed, act, image_shape), steps))


def observes_images(env: Any) -> bool:
    return looks_like_image(env.observation_space.shape or ())


def _frames(
    env: Any, seed: int, act: Callable[..., Any] | None, image_shape: Sequence[int] | None
) -> Iterator[tuple[int, np.ndarray, bytes]]:
    from gymnasium.spaces import Discrete, flatten

    def frame_of(observation: Any) -> np.ndarray:
        if image_shape is None:
            return as_vectors([flatten(env.observation_space, observation)], "The environment")[0]
        space = env.observation_space if observes_images(env) else None
        image = np.asarray(_render(env) if space is None else observation)
        return as_pixels(_as_bytes(image, space), image_shape, "The environment's image")

    state_of, actions = state_reader(env), env.action_space
    for episode in count():
        observation, info = env.reset(seed=None if episode else seed)
        start_episode(act)
        terminated = truncated = is_last = False
        while not is_last:
            frame = frame_of(observation)
            notes = {"state": state_of(observation), "info": plain(info)}
            if not (is_last := terminated or truncated):
                action = _as_action(act(observation), actions) if act else actions.sample()
                notes["action"] = str(action) if isinstance(actions, Discrete) else plain(action)
                observation, reward, terminated, truncated, info = env.step(action)
                notes["reward"] = plain(reward)
            yield episode, frame, json.dumps(notes).encode()


def _as_bytes(image: np.ndarray, space: Any) -> np.ndarray:
    """Floats and uint16 have the bounds that their space states."""
    if image.dtype.kind != "f" and image.dtype.name != "uint16":
        return image
    is_stated = space is not None and (space.dtype.kind == "f" or space.dtype.name == "uint16")
    low, high = (float(space.low.min()), float(space.high.max())) if is_stated else (0, np.inf)
    levels = (image.astype(float) - low) * (255 / (high - low)) if high - low < 1e9 else None
    if levels is None or not -0.5 < levels.min() <= levels.max() < 255.5:
        raise InputError(
            f"The environment's image has {image.dtype} from {image.min():.4g} to "
            f"{image.max():.4g}. Give uint8, or state the range as observation_space's bounds."
        )
    return levels.round().astype(np.uint8)


def _as_action(answer: Any, space: Any) -> Any:
    from gymnasium.spaces import Box, Discrete

    if isinstance(space, Discrete):
        return action_number(answer, range(space.start, space.start + space.n))
    if not isinstance(space, Box):
        return answer
    try:
        return np.asarray_chkfinite(as_numbers(answer), space.dtype).reshape(space.shape)
    except (TypeError, ValueError):
        raise InputError(
            f"The policy returned {answer!r}. It must return only the action: finite numbers of "
            f"shape {list(space.shape)}."
        ) from None


def _render(env: Any) -> Any:
    try:
        return env.render()
    except Exception as error:  # OpenGL's bindings fail in many ways.
        if not hasattr(env.unwrapped, "mujoco_renderer"):
            raise
        raise InputError(
            f"MuJoCo cannot render here ({type(error).__name__}: {error}). With no display it "
            "needs OSMesa or EGL: run `apt-get install libosmesa6`, and unset MUJOCO_GL if you "
            "set it. Or use --data.observation vectors."
        ) from error


@contextmanager
def _without_a_display() -> Iterator[None]:
    """On Linux with no display, draw off screen, unless the user has chosen how to draw."""
    wanted = {}
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        wanted = {
            "SDL_VIDEODRIVER": "offscreen",  # Under "dummy", some environments draw nothing.
            "SDL_AUDIODRIVER": "dummy",
            "MUJOCO_GL": "osmesa" if find_library("OSMesa") else "egl",
        }
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


if __name__ == "__main__":
    serve(play)
