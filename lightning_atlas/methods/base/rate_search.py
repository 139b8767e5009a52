"""Working with Lightning's learning rate finder, which trains until the loss diverges."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import LearningRateFinder
from torch.optim import Optimizer

from lightning_atlas.compat import callbacks_of

_DIVERGED_FACTOR = 4


class RateSearch:
    """Make one before each fit starts."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        self._is_planned = has_finder(trainer)
        self._losses: list[float] = []

    def is_running(self, trainer: Trainer) -> bool:
        """While it searches, the finder takes every callback off the trainer, itself included."""
        return self._is_planned and not has_finder(trainer)

    def end_batch(self, trainer: Trainer, loss: float) -> None:
        """End the search on divergence. Lightning's test misses NaN, and fails below zero."""
        self._losses.append(loss)
        first, lowest = self._losses[0], min(self._losses)
        if lowest < 0:
            trainer.should_stop = loss > _DIVERGED_FACTOR * max(abs(first), -lowest)
        if not abs(loss) < float("inf"):
            trainer.should_stop = True


def has_finder(trainer: Trainer | None) -> bool:
    return bool(callbacks_of(trainer, LearningRateFinder))


def scale_rates(optimizer: Optimizer, largest: float, exempt: set[Any]) -> None:
    """Make `largest` the largest rate, keeping the ratios. Groups of `exempt` weights stay."""
    groups = [group for group in optimizer.param_groups if not exempt.issuperset(group["params"])]
    before = max(group["lr"] for group in groups)
    for settings in (*groups, optimizer.defaults):  # A checkpoint describes it by its defaults.
        settings["lr"] = largest * (settings["lr"] / before if before else 1)
