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

_FORM = '{"grid_size": [rows, columns], "rectangles": [[row0, row1, col0, col1], ...]}'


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
    if not text.strip():
        raise InputError(f"{path} is empty. Write the layout as {_FORM}.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Write it as {_FORM}.") from error
    if not isinstance(content, dict) or not {"grid_size", "rectangles"} <= content.keys():
        raise InputError(f"{path} is not a layout. Write it as {_FORM}.")

    size, rectangles = content["grid_size"], content["rectangles"]
    if not _are_whole_numbers(size, 2) or not all(1 <= side <= MAX_SIDE for side in size):
        raise InputError(
            f"{path}: grid_size is {_shown(size)}. "
            f"Give [rows, columns], each a whole number from 1 to {MAX_SIDE}."
        )
    if not isinstance(rectangles, list) or not 1 <= len(rectangles) <= MAX_REGIONS:
        raise InputError(f"{path}: rectangles must be a list of 1 to {MAX_REGIONS:,} regions.")

    rows, columns = map(int, size)
    for number, rectangle in enumerate(rectangles, 1):
        if not _are_whole_numbers(rectangle, 4):
            raise InputError(
                f"{path}: rectangle {number} is {_shown(rectangle)}. "
                "Give four whole numbers, [row0, row1, col0, col1]."
            )
        row0, row1, col0, col1 = rectangle
        if not (0 <= row0 < row1 <= rows and 0 <= col0 < col1 <= columns):
            fault = "empty" if row0 >= row1 or col0 >= col1 else "outside the grid"
            raise InputError(
                f"{path}: rectangle {number}, {_shown(rectangle)}, is {fault}. "
                f"It needs 0 <= row0 < row1 <= {rows} and 0 <= col0 < col1 <= {columns}."
            )
    return Layout(rows, columns, np.array(rectangles, dtype=np.int64))


def _are_whole_numbers(values: Any, count: int) -> bool:
    if not isinstance(values, list) or len(values) != count:
        return False
    return all(type(value) in (int, float) and value % 1 == 0 for value in values)


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
