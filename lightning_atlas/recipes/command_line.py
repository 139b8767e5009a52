"""A command line as a list of options, each of which knows what it sets."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.errors import InputError
from lightning_atlas.recipes.config_files import config_text, load_config
from lightning_atlas.recipes.experiment_keys import plain_key
from lightning_atlas.recipes.finding import expand_home, find_config, shipped_folder
from lightning_atlas.recipes.walker import walk
from lightning_atlas.storage import run_folder_of

_LISTS_OF_CLASSES = ("trainer.callbacks", "trainer.logger", "trainer.plugins")


@dataclass
class Option:
    """A flag and its value. A word that stands alone has no value."""

    flag: str
    value: str | None = None

    @cached_property
    def config(self) -> Path | None:
        return find_config(self.value) if self.flag == "--config" and self.value else None

    @cached_property
    def content(self) -> dict[str, Any]:
        if self.value and self.flag.startswith(("--trainer", "--model", "--data")):
            with suppress(yaml.YAMLError, ValueError, OSError):  # The parser explains these.
                is_file = self.flag in ("--trainer", "--data") and Path(self.value).is_file()
                value = load_config(Path(self.value)) if is_file else yaml.safe_load(self.value)
                return {plain_key(self.flag): value}
        return load_config(self.config) if self.config else {}

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What it sets, by the keys that users type. A list's key gives the whole list."""
        return {setting.key: setting.value for setting in reversed([*walk(self.content)])}

    @property
    def is_recipe(self) -> bool:
        return bool(self.config) and "model.class_path" in self.settings

    @property
    def is_shipped(self) -> bool:
        return self.config is not None and self.config.is_relative_to(shipped_folder())

    def for_parser(self) -> list[str]:
        """The words for jsonargparse, with a config's text in place of its name."""
        if self.config and not isinstance(self.content.get("trainer", {}), dict):
            raise InputError(
                f"{self.config}: trainer has no settings under it. Indent each as `name: value`, "
                "with a space after the colon, or remove that line."
            )
        value = config_text(self.config) if self.config else self.value
        # jsonargparse merges lists of equal length, so each item would inherit the arguments of
        # the one in its place. An item without a class can only mean that merge, and keeps it.
        emptied = [key for key in _LISTS_OF_CLASSES if _is_new_list(self.settings.get(key))]
        own = self.flag if value is None else f"{self.flag}={value}"
        return [*(f"--{key}=null" for key in emptied), own]


def split_options(words: list[str]) -> list[Option]:
    """Pair each flag with its value, whether a space or `=` lies between them."""
    options: list[Option] = []
    for word in words:
        if word.startswith("--") or word in ("-c", "-h"):
            flag, equals, value = word.partition("=")
            options.append(Option("--config" if flag == "-c" else flag, value if equals else None))
        elif options and options[-1].flag.startswith("--") and options[-1].value is None:
            options[-1].value = word
        else:
            options.append(Option(word))
    return options


def read_options(words: list[str]) -> list[Option]:
    """The options of a trainer command. With no recipe, the checkpoint's config comes first."""
    options = split_options(words)
    checkpoint = {option.flag: option.value for option in options}.get("--ckpt_path")
    if checkpoint and not any(option.is_recipe for option in options):
        saved = run_folder_of(expand_home("--ckpt_path", checkpoint)) / "config.yaml"
        if saved.is_file():
            return [Option("--config", str(saved)), *options]
    return options


def _is_new_list(items: Any) -> bool:
    return isinstance(items, list) and all(
        "class_path" in item for item in items if isinstance(item, dict)
    )
