"""The user's policy or environment, on its way into a worker."""

import inspect
import io
import pickle
import random
import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any

import cloudpickle
import numpy as np

from lightning_atlas.errors import InputError

Policy = str | Callable[..., Any]
"""A function from an observation to an action, or its import path."""


class UserCode:
    """A callable or its import path. Pickling it takes a copy of the callable as it is now."""

    def __init__(self, argument: str, code: str | Callable[..., Any]) -> None:
        self.argument = argument
        self._code: str | bytes | Callable[..., Any] = code

    def for_rollout(self, key: Sequence[int]) -> Callable[..., Any]:
        """The callable, with the global generators seeded from `key`."""
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        np.random.seed(seed)  # noqa: NPY002
        code = pickle.loads(self._code) if isinstance(self._code, bytes) else self._code
        code = self._imported(code) if isinstance(code, str) else code
        # Again, since a module may draw numbers when it is first imported.
        np.random.seed(seed + 1 & 0xFFFFFFFF)  # noqa: NPY002
        random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        return code

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self._code, str | bytes):
            return vars(self)
        content = io.BytesIO()
        with ExitStack() as undo:
            # A fresh import would lose the weights that the user's module has loaded since.
            module = inspect.getmodule(getattr(self._code, "func", self._code))
            if module and not _is_installed(getattr(module, "__file__", None)):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                _Pickler(content).dump(self._code)
            except Exception as error:  # Any object's own __reduce__ may raise anything.
                raise InputError(
                    f"{self.argument} cannot be copied to a worker ({error}). "
                    "Set num_workers=0 to play in this process."
                ) from error
        return vars(self) | {"_code": content.getvalue()}

    def _imported(self, path: str) -> Callable[..., Any]:
        try:
            code = resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"{self.argument} {path!r} cannot be imported ({error}). Name a function as "
                "my_module.my_function, with its folder on PYTHONPATH."
            ) from error
        if not callable(code) or inspect.isclass(code):
            raise InputError(f"{self.argument} {path!r} must be a function or a callable object.")
        return code


def checked_policy(policy: Policy | None) -> Policy | None:
    """None is the random policy."""
    if policy is None or (isinstance(policy, str) and policy == "random"):
        return None
    if not (isinstance(policy, str) or callable(policy)):
        raise InputError(
            f"policy must be a function from an observation to an action, not {policy!r}."
        )
    return policy


def start_episode(policy: object) -> None:
    """Tell a policy with a memory, such as a stack of frames, to forget it."""
    if callable(reset := getattr(policy, "reset", None)):
        reset()


def as_numbers(action: Any) -> np.ndarray:
    """A policy's answer as an array. Raises ValueError or TypeError if it isn't numbers."""
    return np.asarray(action.tolist() if hasattr(action, "tolist") else action, np.float64)


def action_number(action: Any, choices: range) -> int:
    """A policy's answer as one of `choices`."""
    try:
        return choices[choices.index(as_numbers(action).item())]  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise InputError(
            f"The policy returned {action!r}. It must return only the action, a whole number "
            f"from {choices[0]} to {choices[-1]}."
        ) from None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Exact copies of a generator would repeat the same actions in every rollout."""
        if isinstance(value, np.random.Generator):
            return _reseeded, (np.random.default_rng,)
        if isinstance(value, np.random.RandomState | random.Random):
            return _reseeded, (type(value),)
        return super().reducer_override(value)


def _reseeded(make: Callable[[int], Any]) -> Any:
    return make(int(np.random.randint(2**31)))  # noqa: NPY002


def _is_installed(file: str | None) -> bool:
    folders = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    return file is None or file.startswith(folders) or "site-packages" in file
