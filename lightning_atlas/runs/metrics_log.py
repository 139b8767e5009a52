"""`metrics.csv`, for runs that may be killed and resumed.

Lightning's CSVLogger deletes the file when a run comes back to its folder, holds rows back, and
rewrites the file in place when a column is added.
"""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_atlas.errors import InputError
from lightning_atlas.results import Row
from lightning_atlas.runs.resume import Origin
from lightning_atlas.storage import atomic_path, open_text, writing

METRICS_NAME = "metrics.csv"


class MetricsLog(Logger):
    """Appends each row as it is logged. Its folder is the Trainer's `log_dir`."""

    name = version = ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / METRICS_NAME
        self._columns: list[str] = []

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: `config.yaml` already has the hyperparameters."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {n: value.item() if hasattr(value, "item") else value for n, value in metrics.items()}
        row["step"] = step or 0
        if row.keys() <= set(self._columns):
            with writing(self.path), self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(row)
        else:
            self._replace_rows([*(read_rows(self.path) if self._columns else ()), row])

    def go_on_from(self, origin: Origin, log_every_n_steps: int) -> None:
        """Begin with those rows of the checkpoint's run that resuming will not log again."""
        has_rows = (origin.folder / "config.yaml").exists()
        steps, rows = origin.steps, []
        for row in read_rows(origin.folder / METRICS_NAME) if has_rows else ():
            done = int(row["step"]) + 1  # Lightning counts rows from 0.
            again = ("val/", "test/") if done == steps and origin.validation_is_pending else "test/"
            if done <= steps and not any(name.startswith(again) for name in row):
                rows.append(row)
        # Lightning logs a step after its checkpoint is saved, so the run may have ended in between.
        last = {name: v for name, v in origin.record.metrics.items() if name.startswith("train/")}
        is_logged = last and log_every_n_steps and steps % log_every_n_steps == 0
        if is_logged and not any(r["step"] == str(steps - 1) and r.keys() & last for r in rows):
            rows.append(last | {"epoch": origin.epoch, "step": steps - 1})
        self._replace_rows(rows)

    def _replace_rows(self, rows: list[Row]) -> None:
        columns = sorted({"step"}.union(*rows))
        with (
            atomic_path(self.path) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)
        self._columns = columns


def read_rows(path: Path) -> list[Row]:
    """The rows of the file, without their empty cells. A missing file has no rows."""
    if not path.is_file():
        return []
    with open_text(path) as file:
        whole_lines = file.read().rpartition("\n")[0]  # A full disk can cut off the last line.
    table = csv.DictReader(io.StringIO(whole_lines, newline=""))
    rows = [{name: cell for name, cell in cells.items() if name and cell} for cells in table]
    if not all(row.get("step", "").isdigit() for row in rows if row):
        raise InputError(
            f"{path} has been changed, and no longer has a step in each comma-separated row. "
            "Restore it, or move it away to go on without its rows."
        )
    return list(filter(None, rows))
