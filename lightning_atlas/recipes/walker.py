"""Walking through a config, whether it is YAML nodes, plain data or a parsed Namespace."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import yaml


class Setting(NamedTuple):
    path: tuple[str | int, ...]
    """The names and the list indices that lead from the top of the config to the value."""
    value: Any

    @property
    def key(self) -> str:
        """The name that users type, such as `model.num_charts`. A list's items share its key."""
        return ".".join(name for name in self.path if isinstance(name, str) and name != "init_args")


def walk(
    config: Any, stop_at: Callable[[Setting], bool] | None = None, path: tuple[str | int, ...] = ()
) -> Iterator[Setting]:
    """`config` and everything in it, parents first. It skips the contents of `stop_at` settings."""
    setting = Setting(path, config.as_dict() if hasattr(config, "as_dict") else config)
    yield setting
    if not (stop_at and stop_at(setting)):
        for name, child in _children(setting.value):
            yield from walk(child, stop_at, (*path, name))


def _children(value: Any) -> Iterable[tuple[str | int, Any]]:
    if isinstance(value, yaml.MappingNode):
        return ((str(name.value), child) for name, child in value.value)
    if isinstance(value, yaml.SequenceNode):
        return enumerate(value.value)
    if isinstance(value, Mapping):
        return ((str(name), child) for name, child in value.items())
    return enumerate(value) if isinstance(value, list | tuple) else ()
