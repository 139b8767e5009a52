"""What the readers of binary formats share: copying a signal in pieces, and cutting out trials."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lightning_atlas.data.recordings.spill import Column, Columns, empty_columns
from lightning_atlas.data.recordings.table import Table, folded
from lightning_atlas.errors import AtlasError, InputError

VALUES_AT_ONCE = 2**22
_RATE = re.compile(r"(fs|sr|s ?freq|s? ?rate|f ?sample|sampl(e|ing) ?(rate|freq|frequency))( hz)?")


@contextmanager
def reading(source: object, kind: str) -> Iterator[None]:
    """Report a library's failure as a fault of the file. Damage can raise nearly anything."""
    try:
        yield
    except (AtlasError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")[:300] or type(error).__name__
        raise InputError(
            f"Cannot read {source} as {kind}: {cause}. "
            "Check that it is whole, and that the files that belong to it are beside it."
        ) from error


def copy_signal(
    read: Callable[[int, int], np.ndarray], names: Sequence[str], length: int, rows_a_step: int = 1
) -> Columns:
    """Columns from `read(start, stop)`, which gives those steps as `[channels, rows]`."""
    steps_at_once = max(VALUES_AT_ONCE // (len(names) * rows_a_step), 1)
    columns: list[Column] = []
    for start in range(0, length, steps_at_once):
        stop = min(start + steps_at_once, length)
        piece = read(start, stop)
        columns = columns or empty_columns(len(names), length * rows_a_step, piece.dtype)
        for column, values in zip(columns, piece, strict=True):
            column[start * rows_a_step : stop * rows_a_step] = values
    return Columns(dict(zip(names, columns, strict=True)))


def end_to_end(trials: np.ndarray) -> np.ndarray:
    """`[trials, channels, time]` as `[channels, trials × time]`."""
    return trials.transpose(1, 0, 2).reshape(trials.shape[1], -1)


def cut_into_trials(table: Table, num_trials: int) -> dict[str, Table]:
    """Equal parts of a table as recordings, each with rows that count from 0."""
    length, trials = len(table) // num_trials, {}
    for index in range(num_trials):
        suffix = f"#{index}"
        trial = trials[suffix] = table.rows(slice(index * length, (index + 1) * length))
        trial.source, trial.origin = table.source + suffix, None
        trial.doubts = trial.doubts if index == 0 else []
    return trials


def names_a_rate(name: object) -> bool:
    return _RATE.fullmatch(folded(str(name))) is not None


def stated_rate(metadata: Mapping[Any, Any]) -> float | None:
    """The first positive number under a name such as `fs`, `sfreq` or `sampling_rate`."""
    for name, value in metadata.items():
        if names_a_rate(name) and np.prod(np.shape(value)) == 1:
            number = np.asarray(value).reshape(())
            if number.dtype.kind in "iuf" and 0 < number < np.inf:
                return float(number)
    return None
