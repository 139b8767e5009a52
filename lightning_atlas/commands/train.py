"""`fit`, `validate`, `test` and `predict`: LightningCLI, with one folder for each run."""

import inspect
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins import CheckpointIO

from lightning_atlas.callbacks import RunReport
from lightning_atlas.commands import budget, launch, pretrained_runs
from lightning_atlas.commands.constructor_errors import refusing_bad_arguments, refusing_huge_layers
from lightning_atlas.commands.parser import make_parser, parse_settings, settings_to_save
from lightning_atlas.commands.predict import predict
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.commands.progress import StepProgressBar
from lightning_atlas.commands.rehearsal import rehearse
from lightning_atlas.contracts import HasBudget
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.data.history.inventory import HISTORY_KEY
from lightning_atlas.errors import StorageError
from lightning_atlas.evaluation.shift.far_inputs import TrainingSample
from lightning_atlas.methods import Pretrained
from lightning_atlas.methods.base.checkpoint_record import require_same_batch
from lightning_atlas.methods.base.divergence import Diverged
from lightning_atlas.recipes.finding import CommandLine
from lightning_atlas.reporting.closing_table import closing_table
from lightning_atlas.reporting.summary import SUMMARY_NAME
from lightning_atlas.runs import slurm
from lightning_atlas.runs.checkpoints import LAST_CHECKPOINT, AtomicCheckpointIO, LatestCheckpoint
from lightning_atlas.runs.folder import RunFolder, new_name, resume_command, unfinished_folder
from lightning_atlas.runs.record import RunRecord
from lightning_atlas.runs.resume import Change, NewRate, Origin, changes_rate
from lightning_atlas.runs.signals import Stopped, StopSignals
from lightning_atlas.runs.tracking import check_loggers, finish_tracking, tracking_callbacks
from lightning_atlas.storage import load_tensors


def main(arguments: list[str]) -> int:
    signals = StopSignals()
    try:
        with signals.handling():
            set_up_process()
            TrainerCLI(arguments, signals).run()
    except Stopped as stop:
        return stop.exit_status
    except _AlreadyFinished as finished:
        print(finished)
    return 0


class _AlreadyFinished(Exception):
    """There is nothing left to do, and that is no error."""


class TrainerCLI(LightningCLI):
    """The constructor checks the settings and builds the objects. `run` runs the command."""

    def __init__(self, arguments: list[str], signals: StopSignals) -> None:
        self.typed = shlex.join(["lightning-atlas", *arguments])
        self.command_line = CommandLine.parse(arguments)
        self.command = arguments[0]
        self.signals = signals
        self.origin: Origin | None = None
        self.changes: list[Change] = []
        self.latest: LatestCheckpoint | None = None
        super().__init__(
            run=False,  # If LightningCLI ran the command, a checkpoint would silently beat flags.
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # Our methods store their own arguments.
        )

    # Settings

    def setup_parser(self, *_: Any, **__: Any) -> None:
        self.parser = make_parser(self.command)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = self.settings = parse_settings(parser, self.command_line)

    def before_instantiate_classes(self) -> None:
        check_loggers(self.settings.trainer.logger)
        if self.command == "fit":
            pretrained_runs.refuse_to_fit_frozen(self.settings)
        pretrained_runs.fit_images_to_model(self.settings, self.command_line)
        self.plain_settings = settings_to_save(self.parser, self.settings, self.command)
        identity = [self.command, self.plain_settings, self.settings.ckpt_path]
        self.name_suffix = slurm.name_suffix(identity)
        if self.command == "fit":
            self._go_on_after_requeue()
        if self.settings.ckpt_path is None:
            return
        self.origin = Origin.read(Path(self.settings.ckpt_path))
        if self.command == "fit":
            self.changes = self.origin.require_fit_can_resume(self.plain_settings)
        else:
            self.changes = self.origin.require_same_model(self.plain_settings)

    def _go_on_after_requeue(self) -> None:
        root = Path(self.settings.trainer.default_root_dir or ".").expanduser()
        name = self.settings.run_name
        folder = slurm.earlier_run(root, name, self.name_suffix, self.plain_settings)
        if folder is None:
            return
        if (folder / SUMMARY_NAME).exists():
            raise _AlreadyFinished(f"This job finished {folder} before it was requeued.")
        if (folder / LAST_CHECKPOINT).exists():
            print(f"This job was requeued, so it resumes {folder}.", file=sys.stderr)
            self.settings.ckpt_path = str(folder / LAST_CHECKPOINT)

    def instantiate_classes(self) -> None:
        self.config = budget.with_following_schedule(self.config, lambda: self.trainer)
        self.config = pretrained_runs.with_saved_start(self.config)
        with refusing_bad_arguments(), refusing_huge_layers(self.settings.model):
            super().instantiate_classes()
            if self.command != "predict":
                self._use_trained_columns()
                rehearse(self.trainer, self.model, self.datamodule, self.command == "fit")

    def _use_trained_columns(self) -> None:
        """Lightning builds the model for the data's channels before it restores the data."""
        if self.origin and isinstance(data := self.datamodule, SequenceDataModule):
            state = load_tensors(self.origin.path, mmap=True).get(type(data).__qualname__)
            if state:  # Splits are judged later, when the Trainer says which are scored.
                data.load_state_dict(state | {HISTORY_KEY: []})

    @property
    def resumed(self) -> Origin | None:
        return self.origin if self.command == "fit" else None

    # The Trainer

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        recipe = (self.origin and self.origin.recipe) or self.command_line.recipe
        self.record = RunRecord.of_command(
            recipe, self.typed, self.plain_settings, self.origin, self.changes
        )
        self.record.metrics = dict(self.resumed.metrics) if self.resumed else {}
        formats = [c.figure_format for c in _listed(given.callbacks) if isinstance(c, RunReport)]
        figure_format = self.settings.figure_format or next(iter(formats), None)
        self.report = RunReport.of_command(self.record, figure_format)
        self.folder = self._proposed_folder(given.default_root_dir or ".")
        if self.command != "predict":  # One process predicts, and it writes no folder.
            kwargs = launch.trainer_options(given) | kwargs
            self.folder = Path(launch.shared_name(str(self.folder), given))
        self.run_folder = RunFolder(self.folder, self.plain_settings, self.resumed)
        loggers = [logger for logger in _listed(given.logger) if isinstance(logger, Logger)]
        plugins = _listed(given.plugins)
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        self.requeue_signal = slurm.requeue_signal(plugins)
        if self.requeue_signal:  # Lightning leaves a signal alone once it has a handler.
            self.signals.stop_on(self.requeue_signal)
        if any(isinstance(logger, WandbLogger) for logger in loggers):
            kwargs["enable_autolog_hparams"] = False  # W&B gets the whole config instead.
        return super().instantiate_trainer(
            # Under SLURM, Lightning loads any hpc_ckpt file in this folder, so it is not shared.
            default_root_dir=str(self.folder),
            logger=[self.run_folder.metrics_log, *loggers],
            plugins=plugins,
            callbacks=self._callbacks(given, loggers),
            **kwargs,
        )

    def _proposed_folder(self, root: str) -> Path:
        name = self.settings.run_name
        has_same_data = not any(change.key.startswith("data") for change in self.changes)
        unfinished = self.resumed and unfinished_folder(self.resumed, str(root))
        if unfinished and has_same_data and not name:
            return unfinished
        return Path(root).expanduser() / (name or new_name(self.record.recipe) + self.name_suffix)

    def _callbacks(self, given: Any, loggers: list[Logger]) -> list[Any]:
        # Every run has a RunReport, and Lightning refuses a second.
        listed = [other for other in _listed(given.callbacks) if not isinstance(other, RunReport)]
        callbacks = [self.signals, *listed, self.report, self.run_folder]
        resumed_path = str(self.resumed.path) if self.resumed else None
        callbacks += tracking_callbacks(loggers, self.plain_settings, self.folder, resumed_path)
        callbacks.append(budget.EndOfBudget(validates=given.max_epochs is not None))
        if changes_rate(self.changes) or (self.resumed and budget.schedule_lengths(self.settings)):
            callbacks.append(NewRate())
        if self.command == "fit" or isinstance(self.model, Pretrained):  # It saves the weights.
            callbacks.append(TrainingSample())
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if given.enable_progress_bar is not False and not has_bar:
            callbacks.append(StepProgressBar())
        if given.enable_checkpointing is not False:
            every_n_steps = self.settings.checkpoint_every_n_steps
            self.latest = LatestCheckpoint(
                self.folder / LAST_CHECKPOINT, every_n_steps, self.signals
            )
            callbacks.append(self.latest)
        return callbacks

    # Commands

    def run(self) -> None:
        """Call the method that is named after the command. A failure leaves no empty folder."""
        names = inspect.signature(getattr(Trainer, self.command)).parameters
        arguments = {name: self.config_init[name] for name in names if name in self.config_init}
        new = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        try:
            getattr(self, self.command)(datamodule=self.datamodule, **arguments)
        except Exception:
            if new and self.trainer.is_global_zero:
                _remove_if_unused(*new)
            raise

    def fit(self, **kwargs: Any) -> None:
        trainer, resumed = self.trainer, self.resumed
        launch.warn_of_batch_norm(trainer, self.model, self.settings.trainer.sync_batchnorm)
        if resumed:
            require_same_batch(resumed.method, trainer, self.datamodule)
            saved_config = resumed.path.resolve().parent.parent / "config.yaml"
            uses_saved_config = saved_config in map(Path.resolve, self.command_line.configs())
            if uses_saved_config and trainer.is_global_zero:
                resumed.warn_of_stale_schedule(self.plain_settings)
        with self._running():
            trainer.fit(**kwargs)
            if resumed and trainer.global_step == resumed.steps:
                self._end_without_training(resumed)
            trainer.test(self.model, datamodule=self.datamodule, verbose=False)

    def _end_without_training(self, resumed: Origin) -> None:
        """Lightning skips all of `fit` when no step is left, even a validation that is due."""
        if resumed.validation_is_pending and resumed.steps == self.trainer.max_steps:
            self.trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
        if self.trainer.is_global_zero and self.latest and self.latest.saved_step is None:
            self.run_folder.adopt_checkpoint()

    def validate(self, verbose: bool, **kwargs: Any) -> None:
        with self._running():
            self.trainer.validate(verbose=False, **kwargs)
            self._save_pretrained()

    def test(self, verbose: bool, **kwargs: Any) -> None:
        with self._running():
            self.trainer.test(verbose=False, **kwargs)
            self._save_pretrained()

    def _save_pretrained(self) -> None:
        """No `fit` has saved these weights, and `predict` and `load_run` need them."""
        if self.latest and isinstance(self.model, Pretrained):
            self.record.training["is_final"] = True  # Reports would label them as of step 0.
            if isinstance(self.datamodule, PairDataModule):
                self.datamodule._record_training()  # The saved probes and basis have seen it.
            self.trainer.save_checkpoint(self.latest.path, weights_only=False)

    def predict(self, model: Any, datamodule: Any, ckpt_path: str | None, **_: Any) -> None:
        output = predict(self.trainer, model, datamodule, ckpt_path, Path(self.settings.output))
        if self.trainer.is_global_zero:
            print(f"Wrote {output}")

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Lock the run's folder. At the end, write the results or say how to resume."""
        is_first = self.trainer.is_global_zero
        with self.run_folder.claimed() if is_first else nullcontext():
            try:
                yield
                if is_first:
                    self._finish()
            except Stopped as stop:
                if is_first:
                    restart = f"There is no checkpoint to resume. Start again with: {self.typed}"
                    advice = self._how_to_resume() or restart
                    print(f"\nStopped by {stop}. {advice}", file=sys.stderr)
                    if stop.number == self.requeue_signal:
                        print(slurm.requeue(), file=sys.stderr)
                raise
            except (Diverged, StorageError) as error:
                if advice_to_resume := self._how_to_resume():
                    raise type(error)(f"{error}\n{advice_to_resume}") from error
                raise

    def _how_to_resume(self) -> str | None:
        if self.latest and self.latest.saved_step is not None:
            command = resume_command(self.latest.path)
            return f"Step {self.latest.saved_step} is saved. Resume with: {command}"
        if self.resumed:
            return f"Step {self.resumed.steps} is saved. Resume with: {self.typed}"
        return None

    def _finish(self) -> None:
        summary = self.report.write(self.trainer, self.folder)
        finish_tracking(self.trainer, summary, self.folder)
        if isinstance(self.datamodule, HasBudget):  # The data has shown its own warnings already.
            shown = self.datamodule.budget().get("split_warnings", ())
            summary["warnings"] = [text for text in summary["warnings"] if text not in shown]
        print(f"\n{closing_table(summary)}\nRun folder: {self.folder}")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _remove_if_unused(folder: Path, *new_parents: Path) -> None:
    """Remove a run's folder if it holds only the config, and then the parents made for it."""
    with suppress(OSError):
        if [path.name for path in folder.iterdir()] == ["config.yaml"]:
            (folder / "config.yaml").unlink()
    for path in (folder, *new_parents):
        with suppress(OSError):
            path.rmdir()
