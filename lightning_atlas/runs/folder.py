"""A run's folder: which one it is, who may write to it, and what a resumed run keeps there."""

import shlex
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from lightning import Callback, LightningModule, Trainer

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.reporting.metrics_file import METRICS_NAME, read_rows
from lightning_atlas.reporting.summary import REPORT_NAME, SUMMARY_NAME
from lightning_atlas.runs.checkpoints import LAST_CHECKPOINT
from lightning_atlas.runs.metrics_log import MetricsLog, rows_until
from lightning_atlas.runs.resume import Origin
from lightning_atlas.storage import atomic_path, occupied, writing


def new_name(recipe: str) -> str:
    return f"{recipe}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def unfinished_folder(origin: Origin, root: str) -> Path | None:
    """The folder of the run that stopped at this checkpoint, unless `root` asks for another."""
    folder = _folder_of(origin.path)
    if not _is_last_checkpoint(origin.path, folder) or (folder / SUMMARY_NAME).exists():
        return None
    is_unchanged = root == origin.settings.get("trainer", {}).get("default_root_dir")
    is_inside = Path(root).expanduser().resolve() == folder.resolve().parent
    return folder if is_unchanged or is_inside else None


def resume_command(checkpoint: Path) -> str:
    return shlex.join(["lightning-atlas", "fit", "--ckpt_path", str(checkpoint)])


class RunFolder(Callback):
    """Writes a run's config. An earlier run's files change only once its checkpoint has loaded.

    Args:
        origin: The checkpoint that `fit` resumes from.
    """

    def __init__(self, path: Path, settings: dict[str, Any], origin: Origin | None) -> None:
        self.path = path
        self.settings = settings
        self.origin = origin
        self.metrics_log = MetricsLog(path)

    @property
    def resumes_in_place(self) -> bool:
        return self.origin is not None and _is_last_checkpoint(self.origin.path, self.path)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other runs. Call it on the first process only."""
        self._refuse_to_overwrite()
        with occupied(self.path, cure="Stop it, or choose another --run_name."):
            self._refuse_to_overwrite()  # The run that held the lock may have just ended.
            if not self.resumes_in_place:
                with writing(self.path):  # A start that saved no checkpoint may have left rows.
                    self.metrics_log.path.unlink(missing_ok=True)
                self._write_config()
            yield

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.origin is None or not trainer.is_global_zero:
            return
        interval = getattr(trainer, "log_every_n_steps", 0)
        self.metrics_log.replace_rows(_earlier_rows(self.origin, interval))
        if self.resumes_in_place:
            self._reopen()
            self._write_config()

    def adopt_checkpoint(self) -> None:
        """Copy the resumed checkpoint here, for a run that had no step left and so saved none."""
        if self.origin is not None and not self.resumes_in_place:
            with atomic_path(self.path / LAST_CHECKPOINT) as temporary:
                shutil.copyfile(self.origin.path, temporary)

    def _refuse_to_overwrite(self) -> None:
        if self.resumes_in_place:
            return
        if (self.path / SUMMARY_NAME).exists():
            raise InputError(f"{self.path} holds a finished run. Choose another --run_name.")
        if (last := self.path / LAST_CHECKPOINT).exists():
            raise InputError(
                f"{self.path} holds an unfinished run. Choose another --run_name, or resume it "
                f"with: {resume_command(last)}"
            )

    def _reopen(self) -> None:
        """Delete the summary and the report: they describe weights that are about to change."""
        if (self.path / SUMMARY_NAME).exists():
            message = (
                f"{self.path} was finished, and its results are being replaced. Leave out "
                "--run_name to go on in a new folder."
            )
            warnings.warn(message, AtlasWarning, stacklevel=2)
            with writing(self.path):
                for name in (SUMMARY_NAME, REPORT_NAME):
                    (self.path / name).unlink(missing_ok=True)

    def _write_config(self) -> None:
        with atomic_path(self.path / "config.yaml") as temporary:
            text = yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True)
            temporary.write_text(text, encoding="utf-8")


def _earlier_rows(origin: Origin, log_every_n_steps: int) -> list[dict[str, Any]]:
    folder = _folder_of(origin.path)
    rows = read_rows(folder / METRICS_NAME) if (folder / "config.yaml").exists() else []
    rows = rows_until(rows, origin.steps, origin.validation_is_pending)
    # Lightning logs a step after its checkpoint is saved, so the run may have ended in between.
    last = {name: value for name, value in origin.metrics.items() if name.startswith("train/")}
    is_logged = last and log_every_n_steps and origin.steps % log_every_n_steps == 0
    step = str(origin.steps - 1)
    if is_logged and not any(row["step"] == step and row.keys() & last for row in rows):
        rows.append(last | {"epoch": origin.epoch, "step": step})
    return rows


def _folder_of(checkpoint: Path) -> Path:
    return (checkpoint if len(checkpoint.parts) > 2 else checkpoint.absolute()).parent.parent


def _is_last_checkpoint(checkpoint: Path, folder: Path) -> bool:
    return checkpoint.resolve() == (folder / LAST_CHECKPOINT).resolve()
