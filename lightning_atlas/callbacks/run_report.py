"""A run's record, closing table and report, under any Trainer."""

import os
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from time import perf_counter
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar

from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import is_ours
from lightning_atlas.errors import InputError, StorageError, require_choice, show
from lightning_atlas.evaluation.digests import weights_digest
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.plain_values import without_numpy
from lightning_atlas.recipes.overrides import overrides_of
from lightning_atlas.reporting.closing_table import closing_table
from lightning_atlas.reporting.loggers import log_figure, log_report
from lightning_atlas.reporting.report import write_plain_report, write_report
from lightning_atlas.reporting.style import FIGURE_FORMATS
from lightning_atlas.runs import observed, recording
from lightning_atlas.runs.folder import (
    begin_call,
    end_call,
    folder_of_weights,
    folders_nearby,
    results_folder,
)
from lightning_atlas.runs.provenance import Training
from lightning_atlas.runs.record import REPORT_NAME, RUN_KEY, Budget, RunRecord
from lightning_atlas.runs.record_files import load_record, record_in, save_record
from lightning_atlas.runs.resume import Change, Origin
from lightning_atlas.starts import Start, start_in, start_of, written_start


class RunReport(Callback):
    """Prints the closing table, and writes `summary.json` and `report.html`, after each call.

    They go into the Trainer's log folder. A `test` of the weights and data of the `fit` before it
    adds to that report. Any call that would replace results, or add to other `figures/`, gets a new
    folder in there, such as `test_2`. The attribute `folder` says where the latest went.

    Args:
        name: The run's label in `lightning-atlas report`. The default is the module's class.
            Runs with different names never count as seeds of one.
        settings: Choices that the module, its optimizers and its data do not show, such as
            `{"pretrained_on": "imagenet"}`. Runs that differ in these never count as seeds of one.
        figure_format: "pdf" or "svg" saves every figure of the run in that format too, beside its
            PNG in `figures/`.
    """

    tests_afterwards = False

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
        self.folder: Path | None = None
        self._is_of_command = self._has_started = self._has_trained = False
        self._loaded: RunRecord | None = None
        self._fitted: int | None = None
        self._described: dict[int, tuple[Callback, dict[str, Any]]] = {}
        self._counted_until = perf_counter()

    def follow_command(
        self, command: str, config: dict[str, Any], origin: Origin | None, changes: list[Change]
    ) -> None:
        """For the command line, which knows its settings, and calls `finish` once it is all done.

        `changes` are how `config` differs from that of `origin`, the checkpoint to load.
        """
        self._is_of_command, self.tests_afterwards = True, command.split()[1] == "fit"
        record = deepcopy(origin.record) if origin else RunRecord(budget=Budget(steps=0))
        record.carry_on(trains=self.tests_afterwards)
        record.commands.append(command)
        record.config, record.overrides = config, overrides_of(record.commands)
        if origin and changes:
            record.run_notes.append(f"After step {origin.steps}: {'; '.join(map(str, changes))}.")
        self.record = record

    def finish(self, trainer: Trainer) -> None:
        """Write, log and print the results. Call it on the first process only."""
        record, folder, drawn = self.record, results_folder(trainer), []
        self.folder = folder
        try:
            drawn = write_report(record, folder, self.figure_format)
        except Exception as error:  # Whatever went wrong, the scores must be saved.
            message = f"{REPORT_NAME} has only the scores, because drawing it failed: {error!r}"
            record.run_warnings.append(message)
            with suppress(OSError, StorageError):
                write_plain_report(record, folder)
        save_record(record, folder)  # Last, since it marks the run as finished.
        for name in drawn:  # Measurements have logged their own figures.
            log_figure(trainer, folder / "figures" / f"{name}.png")
        log_report(trainer, record, folder)
        for bar in callbacks_of(trainer, RichProgressBar):  # While live, it breaks long lines.
            bar.teardown(trainer, trainer.lightning_module, "")
        show("", closing_table(record, folder / REPORT_NAME))

    # Checkpoints

    @property
    def state_key(self) -> str:
        return "RunRecord"  # Lightning warns of a checkpoint's key that no callback has.

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self.record.config:
            return
        if self._has_trained and trainer.state.fn == "fit" and not trainer.state.finished:
            recording.add_findings(self.record, trainer)
            self._count_step(trainer)  # A callback that is listed earlier may be saving.
            self._count_seconds()
            self.record.training.is_final = recording.saves_result(trainer)
        checkpoint[RUN_KEY] = self.record.stored() | {"config": self.record.config}  # Keeps inf.
        checkpoint.update(without_numpy(checkpoint))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._loaded = record_in(checkpoint, Path(trainer.ckpt_path or ""))

    # One call of the Trainer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        begin_call(trainer)
        is_trial = getattr(trainer, "fast_dev_run", False) and not self._is_of_command
        self._is_skipped = stage == "predict" or is_trial
        self._has_started = self._has_trained = False
        self._loaded = None
        self._counted_until = self._counted_until if self._is_of_command else perf_counter()
        # Describe a user's callback once, before it holds any results. Ours show only arguments.
        known = {key: pair for key, pair in self._described.items() if not is_ours(type(pair[0]))}
        self._described = {
            id(other): known.get(id(other)) or (other, observed.described(other))
            for other in callbacks_of(trainer, Callback)
            if other is not self
        }

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training_config = {} if self._is_of_command else observed.of_training(trainer)
        if trainer.is_global_zero and (notes := recording.notes_of(pl_module)):
            show(*notes)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start(trainer, trainer.train_dataloader)
        budget = self.record.budget
        budget.global_batch_size = recording.global_batch_size(trainer) or budget.global_batch_size
        self._step_started = perf_counter()

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._has_started and not self._has_trained:
            self._has_trained = True
            self.record.training.begin(deepcopy(self.record.scored_on), self.record.seed)

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, *__: Any) -> None:
        if self._has_trained:
            self._count_step(trainer)
            budget, seconds = self.record.budget, perf_counter() - self._step_started
            budget.training_seconds = (budget.training_seconds or 0) + seconds
            recording.add_losses(self.record, trainer, outputs)
            self._step_started = perf_counter()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            self._start(trainer, trainer.train_dataloader if trainer.state.fn == "fit" else loaders)
            self._logged_before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_started and not trainer.sanity_checking:
            recording.add_scores(self.record, trainer, self._logged_before)
            # A command that resumes at its last step makes up that validation in a call of its own.
            if not trainer.testing and (trainer.state.fn == "fit" or self.tests_afterwards):
                recording.add_validation_points(self.record, trainer.global_step)
        self._step_started = perf_counter()

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """By now the other callbacks have drawn their last figures, wherever they are listed."""
        if self._is_skipped or (stage == "fit" and not trainer.global_step):  # As the Tuner's is.
            return
        self._start(trainer, None)  # Lightning skips the other hooks if there is nothing to do.
        record = self.record
        recording.add_findings(record, trainer)
        recording.warn_of_missing_metrics(record, trainer)
        if stage == "fit":  # After another call, the data may no longer be as it was scored.
            recording.add_facts(record, trainer)
            record.training.is_final = True
            recording.note_last_validation(record, trainer.global_step)
        record.weights = weights_digest(pl_module)[:16]
        self._count_seconds()
        if path := recording.file_of_weights(trainer):
            folder, path = results_folder(trainer).resolve(), path.resolve()
            is_near = folder.parent in path.parents  # Then the two are likely to be moved together.
            record.checkpoint = Path(os.path.relpath(path, folder) if is_near else path).as_posix()
        if trainer.is_global_zero and not self._is_of_command:
            self.finish(trainer)
        end_call(trainer)

    def _count_step(self, trainer: Trainer) -> None:
        steps = trainer.global_step - self.record.training.first_step
        self.record.budget.steps = self.record.training.stages[-1].until_step = steps

    def _count_seconds(self) -> None:
        since, self._counted_until = self._counted_until, perf_counter()
        self.record.budget.seconds += self._counted_until - since

    def _start(self, trainer: Trainer, loaders: object) -> None:
        """Once for each call, when its weights are loaded: inherit, then add what is new."""
        if self._is_skipped or self._has_started:
            return
        self._has_started, is_fit = True, trainer.state.fn == "fit"
        if not self._is_of_command:
            self.record = self._record_so_far(trainer)
            self.record.config = self._observed_config(trainer, loaders)
        record, seed = self.record, self.record.config.get("seed_everything")
        record.recipe = self.name or type(trainer.lightning_module).__name__
        record.scored_on = observed.stage_of(record.config, datamodule_of(trainer))
        measured = (getattr(other, "loaders", None) for other, _ in self._described.values())
        record.scored_on.arrays = observed.arrays_in(datamodule_of(trainer), loaders, *measured)
        results_folder(trainer)  # Choose it now, by the weights that the call starts from.
        if type(seed) is int and not (
            is_fit and record.training.stages and record.seed is not None
        ):
            record.seed = seed
        if is_fit:
            fitted, self._fitted = self._fitted, id(trainer.lightning_module)
            if fitted not in (None, self._fitted) and not record.training.stages:
                record.training.first_step = trainer.global_step
            record.budget.steps = trainer.global_step - record.training.first_step
        elif recording.scores_best(trainer):
            record.training.is_final = True
        recording.add_facts(record, trainer)

    def _record_so_far(self, trainer: Trainer) -> RunRecord:
        """It comes from files: `ddp_spawn` uses new processes, and a new Trainer may test."""
        is_fit, record = trainer.state.fn == "fit", self._loaded
        if is_fit and not trainer.global_step:
            return RunRecord(training=Training(after_fit=_earlier_fit(trainer)))
        with suppress(InputError):  # No summary is there.
            return load_record(results_folder(trainer))
        if not (record and record.config):
            with suppress(InputError):
                record = _record_of_fit(trainer) or record
        record = record or RunRecord()
        record.carry_on(trains=is_fit)
        record.commands = []  # They no longer give these results.
        return record

    def _observed_config(self, trainer: Trainer, loaders: object) -> dict[str, Any]:
        config = {"model": observed.of_model(trainer.lightning_module), "trainer": {}}
        config = deepcopy(self._training_config) if trainer.state.fn == "fit" else config
        config["trainer"]["callbacks"] = [words for _, words in self._described.values()]
        seed, data = os.environ.get("PL_GLOBAL_SEED"), datamodule_of(trainer)
        return (config | observed.of_data(data)) | {
            "seed_everything": seed and int(seed),
            "loaders": observed.digest(observed.plain(loaders)),
            "settings": observed.plain(self.settings),
            "name": self.name,
        }


def _start_of_weights(trainer: Trainer, digest: str) -> Start | None:
    """They may come from a file or a spawned process."""
    if (start := start_of(trainer.lightning_module)) and digest in start.led_to:
        return start
    return start_in(written_start(digest, folders_nearby(trainer)))


def _earlier_fit(trainer: Trainer) -> str | None:
    """A name for the fit that made the module's weights. The seeds of one experiment share it."""
    digest = weights_digest(trainer.lightning_module)
    if not (start := _start_of_weights(trainer, digest)):
        return None
    is_reset = digest == start.led_to[0]  # As for the next fold, which starts like the last.
    if start.folder:
        with suppress(InputError):  # No summary is there.
            training = load_record(Path(start.folder)).training
            settings = [stage.settings | {"data.seed": ""} for stage in training.stages]
            name = observed.digest([settings, training.after_fit])
            return training.after_fit if is_reset else name
    return None if is_reset else "unrecorded"


def _record_of_fit(trainer: Trainer) -> RunRecord | None:
    """Another Trainer or process may have made the weights, and logged in another folder."""
    digest, own_folder = weights_digest(trainer.lightning_module), folder_of_weights(trainer)
    folder: Path | str | None = own_folder
    if not folder:
        start = _start_of_weights(trainer, digest) or start_of(trainer.lightning_module)
        folder = start.folder if start else None
    if not folder:
        return None
    record = load_record(Path(folder))
    if not record.training.stages or record.weights != digest[:16]:
        return None
    if not own_folder and record.scored_on.other_data(observed.data_stage(trainer)):
        return None  # It would rename the scores of a new task.
    record.checkpoint = record.checkpoint and str(Path(folder).absolute() / record.checkpoint)
    return record
