"""Keeping `checkpoints/last.ckpt` recent, whole, and at a point that resumes exactly."""

from pathlib import Path
from time import monotonic
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_atlas import compat, distributed
from lightning_atlas.runs.signals import StopSignals
from lightning_atlas.storage import load_tensors, save_tensors

LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")
EVERY_SECONDS = 120.0


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target and renames, reports a failed write, and runs no code on loading."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any | None = None
    ) -> None:
        save_tensors(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return load_tensors(path)


class LatestCheckpoint(Checkpoint):
    """Saves every so many seconds, before each validation, at the last step, and on a signal.

    Saving before a validation lets a signal stop a slow one at once, without losing any training.
    """

    def __init__(
        self,
        path: Path,
        signals: StopSignals,
        every_seconds: float = EVERY_SECONDS,
        every_n_steps: int | None = None,
    ) -> None:
        self.path, self.signals = path, signals
        self.every_seconds, self.every_n_steps = every_seconds, every_n_steps
        self._saved_at = monotonic()
        self.saved_step: int | None = None
        """The step in the file, once this run has written it."""
        self._step_before_batch = 0
        self._position: dict[str, Any] | None = None
        self._is_saving = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_before_batch, self._saved_at = trainer.global_step, monotonic()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if pl_module.automatic_optimization:
            # Lightning loses a step if the validation that a checkpoint was saved for is not due.
            compat.set_logged_step(trainer, trainer.global_step)
        self.signals.held = True
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._has_stepped(trainer) or compat.validation_follows(trainer):
            return
        step = trainer.global_step
        is_due = is_last_step(trainer) or bool(self.every_n_steps and not step % self.every_n_steps)
        # Asking the other processes stalls a GPU, so do it at steps where logging stalls it anyway.
        is_logged = step % (getattr(trainer, "log_every_n_steps", 0) or 10) == 0
        must_stop = self.signals.wants_stop(trainer, ask_others=is_due or is_logged)
        if is_due or must_stop or self._is_time(trainer, ask_others=is_logged):
            self._save(trainer, compat.loop_position(trainer, validation_is_pending=False))
        if must_stop:
            self.signals.release()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and self._has_stepped(trainer):
            self._save(trainer, compat.loop_position(trainer, validation_is_pending=True))
            self.signals.wants_stop(trainer, ask_others=True)
            self.signals.release()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        position = self._position if self.saved_step == trainer.global_step else None
        if position is None:
            self._save(trainer, None)
        elif compat.validation_is_pending(position) and not trainer.should_stop:
            # After an early stop, leave the validation pending, so that a resumed run stops again.
            self._save(trainer, compat.with_validation(position, is_pending=False))
        self.signals.wants_stop(trainer, ask_others=True)
        self.signals.release()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        compat.end_skipped_epoch(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_saving and self._position is not None:
            compat.store_position(checkpoint, self._position)

    def _is_time(self, trainer: Trainer, ask_others: bool) -> bool:
        """Whether it is time by any process's clock, since all must save at the same step."""
        is_time = monotonic() - self._saved_at >= self.every_seconds
        if trainer.world_size == 1:
            return is_time
        return ask_others and bool(distributed.sum_across(torch.tensor(int(is_time))))

    def _has_stepped(self, trainer: Trainer) -> bool:
        """False between optimizer steps, since a checkpoint cannot hold accumulated gradients."""
        return trainer.global_step != self._step_before_batch and not trainer.sanity_checking

    def _save(self, trainer: Trainer, position: dict[str, Any] | None) -> None:
        self._position, self._is_saving = position, True
        try:
            trainer.save_checkpoint(self.path, weights_only=False)
        finally:
            self._is_saving = False
        self.saved_step, self._saved_at = trainer.global_step, monotonic()


def is_last_step(trainer: Trainer) -> bool:
    ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
    return trainer.global_step == trainer.max_steps or ends_last_epoch
