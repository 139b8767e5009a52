"""Tensors that are slow to make, kept in a file and made again if that is damaged or stale."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_atlas.errors import InputError, StorageError
from lightning_atlas.storage import check_format, exclusive, load_tensors, save_tensors

FORMAT = 1


def cached(
    paths: Sequence[Path], make: Callable[[], dict[str, Tensor]], **origin: str
) -> dict[str, Any]:
    """What `make` gives, kept at the first of `paths` that can be written, if any can.

    `origin` says what it is made from. A file with another origin is replaced.
    """
    content = None
    for path in paths:
        if content := content or _read(path, origin):
            break
        with suppress(StorageError), exclusive(path):  # A read-only folder only costs time.
            if not (content := _read(path, origin)):  # Another run may have held the lock.
                content = make()
                save_tensors({"format": FORMAT} | origin | content, path)
    return content or make()


def _read(path: Path, origin: dict[str, str]) -> dict[str, Any] | None:
    try:
        content = load_tensors(path, mmap=True)  # Mapped, so processes share one copy.
    except InputError:
        return None
    if version := content.get("format"):
        check_format(version, FORMAT, path)
    return content if version and all(content.get(k) == v for k, v in origin.items()) else None
