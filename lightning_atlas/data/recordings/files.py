"""Finding and reading the recordings that a path names."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lightning_atlas.data.recordings.formats.arrays import read_arrays
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.data.recordings.formats.text import read_text
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.errors import InputError, did_you_mean

_ARRAYS = (".npy", ".npz")
_TEXT = (".csv", ".tsv")


def find_recordings(path: Path) -> dict[str, Path]:
    """One file, or every recording under a folder, by relative name and in order of name."""
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): file for file in path.rglob("*")}
        found = {
            name: file
            for name, file in sorted(files.items())
            if file.suffix.lower() in _TEXT + _ARRAYS
            and not file.is_dir()
            and not any(part.startswith((".", "~$")) for part in name.split("/"))
        }
        if not found:
            raise InputError(f"The folder {path} has no .csv, .tsv, .npy or .npz file.")
        return found
    if not path.exists():
        hint = did_you_mean(path.name, [file.name for file in path.parent.glob("*")])
        raise InputError(
            f"There is no file or folder {path}. "
            + (hint if hint.startswith("Did") else "Check `path`.")
        )
    if path.suffix.lower() not in (*_TEXT, *_ARRAYS, ".txt"):
        raise InputError(f"{path} is not a .csv, .tsv, .npy or .npz file. Export it as one.")
    return {path.name: path}


def memory_to_read(path: Path) -> float:
    """About how many bytes a recording takes once it is read and scaled."""
    with suppress(Exception):  # Reading the file will say what is wrong with it.
        if path.suffix.lower() != ".npz":
            return (5 if path.suffix.lower() != ".npy" else 3) * path.stat().st_size
        with ZipFile(path) as archive:
            return 3 * sum(member.file_size for member in archive.infolist())
    return 0


def read_recordings(path: Path, options: ReadOptions) -> dict[str, Table]:
    """The recordings of one file, by what to append to its name. That is "" for the only one."""
    if path.suffix.lower() in _ARRAYS:
        table = read_arrays(path, options.time_axis)
    else:
        try:
            table = read_text(
                path, options.decimal, options.row_numbers, options.comment, options.marks or ()
            )
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    if options.marks is not None:
        table.mark_missing(options.marks)
    return {"": table}


def read_recording(path: Path, *options: Any, **named_options: Any) -> Table:
    """A file that holds one recording."""
    return read_recordings(path, ReadOptions(*options, **named_options))[""]
