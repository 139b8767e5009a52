"""An environment's true state, by name."""

from collections.abc import Callable, Iterator, Mapping
from math import cos, sin
from typing import Any

import numpy as np

from lightning_atlas.playing.observations import looks_like_image

MOST_LABEL_VALUES = 1024
"""A larger array is no label, and is not stored."""

_CAR = ("position", "velocity")
_CLASSIC_CONTROL = {
    "AcrobotEnv": ("angle_1", "angle_2", "angular_velocity_1", "angular_velocity_2"),
    "CartPoleEnv": ("cart_position", "cart_velocity", "pole_angle", "pole_angular_velocity"),
    "Continuous_MountainCarEnv": _CAR,
    "MountainCarEnv": _CAR,
    "PendulumEnv": ("angle", "velocity"),
}


def state_reader(env: Any) -> Callable[[Any], Any]:
    """A function from the latest observation to the state. It gives None if that is unknown."""
    from gymnasium.spaces import Discrete

    core = env.unwrapped
    for kind in type(core).__mro__:
        if kind.__module__.startswith("gymnasium."):
            if kind.__name__ == "MujocoEnv":
                return lambda _: dict(_joints(core.model, core.data))
            if names := _CLASSIC_CONTROL.get(kind.__name__):
                return lambda _: dict(_classic(names, core.state))
    is_numbered = isinstance(env.observation_space, Discrete)

    def read(observation: Any) -> Any:
        if (state := plain(getattr(core, "state", None))) is not None:
            return state
        return str(int(observation)) if is_numbered else plain(observation)  # Text is a class.

    return read


def plain(value: Any) -> Any:
    """What can be a label in `value`, as JSON holds it. None if nothing can."""
    if isinstance(value, Mapping):
        entries = ((str(key), plain(entry)) for key, entry in value.items())
        return {key: entry for key, entry in entries if entry is not None} or None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return plain(dict(enumerate(value))) if isinstance(value, tuple) else None
    is_label = 0 < array.size <= MOST_LABEL_VALUES and not looks_like_image(array.shape)
    return array.tolist() if is_label and array.dtype.kind in "buifU" else None


def _classic(names: tuple[str, ...], state: Any) -> Iterator[tuple[str, float]]:
    for name, value in zip(names, np.ravel(state).tolist(), strict=False):
        yield from _turning(name, value) if name.startswith("angle") else [(name, value)]


def _turning(name: str, angle: float) -> list[tuple[str, float]]:
    """No picture shows how many whole turns an angle has made."""
    return [(f"cos_{name}", cos(angle)), (f"sin_{name}", sin(angle))]


def _joints(model: Any, data: Any) -> Iterator[tuple[str, Any]]:
    import mujoco

    for number in range(model.njnt):
        joint, now = model.joint(number), data.joint(number)
        name = joint.name or f"joint_{number}"
        if joint.type[0] == mujoco.mjtJoint.mjJNT_HINGE and not joint.limited[0]:
            yield from _turning(name, now.qpos[0])
        else:
            yield name, now.qpos.tolist()
        yield f"{name}_velocity", now.qvel.tolist()
