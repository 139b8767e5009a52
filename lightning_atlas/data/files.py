"""Finding the files in a folder, and refusing those that cannot be read, for every kind of data."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lightning_atlas.errors import AtlasError, InputError
from lightning_atlas.limits import require_memory

_OF_THE_SYSTEM = ("__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information")


def files_in(folder: Path, whole: tuple[str, ...] = ()) -> list[str]:
    """The sorted, relative names of the files under `folder`. Hidden files are passed over.

    Links are followed. A folder whose name ends in one of `whole` counts as one file.
    """

    def walk(prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
        if (here := (folder / prefix).resolve()) in ancestors:  # A link to a parent folder.
            return
        with reading(folder / prefix):
            entries = [e for e in os.scandir(here) if not e.name.startswith((".", *_OF_THE_SYSTEM))]
            for entry in entries:
                if entry.is_dir() and not entry.name.lower().endswith(whole):
                    yield from walk(f"{prefix}{entry.name}/", ancestors | {here})
                else:
                    yield prefix + entry.name

    return sorted(walk("", frozenset()))


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Report a library's failure as a fault of the file. Damage can raise nearly anything."""
    try:
        yield
    except (AtlasError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, PermissionError | FileNotFoundError) and error.filename:
            raise InputError(f"Cannot open {error.filename}: {error.strerror}.") from error
        cause = " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
        raise InputError(
            f"Cannot read {source}: {cause}. Check that it is not cut off or damaged, and that the "
            "files that belong to it are beside it."
        ) from error


def load_numpy(path: Path, cure: str, copies: int = 2) -> np.ndarray | dict[str, np.ndarray]:
    """A `.npy` file as a memory map, or the arrays of an `.npz` file if `copies` of them fit."""
    with reading(path):
        if isinstance(content := np.load(path, mmap_mode="r", allow_pickle=False), np.ndarray):
            return content
        with content:
            size = sum(member.file_size for member in content.zip.infolist())
            require_memory(copies * size, f"Reading {path}", cure)
            return {name: np.asarray(array) for name, array in content.items()}
