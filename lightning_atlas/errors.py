"""What we raise or warn when the user can fix it."""

import shlex
import subprocess
import sys
import warnings
from argparse import ArgumentError
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any


class AtlasError(Exception):
    """A failure whose message names the cause and the cure. The command line prints it alone."""


class InputError(AtlasError, ValueError):
    """An argument or a file that cannot be used."""


class StorageError(AtlasError, OSError):
    """A file that could not be written."""


class AtlasWarning(UserWarning):
    """A result that should not be trusted as it stands. The message names the cure."""


def warn(owner: object, message: str) -> None:
    """Show a warning once, and keep it on the model, data or callback that it is about.

    A run's record collects them from there, even those given before the run began.
    """
    if message not in warnings_of(owner):
        vars(owner)["_atlas_warnings"] = [*warnings_of(owner), message]
        warnings.warn(message, AtlasWarning, stacklevel=3)


def warnings_of(owner: object) -> list[str]:
    return getattr(owner, "_atlas_warnings", [])


def show(*lines: str) -> None:
    """Print from inside a user's program, whose output may be redirected in any code page."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = "\n".join((*lines, "")).encode(encoding, "backslashreplace").decode(encoding)
    print(text, end="")  # In a notebook, rich's progress bar fails on a write with an open line.


def optional_import(module: str, extra: str, purpose: str) -> Any:
    """A library that only the extra installs. `purpose` starts the error, as in "Reading a.edf"."""
    try:
        return import_module(module)
    except ImportError as missing:
        raise InputError(
            f"{purpose} needs {module}. Run: pip install 'lightning-atlas[{extra}]'"
        ) from missing


def causes(error: BaseException) -> Iterator[BaseException]:
    """An error and those that it wraps, as jsonargparse wraps what a constructor raises."""
    yield error
    if isinstance(error, ValueError | TypeError | ArgumentError) and error.__cause__:
        yield from causes(error.__cause__)


def our_error_behind(error: BaseException) -> AtlasError | None:
    return next((cause for cause in causes(error) if isinstance(cause, AtlasError)), None)


def cannot_open(error: OSError) -> InputError:
    is_lost = isinstance(error, FileNotFoundError) and Path(error.filename).is_symlink()
    cause = "it links to something that is missing. Fetch that" if is_lost else error.strerror
    return InputError(f"Cannot open {error.filename}: {cause}.")


def as_command(*arguments: str) -> str:
    """A line to paste. Windows' cmd.exe takes single quotes for part of the word."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join(["lightning-atlas", *arguments])


def nearest(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """A sentence that offers the nearest choice, if one is near. A mapping offers its value."""
    offers = choices if isinstance(choices, Mapping) else {choice: choice for choice in choices}
    by_folded_name = {choice.casefold(): offer for choice, offer in offers.items()}
    matches = get_close_matches(name.casefold(), by_folded_name, n=1, cutoff=cutoff)
    return f"Did you mean {by_folded_name[matches[0]]!r}?" if matches else None


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    choices = list(choices)
    return nearest(name, choices) or " ".join(f"Choose from: {', '.join(choices)}.".split())


def require_choice(argument: str, value: str, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise InputError(f"{argument} cannot be {value!r}. {did_you_mean(str(value), choices)}")


def require_at_least(minimum: float, **arguments: float) -> None:
    for argument, value in _numbers(arguments):
        if not value >= minimum:  # Written so that NaN fails too.
            raise InputError(f"{argument} must be at least {minimum}, but it is {value}.")


def require_counts(minimum: int, **counts: Any) -> None:
    for argument, count in _numbers(counts):
        if not isinstance(count, Integral) or isinstance(count, bool):
            raise InputError(f"{argument} must be a whole number, but it is {count!r}.")
    require_at_least(minimum, **counts)


def require_positive(**arguments: float) -> None:
    for argument, value in _numbers(arguments):
        if not value > 0:
            raise InputError(f"{argument} must be above 0, but it is {value}.")


def _numbers(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for argument, value in arguments.items():
        if isinstance(value, Sequence | None):
            raise InputError(f"{argument} must be one number, but it is {value!r}.")
        yield argument, value
