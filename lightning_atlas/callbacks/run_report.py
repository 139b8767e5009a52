"""A run's `summary.json` and `report.html`, under any Trainer."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.reporting.report import write_report
from lightning_atlas.reporting.summary import REPORT_NAME, read_summary, write_summary
from lightning_atlas.runs import python_settings
from lightning_atlas.runs.record import RunRecord, global_batch_size, numbers_in
from lightning_atlas.runs.resume import RUN_KEY

_CURVE_INTERVAL = 50  # Steps between points. Every step before the first is a point too.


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
        self._is_python_run = False
        self._callbacks: list[dict[str, Any]] | None = None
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
        if self._is_python_run:
            self.record.steps = checkpoint.get("global_step")
            self.record.inherit(checkpoint.get(RUN_KEY, {}))

    # The run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_skipped = stage == "predict" or getattr(trainer, "fast_dev_run", False)
        self._is_python_run = not (self.record.commands or is_skipped)
        if not self._is_python_run:
            return
        if self._callbacks is None:  # Describe them once, before they hold any results.
            others = [other for other in getattr(trainer, "callbacks", []) if other is not self]
            self._callbacks = list(map(python_settings.described, others))
        self.record = RunRecord(recipe=self.name or "")
        self._has_started = False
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

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
        self.record.steps = step = trainer.global_step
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
            if (
                self._is_python_run
            ):  # Lightning makes a new tensor for each metric that is logged again.
                new = {n: v for n, v in logged.items() if v is not self._logged_before.get(n)}
                self.record.add_scores(trainer, numbers_in(new))
        self._step_started = perf_counter()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """By now the other callbacks have drawn their last figures, wherever they are listed."""
        if not self._is_python_run:
            return
        self._start(trainer, None)  # Lightning skips the other hooks if there is nothing to do.
        weights = python_settings.weights_digest(trainer)
        if not trainer.is_global_zero:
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
        summary = self.write(trainer, self._folder, weights=weights, other_figures=sorted(others))
        print(*summary["notes"], f"Report: {self._folder / REPORT_NAME}", sep="\n")

    def _start(self, trainer: Trainer, loaders: object) -> None:
        """Once for each call, when its weights are loaded: inherit, then add its settings."""
        if not self._is_python_run or self._has_started:
            return
        self._has_started = True
        record, is_fit = self.record, trainer.state.fn == "fit"
        model = python_settings.of_model(trainer.lightning_module)
        is_new = is_fit and not trainer.global_step and not trainer.ckpt_path
        weights = None if is_new else python_settings.weights_digest(trainer)
        self._inherit(trainer, model, weights)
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
            for name in record.splits.pop("test", {}):
                for prefix in ("test/", "test_"):
                    record.metrics.pop(prefix + name, None)


def _figure_times(folder: Path) -> set[tuple[str, int]]:
    """Without a logger that numbers its folders, earlier runs leave their figures here."""
    return {(path.stem, path.stat().st_mtime_ns) for path in folder.glob("figures/[!.]*.png")}
