"""Sending figures, tables and the report to the loggers that can show them."""

from pathlib import Path
from typing import Any

import numpy as np
from lightning import Trainer
from PIL import Image

from lightning_atlas.reporting.tables import column_names
from lightning_atlas.runs.record import REPORT_NAME, RunRecord


def log_figure(trainer: Trainer, path: Path) -> None:
    """Log an image file as `figures/<its stem>`. Call it on the first process only."""
    key, step = f"figures/{path.stem}", trainer.global_step
    for logger in _loggers(trainer, "WandbLogger"):
        logger.log_image(key, [str(path)], step)
    for logger in _loggers(trainer, "TensorBoardLogger"):
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
        logger.experiment.add_image(key, pixels, step, dataformats="HWC")
        logger.experiment.flush()  # The last figures are drawn after Lightning's last flush.


def log_report(trainer: Trainer, record: RunRecord, folder: Path) -> None:
    """Give W&B the tables, the report and the run's facts. Call it on the first process only."""
    for logger in _loggers(trainer, "WandbLogger"):
        import wandb

        stored = record.stored()
        page = (folder / REPORT_NAME).read_text(encoding="utf-8")
        media: dict[str, Any] = {"report": wandb.Html(page, inject=False)}
        for name, rows in stored["tables"].items():
            columns: list[Any] = column_names(rows)
            cells = [[row.get(column) for column in columns] for row in rows]
            media[f"tables/{name}"] = wandb.Table(columns=columns, data=cells)
        logger.log_metrics(media, trainer.global_step)
        facts = ("command", "budget", "data", "notes", "warnings")
        logger.experiment.summary.update({name: stored[name] for name in facts})


def _loggers(trainer: Trainer, kind: str) -> list[Any]:
    """By name, because `pytorch_lightning` has its own copy of each class."""
    return [one for one in trainer.loggers if kind in (c.__name__ for c in type(one).__mro__)]
