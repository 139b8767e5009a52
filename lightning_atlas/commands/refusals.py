"""The one place where the errors of the parser and of constructors become short refusals."""

import inspect
import re
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

from torch import nn

from lightning_atlas.errors import InputError, causes, nearest, our_error_behind
from lightning_atlas.limits import BYTES_PER_WEIGHT, require_memory
from lightning_atlas.recipes.command_line import Option
from lightning_atlas.recipes.config_files import place, read_config
from lightning_atlas.recipes.walker import walk

# jsonargparse's errors carry only text, so these follow its wording.
_UNKNOWN_SETTING = re.compile(
    r"(?:unrecognized arguments: --|[Oo]ption '(?=\S+ is not)|accept \w+ '|key '(?=\S+ not found))"
    r"\.*([\w.-]+)"
)
_UNKNOWN_CLASS = re.compile(r"path string: (.*)|class_path '(.*)':\s+(?:No module|module .*no att)")
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "dict": "a mapping, such as {a: b}",
    "list": "a list, such as [a, b]",
}


@contextmanager
def explaining_constructors(settings: Any) -> Iterator[None]:
    """Make an InputError of any error from the constructor of a class that the settings name."""
    try:
        yield
    except Exception as error:
        *_, cause = causes(error)
        frames = (frame for frame, _ in traceback.walk_tb(cause.__traceback__))
        made = [f.f_locals.get("self") for f in frames if f.f_code.co_name == "__init__"]
        named = {
            "Trainer",
            "SLURMEnvironment",
            *(_short_name(path) for _, path in _classes_in(settings)),
        }
        culprits = [name for name in (type(own).__name__ for own in made) if name in named]
        if our_error_behind(error):
            raise
        if not culprits and str(error).startswith("Does not validate against any of the Union"):
            raise InputError(_wrong_value("a setting", str(error))) from error  # A plugin's, say.
        if not culprits:
            raise
        raise InputError(f"Cannot set up {culprits[-1]}: {cause}") from error


def refusing_huge_layers() -> AbstractContextManager[Any]:
    """Check each weight's size when it is registered: it takes no memory until it is filled."""

    def check(layer: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is not None and not nn.parameter.is_lazy(weight):
            job = f"A {type(layer).__name__} layer of shape {list(weight.shape)}"
            require_memory(BYTES_PER_WEIGHT * weight.numel(), job, "Make the model narrower.")

    return nn.modules.module.register_module_parameter_registration_hook(check)


def parser_refusal(text: str, options: list[Option], flags: list[str]) -> InputError:
    """Shorten the parser's error to the setting, the line that gave it, and the nearest match.

    `flags` are the parser's own, without the arguments of the classes that `options` choose.
    """
    key = ".".join(dict.fromkeys(re.findall(r"(?:Parser key|Group) .([\w.]+)", text)))
    if "Option 'class_path' is not" in text:
        message = f"In {key}, put a class's arguments under init_args."
    elif match := _UNKNOWN_SETTING.search(text):
        classes = [found for option in options for found in _classes_in(option.content)]
        classes += [(key, path) for path in re.findall(r"class_path[ =]'(.+?)'", text)[-1:]]
        key = f"{key}.{match[1]}".strip(".")
        message = f"There is no setting {key!r}. {_nearest_flag(key, flags, classes)}"
        key = re.findall(r"full_key: (\S+)|$", text)[0].replace("init_args.", "") or key
    elif match := _UNKNOWN_CLASS.search(text):
        message = (
            f"{key}: {match[1] or match[2]!r} is not a class that can be imported. `fit --help` "
            "lists ours. Give your own by its full path, with its folder on PYTHONPATH."
        )
    else:
        message = _wrong_value(key, text)
    return InputError(_line_of(key, options) + message)


def _wrong_value(key: str, text: str) -> str:
    value = re.findall(r"(?:Got|Given) value: (.{0,80})|$", text)[0].partition(". Got")[0]
    if literals := re.findall(r"Expected an? typing\.Literal\[(.*?)\]", text):
        return f"{key} cannot be {value!r}. Choose from: {', '.join(literals)}."
    if kinds := [words for name, words in _TYPE_NAMES.items() if f"a <class '{name}'>" in text]:
        return f"{key} must be {' or '.join(kinds)}, but it is {value!r}."
    # Each cause is indented under the error that wraps it.
    lines = [line for line in text.splitlines() if "NoneType" not in line] or [text]
    cause = max(lines, key=lambda line: len(line) - len(line.lstrip())) if key else lines[0]
    return f"Cannot use {key or 'these settings'}: {cause.strip(' -')[:300]}"


def _classes_in(settings: Any) -> list[tuple[str, str]]:
    """The key and the path of each class that is chosen."""
    chosen = (setting for setting in walk(settings) if setting.key.endswith(".class_path"))
    return [(setting.key.removesuffix(".class_path"), str(setting.value)) for setting in chosen]


def _nearest_flag(key: str, flags: list[str], classes: list[tuple[str, str]]) -> str:
    """Compares the last parts of names, so it also finds `trainer.max_steps` for `max_steps`."""
    for owner, path in classes:
        owner = f"trainer.callbacks.{_short_name(path)}" if "callbacks" in owner else owner
        with suppress(ImportError, AttributeError, TypeError, ValueError):
            names = inspect.signature(resolve_name(path)).parameters
            flags = [*flags, *(f"{owner}.{name}" for name in names)]
    others = {_short_name(flag): flag for flag in flags if flag != key}
    return nearest(_short_name(key), others, 0.7) or "Add --print_config to see all settings."


def _line_of(key: str, options: list[Option]) -> str:
    """Where a config sets `key`. It is empty if a flag has the last word."""
    setters = [option for option in options if {key, f"{key}+"} & option.settings.keys()]
    if not (key and setters and (path := setters[-1].config)):
        return ""
    node = next(s.value for s in walk(read_config(path)) if s.key.rstrip("+") == key)
    return f"{place(path, node)}: "


def _short_name(path: str) -> str:
    return path.rpartition(".")[2]
