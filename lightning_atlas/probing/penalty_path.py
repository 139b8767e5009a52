"""Softmax classifiers of whitened features, with the penalty chosen on the validation split."""

from math import ceil

import torch

from lightning_atlas.probing.classifiers import Schedule, class_indices, shuffled_epochs
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.stack import ClassifierStack

PATH_EPOCHS = 24
_WEAKEST_PENALTY = 1e-6
_FAINT = 1e-4
_FEWEST_STEPS = 16  # For each penalty. One pass over a small split would not reach its optimum.
# Whitened features have a known scale, so the rate can follow from their number. Dividing this
# by √(features × steps) keeps the noise that an epoch adds to the logits the same at every size.
_RATE = 2.0


def fit_penalty_path(
    train: Labelled, val: Labelled, schedule: Schedule, seed: int
) -> list[Readout]:
    """For each column, minimise `mean cross-entropy + penalty × ‖W‖² / 2` with Adam.

    The path starts from an infinite penalty: zero weights, and biases at the log frequencies.
    Each epoch continues from the last with a weaker penalty, so trying many costs no more than
    one fit. Each column keeps the epoch with its best Brier score on `val`.
    """
    classes, counts = zip(*(c.unique(return_counts=True) for c in train.labels.T), strict=True)
    targets, val_targets = (class_indices(classes, split.labels) for split in (train, val))
    log_frequencies = (torch.cat(counts) / len(targets)).log()
    stack = ClassifierStack(list(map(len, classes)), train.features, log_frequencies)
    epochs = shuffled_epochs(len(targets), schedule.batch_size, seed)
    passes = ceil(_FEWEST_STEPS / max(len(targets) // schedule.batch_size, 1))
    length = min(schedule.max_epochs, PATH_EPOCHS)
    # Validation rows of one class would favour a constant guess, so they get no say.
    can_choose = [len(column[column >= 0].unique()) > 1 for column in val_targets.T]
    middle = length // 2 + 1
    lowest = stack.brier_sums(val.features, val_targets).tolist()
    readouts: dict[int, Readout] = {}

    for epoch in range(1, length + 1):
        batches = torch.cat([next(epochs) for _ in range(passes)])
        batches = batches.to(targets.device, non_blocking=True)
        rates = [_RATE / (len(batches) * train.features.shape[1]) ** 0.5] * len(classes)
        penalty = _WEAKEST_PENALTY ** ((epoch - 0.5) / length)
        stack.train(train.features, targets, batches, rates, schedule.eps, penalty, anneal=True)
        errors = stack.brier_sums(val.features, val_targets).tolist()  # An epoch's only sync.
        for column, error in enumerate(errors):
            if error <= lowest[column] if can_choose[column] else epoch == middle:
                lowest[column], hit_cap = error, epoch == length < PATH_EPOCHS
                parameters = stack.parameters(column)
                readouts[column] = Readout(*parameters, classes[column], length, hit_cap)
            elif epoch == 1:
                # The path's limit: it guesses the commonest class, and still ranks the rows.
                weight = _FAINT * stack.parameters(column)[0]
                bias = log_frequencies.split(stack.sizes)[column].to(weight)
                readouts[column] = Readout(weight, bias, classes[column], length)
    return [readouts[column] for column in range(len(classes))]
