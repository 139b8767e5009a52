"""One progress bar over the run's steps, since recipes count steps and not epochs."""

import sys
from math import isfinite
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm


class StepProgressBar(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar = tqdm(disable=True)  # Until training starts. A closed bar is disabled too.

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        total = trainer.estimated_stepping_batches
        self._bar = tqdm(
            desc="Training",
            total=total if isfinite(total) and total > 0 else None,
            initial=trainer.global_step,
            unit="step",
            disable=not self._enabled,
            mininterval=0.2 if sys.stderr.isatty() else 30,  # Keep log files short.
            maxinterval=60,
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._bar.set_postfix(trainer.progress_bar_metrics, refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.set_description_str("Validating", refresh=sys.stderr.isatty())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.set_description_str("Training", refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._enabled:
            print("Scoring the test split", file=sys.stderr)
