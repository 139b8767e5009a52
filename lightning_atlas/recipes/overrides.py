"""What the commands of a run changed of its recipe, to tell runs apart in a table."""

import shlex
from collections.abc import Iterable
from functools import cache

from lightning_atlas.errors import InputError
from lightning_atlas.recipes.command_line import Option, split_options
from lightning_atlas.recipes.experiment_keys import (
    NAMING_KEYS,
    as_word,
    comparable_settings,
    is_incidental,
    plain_key,
)


def overrides_of(commands: Iterable[str]) -> list[str]:
    """The overlays, and then the flags as `key=value`. Of a repeated flag, the last counts."""
    overlays: list[str] = []
    flags: dict[str, str] = {}
    for command in commands:
        options = [option for option in split_options(shlex.split(command)) if option.value]
        configs = [str(option.value) for option in options if option.flag == "--config"]
        overlays += [name for place, name in enumerate(configs) if _matters(name, place > 0)]
        for option in (option for option in options if option.flag != "--config"):
            is_nested = "{" in str(option.value) and option.content
            content = option.content if is_nested else {plain_key(option.flag): option.value}
            flags |= {key: as_word(value) for key, value in comparable_settings(content)}
    changed = sorted(filter(_is_override, flags))
    return [*dict.fromkeys(overlays), *(f"{key}={flags[key]}" for key in changed)]


def _is_override(key: str) -> bool:
    return not is_incidental(key) and key not in NAMING_KEYS


@cache
def _matters(name: str, follows_recipe: bool) -> bool:
    config = Option("--config", name)
    try:
        changes = any(_is_override(key) for key, _ in comparable_settings(config.content))
    except InputError:  # It is gone or unreadable by now.
        return follows_recipe
    return changes and (follows_recipe or not config.is_recipe)
