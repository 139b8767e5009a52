"""Refusing a job that cannot fit in this machine's memory or disk, before it starts."""

import shutil
from contextlib import suppress
from math import prod
from pathlib import Path

import psutil

from lightning_atlas.errors import InputError

MAX_CHARTS = 4_096
BYTES_PER_WEIGHT = 16
"""A weight, its gradient and Adam's two moments, in float32."""

_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3, "bytes": 1}
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_size() -> int:
    """The bytes of memory on this machine, or the limit of the container that we run in."""
    size = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        size = min(size, int(_MEMORY_LIMIT.read_text()))
    return size


def free_memory() -> int:
    """The bytes that this process could still take without swapping."""
    in_container = memory_size() - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, in_container)


def require_memory(num_bytes: float, job: str, cure: str) -> None:
    """Refuse at once a job that cannot fit in this machine's memory."""
    if num_bytes > _UNITS["MB"]:  # For a small file, asking takes longer than reading.
        require_room(num_bytes, memory_size(), "of memory", job, cure)


def require_disk(num_bytes: float, folder: Path, job: str, cure: str) -> None:
    """Refuse at once a job whose files cannot fit in `folder`."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    require_room(num_bytes, shutil.disk_usage(existing).free, f"in {folder}", job, cure)


def require_room(needed: float, room: float, where: str, job: str, cure: str) -> None:
    if needed > room:
        sizes = size_texts(needed, room)
        raise InputError(f"{job} needs about {sizes[0]} {where}, and there are {sizes[1]}. {cure}")


def size_texts(*sizes: float) -> list[str]:
    """Each number of bytes in a unit that suits it, with enough digits to tell them apart."""

    def text(size: float, digits: int) -> str:
        unit, scale = next((u, s) for u, s in _UNITS.items() if size >= s / 10 or s == 1)
        return f"{size / scale:,.{digits if scale > 1 else 0}f} {unit}"

    for digits in range(1, 10):
        texts = [text(size, digits) for size in sizes]
        if len(set(texts)) == len(set(sizes)):
            break
    return texts


def require_room_for_layer(in_features: int, **sizes: int) -> None:
    """`sizes` are the arguments whose product is the layer's width."""
    given = " and ".join(f"{name}={size}" for name, size in sizes.items())
    needed = BYTES_PER_WEIGHT * in_features * prod(sizes.values())
    require_memory(needed, f"A head with {given}", f"Lower {' or '.join(sizes)}.")


def require_room_for_atlas(in_features: int, num_charts: int, chart_dim: int) -> None:
    require_room_for_layer(in_features, num_charts=num_charts, chart_dim=chart_dim)
    if num_charts > MAX_CHARTS:
        raise InputError(f"num_charts must be at most {MAX_CHARTS:,}, but it is {num_charts}.")
