"""A probe of every variable, by the solver that its task and the protocol call for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lightning_atlas.contracts import Variable
from lightning_atlas.probing.classifiers import Schedule, fit_classifiers
from lightning_atlas.probing.convex import fit_logistic, fit_ridge
from lightning_atlas.probing.labels import columns_to_fit_together, has_label, labelled_rows
from lightning_atlas.probing.penalty_path import fit_penalty_path
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.whitening import Targets, Whitening, best_ridge, feature_mean


@dataclass(frozen=True)
class Protocol:
    whiten: bool
    schedule: Schedule | None
    """How Adam trains the classifiers. None solves them to their optimum instead."""
    ridge: float | None = None
    """That of the whitening. None chooses it on the validation split."""


@dataclass(frozen=True)
class Probe:
    readouts: list[Readout]
    centre: Tensor | None = None

    def predict(self, features: Tensor) -> list[Tensor]:
        """`[samples]` predictions for each variable."""
        if self.centre is not None:
            features = features - self.centre
        return [readout.predict(features) for readout in self.readouts]

    def cpu(self) -> "Probe":
        centre = None if self.centre is None else self.centre.cpu()
        return Probe([readout.to("cpu") for readout in self.readouts], centre)


def fit_probe(
    train: Labelled,
    val: Labelled,
    variables: Sequence[Variable],
    protocol: Protocol,
    seed: int,
    ignore_label: int | None = None,
) -> Probe:
    """Fit on `train`, and make every choice on `val`. Entries of `ignore_label` take no part."""
    train, val = (labelled_rows(split, ignore_label) for split in (train, val))
    whitening = centre = None
    if protocol.whiten:
        choose = partial(best_ridge, train, val, _centred_targets(train, variables, ignore_label))
        whitening = Whitening(train.features, protocol.ridge or choose)
        train, val = (Labelled(whitening(split.features), split.labels) for split in (train, val))
    elif protocol.schedule is None:
        centre = feature_mean(train.features).to(train.features)  # Keeps float32 accurate.
        train, val = (Labelled(split.features - centre, split.labels) for split in (train, val))

    is_wild = protocol.whiten and _is_ruled_by_few_rows(train.features)
    by_column: dict[int, Readout] = {}
    labels = torch.cat([train.labels, val.labels])
    for columns in columns_to_fit_together(labels, variables, ignore_label):
        splits = (
            labelled_rows(train.columns(columns), ignore_label),
            labelled_rows(val.columns(columns), ignore_label),
        )
        if variables[columns[0]].task == "regression":
            fitted = fit_ridge(*splits)
        elif protocol.schedule is None or is_wild:
            fitted = fit_logistic(*splits)
        elif protocol.whiten:
            fitted = fit_penalty_path(*splits, protocol.schedule, seed)
        else:
            fitted = fit_classifiers(*splits, protocol.schedule, seed)
        by_column.update(zip(columns, fitted, strict=True))

    readouts = [by_column[column] for column in range(len(variables))]
    if whitening is None:
        return Probe(readouts, centre)
    return Probe([whitening.absorb(readout) for readout in readouts], whitening.mean)


def _is_ruled_by_few_rows(white: Tensor) -> bool:
    """Whitening then leaves the other rows so small that Adam's steps would not reach a fit."""
    squares = torch.linalg.vector_norm(white, dim=1).square()
    return bool(30 * squares.median() < squares.mean())


def _centred_targets(
    train: Labelled, variables: Sequence[Variable], ignore_label: int | None
) -> Targets:
    """Classes become one-hot, and a missing label 0. All rows at once may not fit in memory."""

    def of_column(known: Tensor, variable: Variable) -> Callable[[Tensor], Tensor]:
        known = known[has_label(known, ignore_label)]
        if variable.task == "regression":
            mean = known.double().mean()
            return lambda labels: labels[:, None] - mean
        classes, counts = known.unique(return_counts=True)
        return lambda labels: (labels[:, None] == classes).float() - counts / len(known)

    encoders = list(map(of_column, train.labels.T, variables))
    return lambda labels: [
        encode(column).to(train.features) * has_label(column, ignore_label)[:, None]
        for encode, column in zip(encoders, labels.T, strict=True)
    ]


def constant_guesses(
    labels: Tensor, variables: Sequence[Variable], ignore_label: int | None = None
) -> list[Tensor]:
    """The best guess without features: each variable's commonest class, or its mean."""
    guesses = []
    for entries, variable in zip(labels.T, variables, strict=True):
        column = entries[has_label(entries, ignore_label)]
        if variable.task == "regression":
            guesses.append(column.double().mean())
        else:
            classes, counts = column.unique(return_counts=True)
            guesses.append(classes[counts.argmax()])
    return guesses
