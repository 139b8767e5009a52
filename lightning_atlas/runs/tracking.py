"""What a run sends to loggers beyond its metrics."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger

from lightning_atlas.errors import InputError
from lightning_atlas.reporting.loggers import log_figure
from lightning_atlas.runs.wandb_account import require_installed
from lightning_atlas.runs.wandb_run import WandbRun


def check_loggers(loggers: Any) -> None:
    """Refuse a config whose logger needs a package that is not installed."""
    specs = loggers if isinstance(loggers, list) else [loggers]
    names = {spec.class_path.rpartition(".")[2] for spec in specs if isinstance(spec, Namespace)}
    if "WandbLogger" in names:
        require_installed("wandb")
    if "TensorBoardLogger" in names and not any(map(find_spec, ("tensorboard", "tensorboardX"))):
        raise InputError("TensorBoardLogger needs TensorBoard. Run: pip install tensorboard")


def tracking_callbacks(
    loggers: list[Logger], config: dict[str, Any], folder: Path, ckpt_path: str | None
) -> list[Callback]:
    """Called on every process before the Trainer is made. `ckpt_path` is what `fit` resumes."""
    wandb_loggers = [logger for logger in loggers if isinstance(logger, WandbLogger)]
    if len(wandb_loggers) > 1:
        raise InputError("trainer.logger lists WandbLogger twice. Keep one.")
    return [WandbRun(logger, config, folder, ckpt_path) for logger in wandb_loggers]


def finish_tracking(trainer: Trainer, summary: dict[str, Any], folder: Path) -> None:
    """Called on the first process, after the summary and the report are written."""
    for name in summary.get("report_figures", ()):  # Callbacks have logged their own figures.
        log_figure(trainer, folder / "figures" / f"{name}.png")
    for callback in getattr(trainer, "callbacks", []):
        if isinstance(callback, WandbRun):
            callback.complete(summary, folder, trainer.global_step)
