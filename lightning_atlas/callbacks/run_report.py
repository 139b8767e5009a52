"""A run's `summary.json` and `report.html`, under any Trainer."""

import re
import warnings
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lightning_atlas.errors import AtlasWarning
from lightning_atlas.reporting.report import write_report
from lightning_atlas.reporting.summary import REPORT_NAME, write_summary
from lightning_atlas.runs.python_run import PythonRun, weights_digest
from lightning_atlas.runs.python_settings import described, plain
from lightning_atlas.runs.record import RunRecord, global_batch_size, numbers_in
from lightning_atlas.runs.resume import RUN_KEY


class RunReport(Callback):
    """Writes `summary.json` and `report.html` into the Trainer's log folder.

    It writes when `fit`, `validate` or `test` ends, and prints the notes of the other callbacks.
    Calls that score the same weights add to one summary. See docs/reference/reports.md.

    Args:
        name: The run's label in `lightning-atlas report`. The default is the module's class.
        settings: Choices that the module, its optimizers and its data do not show, such as
            `{"pretrained_on": "imagenet"}`. Runs that differ in these never count as seeds of one.
    """

    def __init__(self, name: str | None = None, settings: dict[str, Any] | None = None) -> None:
        self.name, self.settings = name, settings
        self.record = RunRecord()
        self._run: PythonRun | None = None
        self._callbacks: list[dict[str, Any]] | None = None
        self._logged_before: dict[str, Any] = {}
        self._step_started = perf_counter()

    @classmethod
    def of_command(cls, record: RunRecord) -> "RunReport":
        """For the command line, which knows its settings, and calls `write` once it is all done."""
        report = cls()
        report.record = record
        return report

    def write(self, trainer: Trainer, folder: Path, **entries: Any) -> dict[str, Any]:
        """Write both files, and return the summary. Call it on the first process only."""
        summary = self.record.summary(trainer) | entries
        write_summary(summary, folder)
        write_report(folder)
        return summary

    # Checkpoints

    @property
    def state_key(self) -> str:
        return "RunRecord"  # Released checkpoints hold this key.

    def state_dict(self) -> dict[str, Any]:
        return self.record.budget()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.record.load_budget(state_dict)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.record.metrics |= numbers_in(trainer.callback_metrics)
        checkpoint[RUN_KEY] = self.record.saved()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._run:
            self.record.steps = checkpoint.get("global_step")
            self._run.checkpoint = checkpoint.get(RUN_KEY, {})

    # The run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run = None
        if self.record.commands or stage == "predict" or getattr(trainer, "fast_dev_run", False):
            return
        if self._callbacks is None:  # Describe them once, before they hold any results.
            callbacks = getattr(trainer, "callbacks", [])
            self._callbacks = [described(other) for other in callbacks if other is not self]
        self.record = RunRecord(recipe=self.name or "")
        self._run = PythonRun(trainer, self._callbacks)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run:
            self._run.describe_training(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, trainer.train_dataloader)
        self.record.global_batch_size = global_batch_size(trainer) or self.record.global_batch_size
        self._step_started = perf_counter()

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
        self.record.steps = trainer.global_step
        self.record.training_seconds += perf_counter() - self._step_started
        if self._run:
            self._run.add_training_step(self.record, trainer, outputs)
        self._step_started = perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.record.metrics |= numbers_in(trainer.callback_metrics)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._run and not trainer.sanity_checking:
            self._start(
                trainer, trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            )
            self._logged_before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            logged = trainer.callback_metrics
            self.record.metrics |= numbers_in(logged)
            if self._run:  # Lightning makes a new tensor for each metric that is logged again.
                new = {n: v for n, v in logged.items() if v is not self._logged_before.get(n)}
                self._run.add_scores(self.record, trainer, numbers_in(new))
        self._step_started = perf_counter()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """By now the other callbacks have drawn their last figures, wherever they are listed."""
        run = self._run
        if run is None:
            return
        self._start(trainer, None)  # Lightning skips the other hooks if there is nothing to do.
        weights = weights_digest(trainer)
        if not trainer.is_global_zero:
            return
        if run.earlier and not run.is_continued:
            message = (
                f"The summary and the report of another run in {run.folder} are being replaced. To "
                "keep them, give each run its own logger folder or default_root_dir."
            )
            warnings.warn(message, AtlasWarning, stacklevel=2)
        self.record.observed["settings"] = plain(self.settings)
        figures = run.figures_of_other_runs()
        summary = self.write(trainer, run.folder, weights=weights, other_figures=figures)
        printed = set(map(_without_numbers, run.earlier["notes"] if run.is_continued else ()))
        notes = [note for note in summary["notes"] if _without_numbers(note) not in printed]
        print(*notes, f"Report: {run.folder / REPORT_NAME}", sep="\n")

    def _start(self, trainer: Trainer, loaders: object) -> None:
        if self._run and not self._run.has_started:
            self.record = self._run.start(trainer, self.record, loaders)


def _without_numbers(note: str) -> str:
    """A note from `test` repeats one from `fit` even if its figures differ a little."""
    return re.sub(r"[\d.,]+", "", note)
