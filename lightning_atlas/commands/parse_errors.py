"""Shortening jsonargparse's errors to the setting, the line that gave it, and the nearest match.

jsonargparse's errors carry only text. A misspelt name and a wrong type are recognised by their
wording, and any other error is passed on as one line.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from lightning_atlas.errors import InputError, did_you_mean, nearest
from lightning_atlas.recipes.config_files import place, read_config
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.recipes.walker import walk

_PACKAGES = {
    "model": ["lightning_atlas.methods"],
    "data": ["lightning_atlas.data"],
    "callbacks": ["lightning_atlas.callbacks", "lightning.pytorch.callbacks"],
    "logger": ["lightning.pytorch.loggers"],
    "encoder": ["lightning_atlas.networks", "torch.nn"],
    "optimizer": ["torch.optim"],
    "lr_scheduler": ["torch.optim.lr_scheduler"],
}
_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "dict": "a mapping, such as {a: b}",
} | dict.fromkeys(("list", "tuple", "Sequence"), "a list, such as [a, b]")
_UNKNOWN_SETTING = re.compile(
    r"(?:option|key) '([^']+)' is not (?:accepted|expected)"
    r"|Group '([^']+)' does not accept (?:nested key|option) '([^']+)'",
    re.IGNORECASE,
)
_RECIPE_FIRST = (
    "Start with a recipe, as in --config dim_ua.yaml. `lightning-atlas --help` lists them."
)


def explain(error: Exception, line: CommandLine, flags: list[str]) -> InputError:
    """`flags` are the parser's options, without the arguments of classes that the user chose."""
    failure = _Failure(str(error), line, flags)
    return InputError(
        failure.unknown_flag()
        or failure.no_recipe()
        or failure.bad_reference()
        or failure.unknown_setting()
        or failure.unknown_class()
        or failure.wrong_type()
        or failure.innermost_cause()
    )


class _Failure:
    """Each public method gives a message for one kind of failure, or None for the other kinds."""

    def __init__(self, text: str, line: CommandLine, flags: list[str]) -> None:
        self.text, self.line, self.flags = text, line, flags
        self.key = ".".join(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', text)))
        paths = re.findall(r"(?:given class_path |Got value: Namespace\(class_path=)'(.+?)'", text)
        chosen = [path for path in paths if not re.fullmatch(r"lightning\.\w+", path)]
        self.class_path = chosen[-1] if chosen else None
        self.has_only_base_class = bool(paths) and not chosen
        self.in_configs: list[tuple[str, Any, str]] = [
            (setting.key, setting.value.value, place(path, setting.value))
            for path in line.configs()
            for setting in walk(read_config(path))
        ]
        """The key, the value and the line of each setting in the configs."""

    def unknown_flag(self) -> str | None:
        if match := re.search(r"unrecognized arguments: (-\S*)", self.text, re.IGNORECASE):
            cure = self._flag_near(match[1].lstrip("-"), "--") or "Add --help to see the options."
            return f"There is no option {match[1]}. {cure}"
        return None

    def no_recipe(self) -> str | None:
        is_base = self.key in ("model", "data") and self.has_only_base_class
        if is_base and "'class_path' is not" not in self.text:
            return f"Settings for {self.key} come before its class is named. {_RECIPE_FIRST}"
        named = [word.removeprefix("--") for word in self.line.words]
        named += [key for key, value, _ in self.in_configs if isinstance(value, str)]
        if self.key or {"model", "model.class_path", "model.help"} & set(named):
            return None
        if self.line.words[0] != "fit":
            return f"{self.line.words[0]} needs a run. Add --ckpt_path RUN/checkpoints/last.ckpt."
        return f"No config names a model. {_RECIPE_FIRST}"

    def bad_reference(self) -> str | None:
        match = re.search(r"full_key: (\S+)", self.text)
        if not match:
            return None
        key, cause = match[1].replace("init_args.", ""), self.text.partition("\n")[0]
        if missing := re.match(r"Interpolation key '\.*([^']+)' not found", cause):
            cause = f"there is no setting {missing[1]!r}. {self._flag_near(missing[1]) or ''}"
        return f"{self._where(key)}Cannot fill in the ${{...}} of {key}: {cause}".strip()

    def unknown_setting(self) -> str | None:
        match = _UNKNOWN_SETTING.search(self.text)
        if not match:
            return None
        name = ".".join(filter(None, match.groups()))
        if name == "class_path":
            return f"{self._where(self.key)}In {self.key}, put a class's arguments under init_args."
        where = self._where(f"{self.key}.{name}".strip("."))
        if not self.class_path:
            hint = self._flag_near(name) or "Add --print_config to see all settings."
            return f"{where}There is no setting {name!r}. {hint}"
        arguments = _arguments(self.class_path)
        cure = nearest(name, [*arguments, "class_path", "init_args"], cutoff=0.75)
        if not cure and self.key == "trainer.callbacks" and not where:
            cure = "A flag reaches only the last callback. Set the others in a config."
        cure = cure or self._flag_near(name) or did_you_mean(name, arguments or ["no arguments"])
        owner = self.class_path.rpartition(".")[2]
        return f"{where}{owner} ({self.key}) has no argument {name!r}. {cure}"

    def unknown_class(self) -> str | None:
        if match := re.search(r"dot import path string: (.*)", self.text):
            name, cause = match[1], "is not a class that can be imported"
        elif match := re.search(r"class_path '(.*)':\s+(No module.*|module .*no att.*)", self.text):
            name, cause = match[1], f"cannot be imported ({match[2]})"
        else:
            return None
        cure = nearest(_short_name(name), dict(_classes(self.key.rpartition(".")[2])))
        cure = cure or "Give its full path, and put your own modules on PYTHONPATH."
        return f"{self._where(self.key, name)}{self.key}: {name!r} {cause}. {cure}"

    def wrong_type(self) -> str | None:
        match = re.search(r"(?:Got|Given) value: (.*?)(?:\. Got value: .*)?$", self.text, re.M)
        value, start = match[1][:80] if match else "", self._where(self.key) + self.key
        if self.key == "trainer.precision":  # The nearest match to fp16 is bf16, a different type.
            return f"{start} cannot be {value!r}. Use 32-true, 64-true, bf16-mixed or 16-mixed."
        if literals := re.findall(r"Expected an? typing\.Literal\[(.*?)\]", self.text):
            choices = dict.fromkeys(re.findall(r"[\w.-]+|(?<='),(?=')", " ".join(literals)))
            return f"{start} cannot be {value!r}. {did_you_mean(value, list(choices))}"
        names = re.findall(r"Expected an? <class '(?:[\w.]*\.)?(\w+)'>", self.text)
        kinds = dict.fromkeys(_TYPE_NAMES[name] for name in names if name in _TYPE_NAMES)
        return f"{start} must be {' or '.join(kinds)}, but it is {value!r}." if kinds else None

    def innermost_cause(self) -> str:
        """jsonargparse indents each cause under the error that wraps it."""
        lines = [line for line in self.text.splitlines() if "NoneType" not in line] or [self.text]
        deepest = max(lines, key=lambda line: len(line) - len(line.lstrip()))
        cause = (deepest if self.key else self.text.partition("\n")[0]).strip(" -")
        cause = cause.removeprefix(f'Parser key "{self.key}": ')[:300]
        return f"{self._where(self.key)}Cannot use {self.key or 'these settings'}: {cause}"

    def _flag_near(self, name: str, prefix: str = "") -> str | None:
        """Offer the nearest flag. It also finds `trainer.max_steps` for `max_steps`."""
        flags = list(self.flags)
        for key, class_path, _ in self.in_configs:
            if key in ("model.class_path", "data.class_path"):
                flags += [key.replace("class_path", name) for name in _arguments(class_path)]
        last = name.rpartition(".")[2].replace("-", "_")
        for flag in flags:
            if flag.rpartition(".")[2] == last or flag.startswith(f"{last}_"):
                return f"Did you mean {prefix + flag!r}?"
        return nearest(last, {flag.rpartition(".")[2]: prefix + flag for flag in flags}, 0.7)

    def _where(self, key: str, value: str | None = None) -> str:
        """The last line of a config that sets `key`. It is empty if a flag sets `key`."""
        flags = [word.replace("init_args.", "").rstrip("+") for word in self.line.words]
        if key and f"--{key}" not in flags:
            for given_key, given_value, line in reversed(self.in_configs):
                is_key = re.sub(r"\.class_path\b|\+", "", given_key) == key
                if is_key and value in (None, given_value):
                    return f"{line}: "
        return ""


def _arguments(class_path: str) -> list[str]:
    """The names of a class's constructor arguments, without `*args` and `**kwargs`."""
    with suppress(ImportError, AttributeError, TypeError, ValueError):
        parameters = inspect.signature(resolve_name(class_path)).parameters
        return [name for name in parameters if not str(parameters[name]).startswith("*")]
    return []


def _classes(setting: str) -> Iterator[tuple[str, str]]:
    """The short name and the path of each class that is commonly given for a setting."""
    for package in _PACKAGES.get(setting, ()):
        for name in dir(import_module(package)):
            if name[0].isupper():
                yield _short_name(name), f"{package}.{name}"


def _short_name(class_path: str) -> str:
    """A class's name without its package or a common suffix, which make all names look alike."""
    return re.sub(r".*\.|(DataModule|Logger)$", "", class_path)
