"""`fit`, `validate`, `test` and `predict`: LightningCLI, with one folder for each run."""

import inspect
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.plugins import CheckpointIO

from lightning_atlas.callbacks import RunReport
from lightning_atlas.commands import budget, launch, pretrained_runs
from lightning_atlas.commands.parser import make_parser, parse_settings, settings_to_save
from lightning_atlas.commands.predict import predict
from lightning_atlas.commands.process import set_up_process
from lightning_atlas.commands.progress import StepProgressBar
from lightning_atlas.commands.refusals import explaining_constructors, refusing_huge_layers
from lightning_atlas.data.base import PairDataModule
from lightning_atlas.errors import InputError, StorageError, as_command, warn
from lightning_atlas.gpu import FastPath
from lightning_atlas.gpu.sync_batchnorm import keep_activations
from lightning_atlas.methods import Pretrained
from lightning_atlas.methods.base.checkpoint_record import require_same_batch
from lightning_atlas.methods.base.divergence import Diverged
from lightning_atlas.recipes.command_line import read_options
from lightning_atlas.runs import slurm
from lightning_atlas.runs.checkpoints import LAST_CHECKPOINT, AtomicCheckpointIO, LatestCheckpoint
from lightning_atlas.runs.far_inputs import TrainingSample
from lightning_atlas.runs.folder import RunFolder, new_name, resume_command, unfinished_folder
from lightning_atlas.runs.record import SUMMARY_NAME
from lightning_atlas.runs.restoring import restore_data
from lightning_atlas.runs.resume import Change, NewRate, Origin, changes_rate
from lightning_atlas.runs.signals import Stopped, StopSignals
from lightning_atlas.runs.wandb_run import WandbRun
from lightning_atlas.storage import load_tensors


def main(arguments: list[str]) -> int:
    signals = StopSignals()
    try:
        with signals.handling(), refusing_huge_layers():
            set_up_process()
            TrainerCLI(arguments, signals).run()
    except Stopped as stop:
        return stop.exit_status
    return 0


class TrainerCLI(LightningCLI):
    """The constructor checks the settings and builds the objects. `run` runs the command."""

    def __init__(self, arguments: list[str], signals: StopSignals) -> None:
        self.typed = as_command(*arguments)
        self.recorded = shlex.join(["lightning-atlas", *arguments])  # Any system can split this.
        self.command, self.options = arguments[0], read_options(arguments[1:])
        self.trains, self.signals = self.command == "fit", signals
        self.origin: Origin | None = None
        self.changes: list[Change] = []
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
        self.config = self.settings = parse_settings(parser, self.options)

    def before_instantiate_classes(self) -> None:
        settings = self.settings
        limit = {"test": "limit_test_batches", "validate": "limit_val_batches"}.get(self.command)
        if limit and settings.trainer[limit] == 0:  # A checkpoint's config may hold it.
            raise InputError(f"Nothing would be scored. Set --trainer.{limit} above 0.")
        self.doubts = pretrained_runs.prepare(settings, self.options, self.trains)
        self.plain_settings = plain = settings_to_save(self.parser, settings, self.command)
        self.root = Path(settings.trainer.default_root_dir or ".").expanduser()
        self.suffix = slurm.name_suffix([self.command, plain, settings.ckpt_path])
        requeued = slurm.earlier_run(self.root, settings.run_name, self.suffix, plain)
        self.requeued = requeued if self.trains else None
        if self.requeued and (self.requeued / LAST_CHECKPOINT).exists():
            settings.ckpt_path = str(self.requeued / LAST_CHECKPOINT)
        if settings.ckpt_path is not None:
            settings.ckpt_path = str(Path(settings.ckpt_path).expanduser())
            self.origin = origin = Origin(Path(settings.ckpt_path))
            compare = origin.require_fit_can_resume if self.trains else origin.require_same_model
            self.changes = compare(plain)
        self.resumed = self.origin if self.trains else None

    def instantiate_classes(self) -> None:
        self.config = budget.with_following_schedule(self.settings, lambda: self.trainer)
        pretrained_runs.add_saved_start(self.config)
        with explaining_constructors(self.settings):
            super().instantiate_classes()
        for doubt in self.doubts:
            warn(self.datamodule, doubt)

    # The Trainer

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        stems = (option.config.stem for option in self.options if option.config)
        recipe = (self.origin and self.origin.record.recipe) or next(stems, self.command)
        reports = (own for own in _listed(given.callbacks) if isinstance(own, RunReport))
        self.report = report = next(reports, None) or RunReport()
        report.name = report.name or recipe
        report.figure_format = self.settings.figure_format or report.figure_format
        report.follow_command(self.recorded, self.plain_settings, self.origin, self.changes)
        self.folder = self._proposed_folder(recipe)
        if self.command != "predict":  # One process predicts, and it writes no folder.
            kwargs |= launch.trainer_options(given)
            self.folder = Path(launch.shared_name(str(self.folder), given))
        self.run_folder = RunFolder(self.folder, self.plain_settings, self.resumed, self.trains)
        loggers = [logger for logger in _listed(given.logger) if isinstance(logger, Logger)]
        self.wandb = self._wandb_run(loggers)
        plugins = _listed(given.plugins)
        if given.precision is not None and any(isinstance(each, FastPath) for each in plugins):
            raise InputError(
                "gpu.yaml (FastPath) sets the precision itself, so leave trainer.precision out. "
                "To train in float32, add --trainer.plugins.bf16 false."
            )
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        self.requeue_signal = slurm.requeue_signal(plugins)
        if self.requeue_signal:  # Lightning leaves a signal alone once it has a handler.
            self.signals.stop_on(self.requeue_signal)
        return super().instantiate_trainer(
            # Under SLURM, Lightning loads any hpc_ckpt file in this folder, so it is not shared.
            default_root_dir=str(self.folder),
            logger=[self.run_folder.metrics_log, *loggers],
            plugins=plugins,
            callbacks=self._callbacks(given),
            # W&B gets the whole config instead.
            enable_autolog_hparams=given.enable_autolog_hparams and not self.wandb,
            **{"accelerator": launch.accelerator(given)} | kwargs,
        )

    def _proposed_folder(self, recipe: str) -> Path:
        if name := self.settings.run_name:
            return self.root / name
        root = self.settings.trainer.default_root_dir or "."
        has_same_data = not any(change.key.startswith("data") for change in self.changes)
        unfinished = has_same_data and self.resumed and unfinished_folder(self.resumed, root)
        return unfinished or self.root / (new_name(recipe) + self.suffix)

    def _wandb_run(self, loggers: list[Logger]) -> WandbRun | None:
        found = [logger for logger in loggers if isinstance(logger, WandbLogger)]
        if len(found) > 1:
            raise InputError("trainer.logger lists WandbLogger twice. Keep one.")
        resumed = self.settings.ckpt_path if self.run_folder.resumes_in_place else None
        return WandbRun(found[0], self.plain_settings, self.folder, resumed) if found else None

    def _callbacks(self, given: Any) -> list[Any]:
        # Every run has a RunReport, and Lightning refuses a second.
        listed = [other for other in _listed(given.callbacks) if not isinstance(other, RunReport)]
        callbacks = [self.signals, *listed, self.report, self.run_folder, *_listed(self.wandb)]
        callbacks.append(LambdaCallback(on_fit_start=launch.warn_of_batch_norm))
        callbacks.append(budget.LastValidation(counts_epochs=given.max_epochs is not None))
        if changes_rate(self.changes) or (self.resumed and budget.schedule_lengths(self.settings)):
            callbacks.append(NewRate())
        if self.trains or isinstance(self.model, Pretrained):  # It saves the weights.
            callbacks.append(TrainingSample())
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if given.enable_progress_bar is not False and not has_bar:
            callbacks.append(StepProgressBar())
        every = self.settings.checkpoint_every_seconds, self.settings.checkpoint_every_n_steps
        latest = LatestCheckpoint(self.folder / LAST_CHECKPOINT, self.signals, *every)
        self.latest = None if given.enable_checkpointing is False else latest
        return [*callbacks, *_listed(self.latest)]

    # Commands

    def run(self) -> None:
        if self.requeued and (self.requeued / SUMMARY_NAME).exists():
            print(f"This job finished {self.requeued} before it was requeued.")
        elif self.command == "predict":
            output = self.settings.output
            predict(self.trainer, self.model, self.datamodule, self.settings.ckpt_path, output)
        else:
            if self.origin and isinstance(self.datamodule, PairDataModule):
                # Lightning builds the model for the data's channels before it restores the data.
                restore_data(self.datamodule, load_tensors(self.origin.path, mmap=True))
            names = inspect.signature(getattr(Trainer, self.command)).parameters
            arguments = {name: self.config_init[name] for name in names if name in self.config_init}
            with self._running(), explaining_constructors(self.settings):
                stage = self._fit if self.trains else self._score
                stage(arguments | {"datamodule": self.datamodule})

    def _fit(self, arguments: dict[str, Any]) -> None:
        trainer, resumed = self.trainer, self.resumed
        keep_activations(trainer)
        if resumed and self.requeued:
            print(f"This job was requeued, so it resumes {self.requeued}.", file=sys.stderr)
        if resumed:
            require_same_batch(resumed.method, trainer, self.datamodule)
        trainer.fit(**arguments)
        if resumed and trainer.global_step == resumed.steps:
            if self.report.record.ended_on_other_data:
                raise InputError(
                    f"{resumed.path} has no step left to take on this other data. Raise "
                    "trainer.max_steps or max_epochs, or use `test` to score it."
                )
            # With no step left, Lightning skips a due validation, and putting in averaged weights.
            trainer.strategy.load_model_state_dict(load_tensors(resumed.path), strict=False)
            if resumed.validation_is_pending and resumed.steps == trainer.max_steps:
                trainer.validate(self.model, datamodule=self.datamodule, verbose=False)
            if trainer.is_global_zero and self.latest and self.latest.saved_step is None:
                self.run_folder.adopt_checkpoint()
        trainer.test(self.model, datamodule=self.datamodule, verbose=False)

    def _score(self, arguments: dict[str, Any]) -> None:
        getattr(self.trainer, self.command)(**arguments | {"verbose": False})
        if self.latest and isinstance(self.model, Pretrained) and not self.origin:
            # No `fit` has saved these weights, and `predict` and `load_run` need them.
            self.report.record.training.is_final = True
            if isinstance(self.datamodule, PairDataModule):
                self.datamodule.record_training()  # The saved probes and basis have seen it.
            self.trainer.save_checkpoint(self.latest.path, weights_only=False)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Lock the run's folder. At the end, write the results or say how to resume."""
        is_first = self.trainer.is_global_zero
        claim = self.run_folder.claimed() if is_first else nullcontext()
        with _removed_if_unused(self.folder), claim:
            try:
                if is_first:
                    print(f"Run folder: {self.folder}", flush=True)
                yield
                if is_first:
                    self.report.finish(self.trainer)
                    if self.wandb:
                        self.wandb.finish(self.trainer)
            except Stopped as stop:
                if is_first:
                    restart = f"There is no checkpoint to resume. Start again with: {self.typed}"
                    print(f"\nStopped by {stop}. {self._advice() or restart}", file=sys.stderr)
                    if stop.number == self.requeue_signal:
                        print(slurm.requeue(), file=sys.stderr)
                raise
            except (Diverged, StorageError) as error:
                raise type(error)(f"{error}\n{self._advice() or ''}") from error

    def _advice(self) -> str | None:
        if self.latest and self.latest.saved_step is not None:
            command = resume_command(self.latest.path)
            return f"Step {self.latest.saved_step} is saved. Resume with: {command}"
        if self.resumed:
            return f"Step {self.resumed.steps} is saved. Resume with: {self.typed}"
        return None


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


@contextmanager
def _removed_if_unused(folder: Path) -> Iterator[None]:
    """A run that fails with only its config written leaves no folder behind."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    except Exception:
        with suppress(OSError):
            if new and [path.name for path in folder.iterdir()] == ["config.yaml"]:
                (folder / "config.yaml").unlink()
            for path in new:
                path.rmdir()
        raise
