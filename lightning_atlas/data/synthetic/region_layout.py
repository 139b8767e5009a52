"""Reading a layout of overlapping regions."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_atlas.errors import InputError
from lightning_atlas.storage import read_small_file

DEFAULT_LAYOUT = Path(__file__).with_name("regions.json")
MAX_SIDE = 256
MAX_REGIONS = 1_024
MAX_FILE_BYTES = 10_000_000

_FORM = (
    'Write {"grid_size": [rows, columns], "rectangles": [[row0, row1, col0, col1], ...]} in whole '
    f"numbers, with sides from 1 to {MAX_SIDE} and 1 to {MAX_REGIONS:,} rectangles."
)


@dataclass(frozen=True)
class Layout:
    rows: int
    columns: int
    rectangles: np.ndarray
    """`[regions, 4]`: row0, row1, col0 and col1, half-open."""

    def view_probabilities(self) -> np.ndarray:
        """`[regions, rows * columns]`: p(a|z), uniform in each region."""
        table = np.zeros((len(self.rectangles), self.rows, self.columns))
        for region, (row0, row1, col0, col1) in zip(table, self.rectangles, strict=True):
            region[row0:row1, col0:col1] = 1 / ((row1 - row0) * (col1 - col0))
        return table.reshape(len(table), -1)


def read_layout(path: Path) -> Layout:
    text = read_small_file(path, MAX_FILE_BYTES, "a layout")
    try:
        content = json.loads(text)
        rows, columns = _whole_numbers(content["grid_size"], 2)
        rectangles = [_whole_numbers(corners, 4) for corners in content["rectangles"]]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a layout ({error}). {_FORM}") from error
    if max(rows, columns) > MAX_SIDE or not 1 <= len(rectangles) <= MAX_REGIONS:
        raise InputError(f"{path} has too large a grid_size, or too few or many regions. {_FORM}")
    for number, (row0, row1, col0, col1) in enumerate(rectangles, 1):
        if not (0 <= row0 < row1 <= rows and 0 <= col0 < col1 <= columns):
            raise InputError(
                f"{path}: rectangle {number} is empty or outside the grid. "
                f"It needs 0 <= row0 < row1 <= {rows} and 0 <= col0 < col1 <= {columns}."
            )
    return Layout(rows, columns, np.array(rectangles, dtype=np.int64))


def _whole_numbers(values: Any, count: int) -> list[int]:
    if len(values) != count or not all(type(v) in (int, float) and v % 1 == 0 for v in values):
        raise ValueError(f"{json.dumps(values):.60} is not {count} whole numbers")
    return list(map(int, values))
