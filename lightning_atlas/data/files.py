"""Finding the files that a path means, and refusing those that cannot be read."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from math import inf
from pathlib import Path

import numpy as np

from lightning_atlas.errors import AtlasError, InputError, cannot_open, nearest
from lightning_atlas.limits import require_memory
from lightning_atlas.storage import is_run_folder

_OF_OPENING = (PermissionError, FileNotFoundError, OSError)
_HIDDEN = (
    *(".", "~$", "__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information"),
    *("@eaDir", "@Recycle", "@Recently-Snapshot", "#recycle", "#snapshot"),  # Of network drives.
)
_NOTES = {"README", "CHANGES", "LICENSE"}
"""Files that have no suffix, and are no folders."""
_LOGS = {"lightning_logs", "wandb"}
_RESULTS = {"figures", "metrics.csv"}
"""What could pass for data in a run's folder."""


def find_files(path: Path, whole: tuple[str, ...] = ()) -> tuple[Path, list[str]]:
    """A folder, and the sorted names in it of what `path` means: a file, a folder or a pattern.

    Links are followed, which `glob` does not do. Hidden files and runs' results are passed over.
    A folder whose name ends in one of `whole` counts as one file.
    """

    def is_folder(entry: Path | os.DirEntry[str]) -> bool:
        return entry.is_dir() and not entry.name.lower().endswith(whole)

    def walk(folder: Path, prefix: str, depth: float, ancestors: frozenset[Path]) -> Iterator[str]:
        if not depth or (here := folder.resolve()) in ancestors:  # A link may lead to a parent.
            return
        with reading(folder):
            for entry in _entries(here):
                if is_folder(entry):
                    below = folder / entry.name, f"{prefix}{entry.name}/"
                    yield from walk(*below, depth - 1, ancestors | {here})
                    continue
                is_wanted = depth == inf or fnmatchcase(entry.name, parts[-int(depth)])
                if depth > 1 and is_wanted and "." not in entry.name and entry.name not in _NOTES:
                    entry.stat()  # It raises for a link to a folder that is gone.
                yield prefix + entry.name

    if is_folder(path):
        return path, sorted(walk(path, "", inf, frozenset()))
    if path.exists():
        return path.parent, [path.name]
    folder = next(parent for parent in path.parents if "*" not in str(parent))
    if "*" not in str(path) or not folder.is_dir():
        hint = nearest(path.name, [file.name for file in path.parent.glob("*")])
        raise InputError(f"There is no file or folder {path}. {hint or 'Check `path`.'}")
    parts = path.relative_to(folder).parts
    wanted = re.escape("/".join(parts) + "/").replace(r"\*\*/", "(.*/)?")
    fits = re.compile(wanted.replace(r"\*", "[^/]*").replace(r"\?", "[^/]")).fullmatch
    names = walk(folder, "", inf if "**" in parts else len(parts), frozenset())
    return folder, sorted(name for name in names if fits(f"{name}/"))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    found = {entry.name: entry for entry in os.scandir(folder)}
    is_run = _RESULTS & found.keys() and is_run_folder(folder)
    written = _LOGS | _RESULTS if is_run else _LOGS
    return [own for name, own in found.items() if not (name in written or name.startswith(_HIDDEN))]


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Report a library's failure as a fault of the file. Damage can raise nearly anything."""
    try:
        yield
    except (AtlasError, MemoryError):
        raise
    except Exception as error:
        # PyAV raises a subclass of these for a damaged frame.
        if isinstance(error, OSError) and type(error) in _OF_OPENING and error.filename:
            raise cannot_open(error) from error
        cause = " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
        raise InputError(
            f"Cannot read {source}: {cause}. Check that it is not cut off or damaged, and that the "
            "files that belong to it are beside it."
        ) from error


def load_numpy(path: Path, cure: str, copies: int = 2) -> np.ndarray | dict[str, np.ndarray]:
    """A `.npy` file as a memory map, or the arrays of an `.npz` file if `copies` of them fit."""
    with reading(path):
        if isinstance(content := np.load(str(path), "r", allow_pickle=False), np.ndarray):
            return content
        with content:
            size = sum(member.file_size for member in content.zip.infolist())
            require_memory(copies * size, f"Reading {path}", cure)
            return {name: np.asarray(array) for name, array in content.items()}
