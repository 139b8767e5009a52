"""Finding and reading the recordings that a path names."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from lightning_atlas.data.recordings.arrays import read_arrays
from lightning_atlas.data.recordings.layout import Decimal
from lightning_atlas.data.recordings.table import Table
from lightning_atlas.data.recordings.text import read_text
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


def read_recording(
    path: Path,
    decimal: Decimal | None = None,
    time_axis: int | None = None,
    header_rows: Sequence[int] | int | None = None,
    comment: str | None = None,
    missing_values: Sequence[str | float] | None = None,
) -> Table:
    """One file as a table. The options are `SequenceDataModule`'s."""
    rows = None if header_rows is None else _as_list(header_rows)
    if rows and (any(type(row) is not int or row < 1 for row in rows) or rows != sorted(set(rows))):
        raise InputError(
            f"header_rows must be row numbers that count from 1 and rise, but it is {header_rows}. "
            "Use [] for a file without names."
        )
    if comment is not None and not (isinstance(comment, str) and re.match(r"[^\s\d]", comment)):
        raise InputError(f"comment must be a mark such as '#' or '//', but it is {comment!r}.")
    marks = _marks(missing_values)
    if path.suffix.lower() in _ARRAYS:
        table = read_arrays(path, time_axis)
    else:
        try:
            table = read_text(path, decimal, rows, comment, marks or ())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    if marks is not None:
        table.mark_missing(marks)
    return table


def _as_list(values: Any) -> list:
    return list(values) if isinstance(values, Iterable) and type(values) is not str else [values]


def _marks(missing_values: Sequence[str | float] | None) -> list[str] | None:
    if missing_values is None:
        return None
    marks = _as_list(missing_values)
    if not all(isinstance(mark, str | Real) for mark in marks):
        raise InputError(
            f"missing_values must be a list of words and numbers, but it is {missing_values}. "
            "In YAML, put 'null' in quotes."
        )
    return list(map(str, marks))
