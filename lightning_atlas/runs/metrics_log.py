"""`metrics.csv`, for runs that may be killed and resumed.

Lightning's CSVLogger deletes the file when a run comes back to its folder, holds rows back, and
rewrites the file in place when a column is added.
"""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_atlas.reporting.metrics_file import METRICS_NAME, Row, read_rows
from lightning_atlas.storage import atomic_path, writing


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
            self.replace_rows([*(read_rows(self.path) if self._columns else ()), row])

    def replace_rows(self, rows: list[Row]) -> None:
        columns = sorted({"step"}.union(*rows))
        with (
            atomic_path(self.path) as temporary,
            temporary.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)
        self._columns = columns


def rows_until(rows: Iterable[Row], steps: int, validation_is_pending: bool) -> list[Row]:
    """The rows that a run which resumes after `steps` steps will not log again."""
    kept = []
    for row in rows:
        done = int(row["step"]) + 1  # Lightning counts rows from 0.
        logged_again = ("val/", "test/") if done == steps and validation_is_pending else ("test/",)
        if done <= steps and not any(name.startswith(logged_again) for name in row):
            kept.append(row)
    return kept
