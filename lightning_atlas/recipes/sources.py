"""What each config and each flag of a command line sets, in their order."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.experiment_keys import plain_key
from lightning_atlas.recipes.finding import (
    CONFIG_FLAGS,
    CommandLine,
    find_config,
    is_recipe,
    shipped_folder,
)
from lightning_atlas.recipes.walker import walk

_LISTS_OF_CLASSES = ("trainer.callbacks", "trainer.logger", "trainer.plugins")


class Source(NamedTuple):
    """A config or a flag."""

    is_users: bool
    """False for a recipe or a shipped overlay."""
    end: int
    """The position on the command line that follows it."""
    content: dict[str, Any]
    is_shipped: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return {setting.key: setting.value for setting in walk(self.content)}


def sources(line: CommandLine) -> Iterator[Source]:
    for end, (flag, word) in enumerate(zip(line.words, line.words[1:], strict=False), start=2):
        if flag in CONFIG_FLAGS:
            path = find_config(word)
            is_shipped = path.is_relative_to(shipped_folder())
            yield Source(not (is_recipe(path) or is_shipped), end, load_config(path), is_shipped)
        elif flag.startswith(("--trainer", "--model", "--data")):
            with suppress(yaml.YAMLError, ValueError, OSError):  # The parser explains these.
                is_file = flag in ("--trainer", "--data") and Path(word).is_file()
                value = load_config(Path(word)) if is_file else yaml.safe_load(word)
                yield Source(True, end, {plain_key(flag): value})


def with_lists_replaced(line: CommandLine) -> CommandLine:
    """Empty a list of classes before a new one is given.

    jsonargparse merges lists of equal length, so each item would inherit the arguments of the one
    in its place. An item without a class can only mean that merge, and keeps it.
    """
    words = list(line.words)
    for source in reversed(list(sources(line))):
        for setting in walk(source.content):
            is_list = setting.key in _LISTS_OF_CLASSES and isinstance(setting.value, list)
            if is_list and all(map(_names_class, setting.value)):
                words.insert(source.end - 2, f"--{setting.key}=null")
    return CommandLine(tuple(words))


def _names_class(item: Any) -> bool:
    return not isinstance(item, dict) or "class_path" in item
