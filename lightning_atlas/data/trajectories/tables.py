"""The table of labels that lies beside a file of episodes."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_atlas.data.names import folded, unnamed
from lightning_atlas.data.recordings.formats.cells import has_text
from lightning_atlas.data.recordings.formats.clocks import (
    CLOCK_WORD,
    FEWEST_ROWS,
    is_sure_clock,
    read_clock,
)
from lightning_atlas.data.recordings.formats.text import read_table
from lightning_atlas.errors import InputError

TABLES = (".csv", ".tsv")
_NO_LABEL = ("NA", "N/A", "n/a", "#N/A")  # As R, BIDS and spreadsheets write it.
_numbers_frames = re.compile(r"(frame|step)[ _]?(id|idx|index|no|number)?", re.I).fullmatch


def labels_beside(file: Path) -> dict[str, np.ndarray]:
    """The columns of the table that has the file's name, and a row for each frame.

    A subject that its title names is a single value.
    """
    labels = {}
    for path in filter(Path.is_file, map(file.with_suffix, TABLES)):
        table = read_table(path)
        table = table.mask(table.isin(_NO_LABEL))
        if subject := table.attrs["subject"]:
            labels["subject"] = np.array([subject])
        first, has_header = table.iloc[:, 0], table.columns[-1] != unnamed(table.shape[1] - 1)
        if has_header and first.name == unnamed(0) and first.dtype.kind == "i" and first.is_unique:
            table = table.drop(columns=first.name)  # pandas and R number the rows.
            if not (first.is_monotonic_increasing or any(map(_numbers_frames, table))):
                table = table.assign(frame=first)
        is_numbered = any(map(_numbers_frames, table.columns))  # Then an empty row is no frame.
        for name, column in (table.dropna(how="all") if is_numbered else table).items():
            if _numbers_frames(str(name)):
                if column.dtype.kind not in "iuf" or (column.diff().iloc[1:] != 1).any():
                    raise InputError(
                        f"{path} must have a row for each frame, in the order of {name}."
                    )
                continue
            if not is_numbered and _is_count_out_of_order(str(name), column):
                raise InputError(
                    f"{path} must have a row for each frame, in the order of {name}. If it is in "
                    "order, add a column `frame` that counts its rows."
                )
            labels[f"table/{name}"] = column.to_numpy()
    return labels


def _is_count_out_of_order(name: str, column: pd.Series) -> bool:
    """Whether it would tick as a clock does if it were sorted, as would times or frames' names."""
    if len(column) < FEWEST_ROWS:
        return False
    if not (is_clock := is_sure_clock(name, column)) and has_text(column):
        column = column.astype(str).str.extract(r"(\d+)\D*$", expand=False).astype(float)
    values = read_clock(name, column)[0]
    is_timed = is_clock or CLOCK_WORD.search(folded(name))
    if not np.isfinite(values).all() or (not is_timed and (values % 1).any()):
        return False  # An angle that turns steadily would tick too.
    ticks, steps = np.diff(np.sort(values)), np.diff(values)
    # A real clock jitters. If it started again, sorting has put rows between its ticks.
    is_one_clock = is_clock and np.median(ticks) > 0.75 * np.median(abs(steps))
    least = 0 if is_one_clock else np.median(ticks) / 2
    return bool(ticks.min() > least and steps.min() < 0 < steps.max())
