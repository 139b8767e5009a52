"""Logging the training loss without `self.log`, whose calls take longer than a GPU's whole step.

Callbacks and loggers get the values that `self.log` would give them, at the same steps.
"""

from collections.abc import Sequence

from lightning import Trainer
from torch import Tensor


def loss_metrics(stage: str, names: Sequence[str], terms: Tensor) -> dict[str, Tensor]:
    """The loss and each of its terms, under their metric names."""
    keys = (f"{stage}/loss/{name}" for name in names)
    return {f"{stage}/loss": terms.sum(), **dict(zip(keys, terms.unbind(), strict=True))}


def send_if_due(trainer: Trainer, step: int, names: Sequence[str], terms: Tensor) -> None:
    """Call it when a batch of `step`, counted from 1, has ended. Only a due step is read."""
    interval = getattr(trainer, "log_every_n_steps", 0)
    is_due = interval and (step % interval == 0 or trainer.should_stop)
    if is_due and trainer.global_step >= step:  # Otherwise gradients are still accumulating.
        metrics = loss_metrics("train", names, terms.cpu())
        numbers = {name: float(value) for name, value in metrics.items()}
        trainer.logged_metrics.update(metrics)
        trainer.progress_bar_metrics["train/loss"] = numbers["train/loss"]
        for logger in trainer.loggers:
            logger.log_metrics(numbers | {"epoch": trainer.current_epoch}, step - 1)
            logger.save()
