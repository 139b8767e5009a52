"""Ending a fit with the weights that did best on validation, if the model has overfitted since."""

from copy import deepcopy
from functools import partial
from itertools import islice
from math import isclose
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device

from lightning_atlas import compat, distributed
from lightning_atlas.callbacks.base.measurement import setting_of
from lightning_atlas.compat import callbacks_of
from lightning_atlas.contracts import as_pair
from lightning_atlas.errors import InputError, require_counts, warn, warnings_of
from lightning_atlas.evaluation.loaders import as_combined, one_pass
from lightning_atlas.evaluation.subject import held_still
from lightning_atlas.runs.checkpoints import is_last_step
from lightning_atlas.runs.record import RUNNING_LOSS

_SHARE_OF_THE_FALL, _JITTERS = 0.1, 4
_ROUNDING = 1e-3
_OVERFITS = "The model overfits"


class BestWeights(Callback):
    """Checks the validation loss as one of our methods trains, and undoes overfitting at the end.

    If the loss has clearly risen from its lowest, the weights of the lowest are put back before
    the last step is validated and saved, with a warning. A check runs no other callback, so it is
    cheap. It is logged as `running_val/loss`. A fit that `EarlyStopping` ends keeps its last
    weights, since those are scored and saved by then. One with weight averaging keeps its average.
    Both still warn. A fit that is resumed goes on from its last weights, as an unbroken one would.

    Args:
        every_n_steps: How often to check.
        num_batches: The validation batches in a check. They are the same each time.
    """

    def __init__(self, every_n_steps: int = 50, num_batches: int = 8) -> None:
        require_counts(1, every_n_steps=every_n_steps, num_batches=num_batches)
        self.every_n_steps, self.num_batches = every_n_steps, num_batches
        self.losses: dict[int, float] = {}
        """By step."""
        self._weights: dict[str, Any] = {}
        self._replaced: dict[str, Any] = {}
        self._is_judged = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and not hasattr(pl_module, "loss_at"):
            raise InputError(
                f"BestWeights needs one of our methods, and {type(pl_module).__name__} is none. "
                "Use Lightning's ModelCheckpoint with a `monitor`."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_history = trainer.global_step and trainer.enable_validation
        if not (has_history and self._history_holds(trainer, pl_module)):
            self.losses, self._weights, self._replaced = {}, {}, {}
            warnings_of(self).clear()  # They were of another fit.
        if not self.losses and trainer.enable_validation:
            self.losses[trainer.global_step] = self._loss(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        replaced, self._replaced, self._is_judged = self._replaced, {}, False
        if replaced and _has_weights(pl_module, self._weights):  # Unless others were loaded since.
            pl_module.load_state_dict(replaced)
            warnings_of(self).clear()
            if record := setting_of(trainer, "record"):
                record.run_warnings = [w for w in record.run_warnings if _OVERFITS not in w]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if (is_last := is_last_step(trainer)) or not trainer.global_step % self.every_n_steps:
            self._check(trainer, pl_module, is_last)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """`max_time` asks to stop after the batch has ended. Lightning then validates again."""
        has_epochs = trainer.current_epoch >= (trainer.min_epochs or 0)
        may_stop = has_epochs and trainer.global_step >= (trainer.min_steps or 0)
        if trainer.state.fn == "fit" and trainer.should_stop and may_stop:
            self._check(trainer, pl_module, is_last=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """`EarlyStopping` decides only after the last weights have been scored."""
        if not self._is_judged:
            self._check(trainer, pl_module, is_last=True, is_too_late=True)

    def state_dict(self) -> dict[str, Any]:
        weights = {"weights": self._weights, "replaced": self._replaced}
        return {"format": 1, "losses": dict(self.losses)} | weights

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.losses, self._weights = dict(state_dict["losses"]), state_dict["weights"]
        self._replaced = state_dict.get("replaced", {})

    @property
    def _best_step(self) -> int:
        return min(list(self.losses)[1:] or self.losses, key=self.losses.__getitem__)

    def _check(
        self, trainer: Trainer, module: LightningModule, is_last: bool, is_too_late: bool = False
    ) -> None:
        if not self.losses or self._replaced:
            return
        self._is_judged = is_last
        if (step := trainer.global_step) not in self.losses:
            self.losses[step] = self._loss(trainer, module)
            if self._best_step == step:
                self._weights = _weights_of(module)
            self._log(trainer, step)
        loss, lowest = self.losses[step], self.losses[best := self._best_step]
        if is_last and best != step and loss - lowest > _chance_rise(list(self.losses.values())):
            if any(map(_averages_weights, callbacks_of(trainer, Callback))):
                outcome = f"and weight averaging overrides the better weights of step {best:,}"
            elif is_too_late:
                outcome = f"and the early stop loses the better weights of step {best:,}"
            else:
                outcome = f"so the weights of step {best:,} are kept"
                self._replaced = _weights_of(module)
                module.load_state_dict(self._weights)
            if trainer.is_global_zero:
                warn(
                    self,
                    f"{_OVERFITS}, {outcome}: the validation loss was {lowest:.3g} there, "
                    f"and {loss:.3g} at step {step:,}. More data would let it learn more.",
                )

    def _history_holds(self, trainer: Trainer, module: LightningModule) -> bool:
        """Whether the best weights still have their loss. A fit may go on with other data."""
        if not self._weights:
            return True
        current = _weights_of(module)
        module.load_state_dict(self._weights)
        loss = self._loss(trainer, module)
        module.load_state_dict(current)
        return isclose(loss, self.losses[self._best_step], rel_tol=_ROUNDING)

    def _loss(self, trainer: Trainer, module: Any) -> float:
        loaders = compat.evaluation_loader(trainer)
        loaders = as_combined(loaders)
        losses = []
        with held_still(module, trainer) as subject:
            for batch in islice(one_pass(loaders.flattened[0], "val"), self.num_batches):
                anchor, positive = as_pair(batch)
                if len(anchor) * distributed.world_size() > 1:  # One pair has no negatives.
                    loss = partial(module.loss_at, 0, subject.prepare(anchor))
                    losses.append(subject.call(loss, positive))
        if not losses:
            raise InputError("BestWeights found no validation batch of two pairs. Give more data.")
        return float(distributed.mean_across(torch.stack(losses).mean()))

    def _log(self, trainer: Trainer, step: int) -> None:
        for logger in trainer.loggers:  # `module.log` would repeat it at every step.
            logger.log_metrics({RUNNING_LOSS: self.losses[step]}, step - 1)
        if record := setting_of(trainer, "record"):
            record.curves[RUNNING_LOSS] = dict(self.losses)


def _averages_weights(callback: Callback) -> bool:
    return any(kind.__name__.endswith("WeightAveraging") for kind in type(callback).__mro__)


def _weights_of(module: LightningModule) -> dict[str, Any]:
    return move_data_to_device(deepcopy(module.state_dict()), "cpu")


def _has_weights(module: LightningModule, weights: dict[str, Any]) -> bool:
    return all(torch.equal(own.cpu(), weights[n].cpu()) for n, own in module.named_parameters())


def _chance_rise(losses: list[float]) -> float:
    """The lowest of many checks is partly luck, so a rise up to this is no sign of overfitting."""
    first, *later = losses
    if len(later) <= 2 * _JITTERS:  # Too few to tell jitter from a trend.
        return _SHARE_OF_THE_FALL * abs(first - min(later))
    return _JITTERS * float(np.median(np.abs(np.diff(later))))
