"""Finding the config files that a command line names."""

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from lightning_atlas.errors import InputError, nearest
from lightning_atlas.recipes.config_files import config_text, place, read_config
from lightning_atlas.recipes.walker import walk

CONFIG_FLAGS = ("--config", "-c")


def shipped_folder() -> Path:
    return Path(str(files("lightning_atlas.configs").joinpath("dim_ua.yaml"))).parent


def shipped_configs() -> dict[str, Path]:
    """The configs in the package, by the name that users type."""
    root = shipped_folder()
    paths = sorted(root.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    configs = {path.relative_to(root).as_posix(): path for path in paths}
    return {name: path for name, path in configs.items() if not name.startswith("sweeps/")}


def is_recipe(path: Path) -> bool:
    """Whether a config names a model. Otherwise it is an overlay."""
    return any(setting.key == "model.class_path" for setting in walk(read_config(path)))


def find_config(name: str) -> Path:
    """The local file of that name, or else the shipped one."""
    local, shipped = expand_home("--config", name), shipped_configs()
    nearby: list[str] = []
    with suppress(OSError):  # Such as a name that is too long.
        if local.is_file():
            return local
        if local.is_dir() and f"{name}.yaml" not in shipped:
            example = local / "config.yaml"
            raise InputError(f"--config {name} is a folder. Name a YAML file, such as {example}.")
        nearby = [str(path) for path in local.parent.glob("*.y*ml")]
    with_slashes = name.replace("\\", "/")
    for candidate in (with_slashes, f"{with_slashes}.yaml"):
        if candidate in shipped:
            return shipped[candidate]
    cure = nearest(str(local), [*nearby, *shipped]) or "`lightning-atlas --help` lists them."
    raise InputError(f"There is no config {name!r}, here or shipped. {cure}")


def expand_home(argument: str, path: str | Path) -> Path:
    """Expand `~`, which a shell does not do after `=` or inside a config."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        raise InputError(
            f"{argument} is '{path}', which is nobody's home. Start it with ~/."
        ) from None


@dataclass(frozen=True)
class CommandLine:
    """A trainer command as typed, with `--flag=value` split in two."""

    words: tuple[str, ...]

    @classmethod
    def parse(cls, arguments: list[str]) -> "CommandLine":
        words: list[str] = []
        for argument in arguments:
            is_joined = argument.startswith("--") and not argument.startswith("--print_config")
            words += argument.split("=", 1) if is_joined else [argument]
        line = cls(tuple(words))
        checkpoint = line.values_of("--ckpt_path")
        if checkpoint and not any(map(is_recipe, line.configs())):
            # With no recipe, start from the config of the checkpoint's run. Overlays come after.
            saved = (
                expand_home("--ckpt_path", checkpoint[-1]).absolute().parent.parent / "config.yaml"
            )
            if saved.is_file():
                return cls((words[0], "--config", str(saved), *words[1:]))
        return line

    def values_of(self, *flags: str) -> list[str]:
        return [self.words[i + 1] for i, word in enumerate(self.words[:-1]) if word in flags]

    def configs(self) -> list[Path]:
        return [find_config(name) for name in self.values_of(*CONFIG_FLAGS)]

    @property
    def recipe(self) -> str:
        """The first config's stem."""
        return next((path.stem for path in self.configs()), self.words[0])

    def for_parser(self) -> list[str]:
        """The words, with each config's name replaced by its text."""
        words: list[str] = []
        for previous, word in zip(("", *self.words), self.words, strict=False):
            if previous in CONFIG_FLAGS:
                words.append(_checked_text(find_config(word)))
            elif previous.startswith("--") and re.match(r"-[\d.]", word):
                words[-1] += f"={word}"  # argparse would take -1e-3 for a flag.
            else:
                words.append(word)
        return words


def _checked_text(path: Path) -> str:
    for name, value in read_config(path).value:
        is_empty = value.tag.endswith(":null") and not value.value
        is_plain = name.value == "trainer" and not value.tag.endswith(":map")
        if is_plain or (is_empty and name.value in ("model", "data")):
            raise InputError(
                f"{place(path, name)}: {name.value} has no settings under it. Indent each as "
                "`name: value`, with a space after the colon, or remove that line."
            )
    return config_text(path)
