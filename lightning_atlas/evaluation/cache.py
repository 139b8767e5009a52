"""Where a measuring callback keeps its costly results."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache(dict[Hashable, Any]):
    """Results by name. Each lasts for one stage (`fit`, `validate` or `test`) by default."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, object] = {}
        self._lasting: set[Hashable] = set()

    def fetch(
        self, name: Hashable, compute: Callable[[], T], key: object = None, lasting: bool = False
    ) -> T:
        """`compute()`, called again only when `key` changes. `lasting` keeps it across stages."""
        if name not in self or self._keys.get(name) != key:
            self.pop(name, None)  # Free the stale result's memory first.
            self[name], self._keys[name] = compute(), key
            if lasting:
                self._lasting.add(name)
        return self[name]

    def start_stage(self) -> None:
        for name in self.keys() - self._lasting:
            del self[name]
