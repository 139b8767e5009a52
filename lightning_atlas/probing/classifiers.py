"""The AtariARI benchmark's probe (Anand et al., 2019), for many variables at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.stack import ClassifierStack

BENCHMARK_EPOCHS = 100


@dataclass(frozen=True)
class Schedule:
    """How each variable is trained. The defaults are the benchmark's."""

    max_epochs: int = BENCHMARK_EPOCHS
    batch_size: int = 64
    rate: float = 3e-4
    eps: float = 1e-5
    stop_patience: int = 15
    rate_patience: int = 5
    rate_factor: float = 0.2
    min_rate: float = 1e-5

    @classmethod
    def of_msimclr(cls, epochs: int) -> "Schedule":
        """That of MSimCLR's code (Korman, 2021), which neither stops early nor lowers its rate."""
        never = epochs + 1
        return cls(epochs, 128, rate=1e-3, eps=1e-8, stop_patience=never, rate_patience=never)


class _Progress:
    """One variable's early stopping, and its rate as `ReduceLROnPlateau(mode="max")` sets it."""

    def __init__(self, column: int, schedule: Schedule) -> None:
        self.column, self.schedule, self.rate = column, schedule, schedule.rate
        self.best = self._plateau = -torch.inf
        self.epochs_since_best = self._epochs_on_plateau = 0

    @property
    def stopped(self) -> bool:
        return self.epochs_since_best >= self.schedule.stop_patience

    def record(self, accuracy: float) -> None:
        self.epochs_since_best = 0 if accuracy > self.best else self.epochs_since_best + 1
        self.best = max(self.best, accuracy)
        self._epochs_on_plateau += 1
        if accuracy > self._plateau * (1 + 1e-4):
            self._plateau, self._epochs_on_plateau = accuracy, 0
        elif self._epochs_on_plateau > self.schedule.rate_patience:
            self.rate = max(self.rate * self.schedule.rate_factor, self.schedule.min_rate)
            self._epochs_on_plateau = 0


def shuffled_epochs(num_samples: int, batch_size: int, seed: int) -> Iterator[Tensor]:
    """Endless `[steps, batch]` indices. An epoch leaves out what doesn't fill a batch."""
    generator = torch.Generator().manual_seed(seed)
    batch_size = min(batch_size, num_samples)
    while True:
        order = torch.randperm(num_samples, generator=generator)
        yield order[: num_samples - num_samples % batch_size].view(-1, batch_size)


def fit_classifiers(train: Labelled, val: Labelled, schedule: Schedule, seed: int) -> list[Readout]:
    """One softmax classifier for each column of integer labels, as if each were fitted alone.

    A classifier has outputs only for the labels that occur in `train`. Its last weights are kept.
    """
    classes = [labels.unique() for labels in train.labels.T]
    targets, val_targets = (class_indices(classes, split.labels) for split in (train, val))
    stack = ClassifierStack(list(map(len, classes)), train.features)
    running = [_Progress(column, schedule) for column in range(len(classes))]
    epochs = shuffled_epochs(len(targets), schedule.batch_size, seed)
    readouts: dict[int, Readout] = {}

    for epoch in range(1, schedule.max_epochs + 1):
        columns = stack.on_device([progress.column for progress in running])
        stack.train(
            train.features,
            targets.index_select(1, columns),
            next(epochs).to(targets.device, non_blocking=True),
            [progress.rate for progress in running],
            schedule.eps,
        )
        is_correct = stack.predict(val.features) == val_targets.index_select(1, columns)
        correct = is_correct.sum(0).tolist()  # The only device sync in an epoch.
        for position, progress in enumerate(running):
            column = progress.column
            progress.record(correct[position] / len(is_correct))
            if progress.stopped or epoch == schedule.max_epochs:
                parameters = stack.parameters(position)
                readouts[column] = Readout(
                    *parameters, classes[column], epoch, not progress.stopped
                )
        if any(progress.stopped for progress in running):
            stack.keep([not progress.stopped for progress in running])
            running = [progress for progress in running if not progress.stopped]
        if not running:
            break
    return [readouts[column] for column in range(len(classes))]


def class_indices(classes: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Each label's index among its column's sorted `classes`, or −1 if it is not among them."""
    columns = []
    for known, column in zip(classes, labels.T, strict=True):
        places = torch.searchsorted(known, column.contiguous()).clamp_(max=len(known) - 1)
        columns.append(places.where(known[places] == column, -1))
    return torch.stack(columns, dim=1)
