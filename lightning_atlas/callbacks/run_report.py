"""A run's `summary.json` and `report.html`, under any Trainer."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lightning_atlas import compat
from lightning_atlas.errors import AtlasWarning, InputError, StorageError, require_choice, show
from lightning_atlas.reporting.provenance import other_data
from lightning_atlas.reporting.report import write_plain_report, write_report
from lightning_atlas.reporting.style import FIGURE_FORMATS
from lightning_atlas.reporting.summary import REPORT_NAME, as_stored, read_summary, write_summary
from lightning_atlas.runs import python_settings
from lightning_atlas.runs.record import (
    RunRecord,
    data_fingerprint,
    global_batch_size,
    is_end_of_training,
    numbers_in,
)
from lightning_atlas.runs.resume import RUN_KEY
from lightning_atlas.runs.training_history import unknown_training

_CURVE_INTERVAL = 50  # Steps between points. Every step before the first is a point too.


class RunReport(Callback):
    """Writes `summary.json` and `report.html` into the Trainer's log folder.

    It writes when `fit`, `validate` or `test` ends, and prints the notes of the other callbacks.
    Calls that score the same weights add to one summary. See docs/reference/reports.md.

    Args:
        name: The run's label in `lightning-atlas report`. The default is the module's class.
        settings: Choices that the module, its optimizers and its data do not show, such as
            `{"pretrained_on": "imagenet"}`. Runs that differ in these never count as seeds of one.
        figure_format: "pdf" or "svg" saves every figure of the run in that format too, beside its
            PNG in `figures/`.
    """

    def __init__(
        self,
        name: str | None = None,
        settings: dict[str, Any] | None = None,
        figure_format: str | None = None,
    ) -> None:
        if figure_format is not None:
            require_choice("figure_format", figure_format, FIGURE_FORMATS)
        self.name, self.settings, self.figure_format = name, settings, figure_format
        self.record = RunRecord()
        self._is_python_run = self._is_skipped = self._has_trained = False
        self._callbacks: list[dict[str, Any]] | None = None
        self._step_started = perf_counter()

    @classmethod
    def of_command(cls, record: RunRecord, figure_format: str | None = None) -> "RunReport":
        """For the command line, which knows its settings, and calls `write` once it is all done."""
        report = cls(figure_format=figure_format)
        report.record = record
        return report

    def write(self, trainer: Trainer, folder: Path, **entries: Any) -> dict[str, Any]:
        """Write both files, and return the summary. Call it on the first process only."""
        summary = as_stored(self.record.summary(trainer) | entries)
        try:
            summary["report_figures"] = write_report(folder, summary, self.figure_format)
        except Exception as error:  # Whatever went wrong, the scores must be saved.
            message = f"{REPORT_NAME} has only the scores, because drawing it failed: {error!r}"
            summary["warnings"].append(message)
            with suppress(OSError, StorageError):
                write_plain_report(folder, summary)
            write_summary(summary, folder)
            warnings.warn(message, AtlasWarning, stacklevel=2)
        else:
            write_summary(summary, folder)  # Last, since it marks the run as finished.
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
        if self._has_trained and trainer.state.fn == "fit" and not trainer.state.finished:
            # From Python, the one checkpoint that a validation score chooses is a run's result.
            keeps_best = self._is_python_run and any(
                getattr(saver, "monitor", None) and getattr(saver, "save_top_k", None) == 1
                for saver in trainer.checkpoint_callbacks
            )
            self._count_step(trainer)  # A callback that is listed earlier may be saving.
            self.record.training["is_final"] = keeps_best or is_end_of_training(trainer)
        checkpoint[RUN_KEY] = self.record.saved()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_python_run:
            self.record.steps = checkpoint.get("global_step")
            self.record.training = unknown_training(self.record.steps)
            self.record.inherit(checkpoint.get(RUN_KEY, {}))
        else:
            self.record.load_training(checkpoint.get(RUN_KEY, {}))

    # The run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_skipped = stage == "predict" or getattr(trainer, "fast_dev_run", False)
        self._is_python_run = not (self.record.commands or self._is_skipped)
        self._has_started = self._has_trained = False
        if not self._is_python_run:
            return
        if self._callbacks is None:  # Describe them once, before they hold any results.
            others = [other for other in getattr(trainer, "callbacks", []) if other is not self]
            self._callbacks = list(map(python_settings.described, others))
        self.record = RunRecord(recipe=self.name or "")
        self._folder = Path(trainer.log_dir or trainer.default_root_dir)  # Every process must ask.
        self._old_figures = _figure_times(self._folder)
        self._earlier: dict[str, Any] = {}  # The summary that the folder holds.
        with suppress(InputError):
            self._earlier = read_summary(self._folder)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_python_run:  # Before training, or a checkpoint, has changed the optimizers.
            self._training_settings = python_settings.of_training(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, trainer.train_dataloader)
        self.record.global_batch_size = global_batch_size(trainer) or self.record.global_batch_size
        self._step_started = perf_counter()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if not (self._has_trained or self._is_skipped):
            self._has_trained = True
            self.record.begin_stage()

    def _count_step(self, trainer: Trainer) -> int:
        self.record.steps = trainer.global_step
        if self._has_trained:
            self.record.training["stages"][-1]["until_step"] = trainer.global_step
        return trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
        step = self._count_step(trainer)
        self.record.training_seconds += perf_counter() - self._step_started
        if self._is_python_run and (step < _CURVE_INTERVAL or step % _CURVE_INTERVAL == 0):
            self.record.add_losses(trainer, outputs)
        self._step_started = perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.record.metrics |= numbers_in(trainer.callback_metrics)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            self._start(trainer, loaders)
            self._logged_before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            logged = trainer.callback_metrics
            self.record.metrics |= numbers_in(logged)
            self.record.add_errors(trainer)
            if self._is_python_run:
                # Lightning makes a new tensor for each metric that is logged again.
                new = {n: v for n, v in logged.items() if v is not self._logged_before.get(n)}
                self.record.add_scores(trainer, numbers_in(new))
        self._step_started = perf_counter()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """By now the other callbacks have drawn their last figures, wherever they are listed."""
        if self._is_skipped:
            return
        self._start(trainer, None)  # Lightning skips the other hooks if there is nothing to do.
        self.record.training["is_final"] |= stage == "fit"
        self.record.weights = python_settings.weights_digest(trainer)
        if not (self._is_python_run and trainer.is_global_zero):
            return
        others = {name for name, _ in self._old_figures & _figure_times(self._folder)}
        if self._is_continued:
            others &= set(self._earlier.get("other_figures", ()))
        elif self._earlier:
            message = (
                f"The summary and the report of another run in {self._folder} are being replaced. "
                "To keep them, give each run its own logger folder or default_root_dir."
            )
            warnings.warn(message, AtlasWarning, stacklevel=2)
        summary = self.write(trainer, self._folder, other_figures=sorted(others))
        show(*summary["notes"], f"Report: {self._folder / REPORT_NAME}")

    def _start(self, trainer: Trainer, loaders: object) -> None:
        """Once for each call, when its weights are loaded: inherit, then add its settings."""
        if self._is_skipped or self._has_started:
            return
        self._has_started = True
        if not self._is_python_run:
            self.record.scored_on["fingerprint"] = data_fingerprint(trainer)
            return
        record, is_fit = self.record, trainer.state.fn == "fit"
        model = python_settings.of_model(trainer.lightning_module)
        is_new = is_fit and not trainer.global_step and not trainer.ckpt_path
        weights = None if is_new else python_settings.weights_digest(trainer)
        self._inherit(trainer, model, weights)
        self._choose_data(trainer)
        if is_fit:
            record.steps = trainer.global_step
            record.observed |= self._training_settings
        observed = record.observed
        observed.setdefault("model", model)
        if (data := getattr(trainer, "datamodule", None)) is not None:
            observed.setdefault("data", python_settings.of_data(data))
        stage = "train" if is_fit else trainer.state.fn.value  # type: ignore[union-attr]
        observed[f"{stage}_loader"] = python_settings.digest(python_settings.plain(loaders))
        observed.setdefault("trainer", {})["callbacks"] = self._callbacks
        observed["settings"] = python_settings.plain(self.settings)
        if record.steps is None or "train_loader" not in observed:
            observed["weights"] = weights  # Never pool weights whose training is unknown.

    def _choose_data(self, trainer: Trainer) -> None:
        """A summary describes one data set, so scores that were inherited from another must go."""
        record = self.record
        data = python_settings.stage_of(getattr(trainer, "datamodule", None))
        data["fingerprint"] = data_fingerprint(trainer)
        # Plain loaders have no name that would tell them from the earlier data.
        are_named = "DataLoader" not in (data["data"], record.scored_on.get("data", "DataLoader"))
        if are_named and other_data(record.scored_on, data):
            self._is_continued = False
            record.drop_scores("val")
            record.drop_scores("test")
        record.scored_on = data
        if compat.leftover_datamodule(trainer) is not None:
            record.notes.append(
                f"The module's own scores are from the loaders given to the last call, not from "
                f"the {data['data']} that the Trainer kept from an earlier one."
            )

    def _inherit(self, trainer: Trainer, model: dict[str, Any], weights: str | None) -> None:
        """Go on from the summary in the folder, if it is of this run.

        Memory would not do: `ddp_spawn` uses new processes, and a new Trainer may run the test.
        """
        record, earlier = self.record, self._earlier
        has_same_weights = weights is not None and weights == earlier.get("weights")
        earlier_model = earlier.get("observed", {}).get("model", {})
        has_same_model = all(earlier_model.get(k) == model[k] for k in ("class_path", "layers"))
        self._is_continued = has_same_weights or bool(trainer.ckpt_path and has_same_model)
        if has_same_weights:
            record.inherit(earlier)
            record.load_budget(earlier["budget"])
            record.started -= earlier["budget"]["seconds"]
        elif self._is_continued and record.steps is None:  # The checkpoint holds only weights.
            record.inherit(earlier)
            record.notes.append(
                f"{trainer.ckpt_path} does not record its training. Earlier metrics in this folder "
                "are kept, and may be of other weights."
            )
        elif not trainer.ckpt_path and "PL_GLOBAL_SEED" in os.environ:
            record.seed = int(os.environ["PL_GLOBAL_SEED"])
        if trainer.state.fn == "fit" or not has_same_weights:  # The test's scores are out of date.
            record.drop_scores("test")


def _figure_times(folder: Path) -> set[tuple[str, int]]:
    """Without a logger that numbers its folders, earlier runs leave their figures here."""
    return {(path.stem, path.stat().st_mtime_ns) for path in folder.glob("figures/[!.]*.png")}
