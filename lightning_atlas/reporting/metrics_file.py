"""Reading `metrics.csv`, which a killed run or a spreadsheet may have left untidy."""

import csv
import io
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

from lightning_atlas.errors import InputError
from lightning_atlas.storage import open_text

METRICS_NAME = "metrics.csv"
Row = dict[str, Any]
History = dict[str, dict[int, float]]


def read_rows(path: Path, skip_damaged: bool = False) -> list[Row]:
    """The rows of the file, without their empty cells. A missing file has no rows."""
    try:
        with open_text(path) as file:
            text = file.read()
    except FileNotFoundError:
        return []
    whole_lines = text[: text.rfind("\n") + 1]  # A full disk can cut off the last line.
    rows = []
    for cells in csv.DictReader(io.StringIO(whole_lines, newline="")):
        row = {name: cell for name, cell in cells.items() if name and cell}
        has_step, is_ragged = row.get("step", "").isdigit(), None in (*cells, *cells.values())
        if has_step and not (is_ragged and skip_damaged):
            rows.append(row)
        elif row and not skip_damaged:
            raise InputError(
                f"{path} has been changed, and no longer has a step in each comma-separated row. "
                "Restore it, or move it away to go on without its rows."
            )
    return rows


def read_history(path: Path) -> History:
    """Each metric by the number of steps taken. A step that a resumed run repeated counts once."""
    history: History = {}
    with suppress(OSError, csv.Error):  # A report without curves is better than none.
        for row in read_rows(path, skip_damaged=True):
            step = int(row.pop("step")) + 1  # Lightning counts from 0.
            for name, cell in row.items():
                with suppress(ValueError):
                    if isfinite(float(cell)):
                        history.setdefault(name, {})[step] = float(cell)
    return {name: dict(sorted(curve.items())) for name, curve in history.items()}
