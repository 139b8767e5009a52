"""jsonargparse's errors, cut down to the setting, the place where it was given, and the cure."""

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from pkgutil import resolve_name

import yaml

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
    "list": "a list, such as [a, b]",
    "tuple": "a list, such as [a, b]",
    "Sequence": "a list, such as [a, b]",
    "dict": "a mapping, such as {a: b}",
}
_RECIPE_FIRST = (
    "Start with a recipe, as in --config dim_ua.yaml. `lightning-atlas --help` lists them."
)


def explain(error: Exception, line: CommandLine, flags: Iterable[str]) -> InputError:
    """`flags` are the settings that belong to no class of the user's choice."""
    failure = _Failure(str(error), line, list(flags))
    explanations = (
        failure.no_recipe,
        failure.bad_reference,
        failure.unknown_flag,
        failure.unknown_key,
        failure.missing_argument,
        failure.unknown_class,
        failure.wrong_type,
        failure.anything_else,
    )
    return InputError(next(filter(None, (explanation() for explanation in explanations))))


class _Failure:
    """Each public method gives a message for one kind of failure, or None for the other kinds."""

    def __init__(self, text: str, line: CommandLine, flags: list[str]) -> None:
        self.text, self.line, self.flags = text, line, flags
        self.key = ".".join(dict.fromkeys(re.findall(r'Parser key "([^"]+)"', self.text)))
        paths = re.findall(
            r"(?:given class_path |Got value: Namespace\(class_path=)'([^']+)'", text
        )
        self.class_paths = list(dict.fromkeys(paths))
        specific = [path for path in paths if not re.fullmatch(r"lightning\.\w+", path)]
        self.class_path = specific[-1] if specific else None

    def no_recipe(self) -> str | None:
        if self.key in ("model", "data") and self.class_paths and not self.class_path:
            if "'class_path' is not" in self.text:
                return None
            return (
                f"Settings for {self.key} come before any config names its class. {_RECIPE_FIRST}"
            )
        if not re.search(r"required: \w+\.model", self.text):
            return None
        if self.line.words[0] != "fit":
            return f"{self.line.words[0]} needs a run. Add --ckpt_path RUN/checkpoints/last.ckpt."
        return f"No config names a model. {_RECIPE_FIRST}"

    def bad_reference(self) -> str | None:
        match = re.search(r"full_key: \w+\.(\S+)", self.text)
        if not match:
            return None
        key, cause = match[1].replace("init_args.", ""), self.text.partition("\n")[0]
        if missing := re.match(r"Interpolation key '\.*([^']+)' not found", cause):
            cause = f"there is no setting {missing[1]!r}. {self._flag_near(missing[1]) or ''}"
        return f"{self._where(key)}Cannot fill in the ${{...}} of {key}: {cause}".strip()

    def unknown_flag(self) -> str | None:
        if "expected one argument" in self.text:
            for flag, value in pairwise((*self.line.words, "--")):
                if all(re.match(r"-[-a-zA-Z]", word) for word in (flag, value)):
                    return f"{flag} needs a value."
        match = re.search(r"unrecognized arguments: (\S*)", self.text, re.IGNORECASE)
        if not match:
            return None
        word = match[1]
        if word.startswith("-"):
            cure = self._flag_near(word.lstrip("-"), "--") or "Add --help to see the options."
            return f"There is no option {word}. {cure}"
        if word.endswith((".yaml", ".yml")):
            return f"Put --config before {word}."
        if "=" in word:
            return f"Put -- before {word}."
        return (
            f"{word!r} follows no option. Quote a value that has spaces, and write a list as [a,b]."
        )

    def unknown_key(self) -> str | None:
        match = re.search(
            r"(?:option|key) '([^']+)' is not (?:accepted|expected)"
            r"|does not accept (?:nested key|option) '([^']+)'",
            self.text,
            re.IGNORECASE,
        )
        if not match:
            return None
        name = match[1] or match[2]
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

    def missing_argument(self) -> str | None:
        match = re.search(r"arguments are required: (\w+(?:, \w+)*)", self.text)
        if not match or not self.class_path:
            return None
        flags = " and ".join(f"--{self.key}.{name}" for name in match[1].split(", "))
        return f"{self.key} has no value for {match[1]}. Add {flags}."

    def unknown_class(self) -> str | None:
        if match := re.search(r"dot import path string: (.*)", self.text):
            name, cause = match[1], "is not a class that can be imported"
        elif match := re.search(
            r"class_path '(.*)':\s+(No module.*|module .* no attr.*)", self.text
        ):
            name, cause = match[1], f"cannot be imported ({match[2]})"
        elif match := re.search(r"not correspond to a subclass of (\w+)", self.text):
            name, cause = self._value(), f"is not a {match[1]}"
        else:
            return None
        classes = dict(_classes(self.key.rpartition(".")[2]))
        cure = nearest(_short_name(name), classes)
        cure = cure or "Give its full path, and put your own modules on PYTHONPATH."
        return f"{self._where(self.key, name)}{self.key}: {name!r} {cause}. {cure}"

    def wrong_type(self) -> str | None:
        expected = re.findall(r"Expected an? (<class .*?>|typing\.Literal\[.*?\])", self.text)
        choices = re.findall(r"[\w.-]+|(?<='),(?=')", " ".join(_literals(expected)))
        names = [kind.strip("<>'").split(".")[-1].split("'")[-1] for kind in expected]
        kinds = list(dict.fromkeys(_TYPE_NAMES[name] for name in names if name in _TYPE_NAMES))
        value = self._value()
        start = self._where(self.key) + self.key
        if self.key == "trainer.precision":  # The nearest to fp16 is bf16, which is another thing.
            return f"{start} cannot be {value!r}. Use 32-true, 64-true, bf16-mixed or 16-mixed."
        if choices:
            return f"{start} cannot be {value!r}. {did_you_mean(value, dict.fromkeys(choices))}"
        if not kinds:
            return None
        return f"{start} must be {' or '.join(kinds)}, but it is {value!r}."

    def anything_else(self) -> str:
        noise = ("Parser key", "Problem with", "Does not validate", "Subtypes", "Errors", "Given")
        lines = (line.strip(" -") for line in self.text.splitlines())
        causes = (
            own for own in lines if own and not own.startswith(noise) and "NoneType" not in own
        )
        cause = next(causes, self.text.rpartition('": ')[2].strip())[:300]
        if not self.key:
            return f"Cannot use {', '.join(map(str, self.line.configs())) or 'that'}: {cause}"
        return f"{self._where(self.key)}Bad value for {self.key}: {cause}"

    def _value(self) -> str:
        match = re.search(r"(?:Got|Given) value: (.*?)(?:\. Got value: .*)?$", self.text, re.M)
        return match[1][:80] if match else ""

    def _flag_near(self, name: str, prefix: str = "") -> str | None:
        """Also finds `trainer.max_steps` for `max_steps`, and `data.game` for `game`."""
        flags = [*self.flags, *self._class_flags()]
        last = name.rpartition(".")[2].replace("-", "_")
        same = [
            flag for flag in flags if flag.rpartition(".")[2] == last or flag.startswith(f"{last}_")
        ]
        if same:
            return f"Did you mean {prefix + same[0]!r}?"
        return nearest(last, {flag.rpartition(".")[2]: prefix + flag for flag in flags}, 0.7)

    def _class_flags(self) -> Iterator[str]:
        for path in self.line.configs():
            for key, node in ((s.key, s.value) for s in walk(read_config(path))):
                if key in ("model.class_path", "data.class_path"):
                    yield from (key.replace("class_path", name) for name in _arguments(node.value))

    def _where(self, key: str, value: str | None = None) -> str:
        """The last line of a config that gives `key`, unless a flag does."""
        if any(
            word.replace("init_args.", "").rstrip("+") == f"--{key}" for word in self.line.words
        ):
            return ""
        found = ""
        for path in self.line.configs():
            for given, node in ((s.key, s.value) for s in walk(read_config(path))):
                given = re.sub(r"\.(init_args|class_path)\b|\+", "", given)
                has_value = value is None or (
                    isinstance(node, yaml.ScalarNode) and node.value == value
                )
                if given == key and has_value:
                    found = f"{place(path, node)}: "
        return found


def _literals(expected: list[str]) -> list[str]:
    return [kind.removeprefix("typing.Literal") for kind in expected if "Literal" in kind]


def _arguments(class_path: str) -> list[str]:
    with suppress(ImportError, AttributeError, TypeError, ValueError):
        parameters = inspect.signature(resolve_name(class_path)).parameters.values()
        return [
            own.name for own in parameters if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
        ]
    return []


def _classes(setting: str) -> Iterator[tuple[str, str]]:
    """The short name and the path of each class that is commonly given for a setting."""
    for package in _PACKAGES.get(setting, ()):
        for name in dir(import_module(package)):
            if name[0].isupper():
                yield _short_name(name), f"{package}.{name}"


def _short_name(class_path: str) -> str:
    """Without what many classes share, which would make them all look alike."""
    return re.sub(r".*\.|(DataModule|Logger)$", "", class_path)
