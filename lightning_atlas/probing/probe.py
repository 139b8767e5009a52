"""A probe of every variable, by the solver that its task and the protocol call for."""

from collections.abc import Sequence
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
    shared_scale: bool = False
    """For principal components: standardising each would enlarge the noise in the last ones."""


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
    labels = torch.cat([train.labels, val.labels])
    batches = columns_to_fit_together(labels, variables, ignore_label)
    is_continuous = [variable.task == "regression" for variable in variables]
    is_centred = protocol.whiten or protocol.schedule is None  # That keeps float32 accurate.
    centre = feature_mean(train.features).to(train.features) if is_centred else None

    def with_labels(split: Labelled, columns: list[int]) -> Labelled:
        return labelled_rows(split.columns(columns), ignore_label)

    # A ridge is solved exactly. Whitening would only undo its preference for strong directions.
    readouts: dict[int, Readout] = {}
    for columns in (own for own in batches if is_continuous[own[0]]):
        splits = with_labels(train, columns), with_labels(val, columns)
        fitted = fit_ridge(*splits, centre, protocol.shared_scale)
        readouts.update(zip(columns, fitted, strict=True))

    whitening, classes = None, [i for i in range(len(variables)) if not is_continuous[i]]
    if classes and protocol.whiten:
        targets = _centred_targets(train, classes, ignore_label)
        whitening = Whitening(
            train.features, protocol.ridge or partial(best_ridge, train, val, targets)
        )
        train, val = (Labelled(whitening(split.features), split.labels) for split in (train, val))
    elif classes and centre is not None:
        train, val = (Labelled(split.features - centre, split.labels) for split in (train, val))

    is_wild = whitening is not None and _is_ruled_by_few_rows(train.features)
    for columns in (own for own in batches if not is_continuous[own[0]]):
        splits = with_labels(train, columns), with_labels(val, columns)
        if protocol.schedule is None or is_wild:
            fitted = fit_logistic(*splits, protocol.shared_scale and whitening is None)
        elif protocol.whiten:
            fitted = fit_penalty_path(*splits, protocol.schedule, seed)
        else:
            fitted = fit_classifiers(*splits, protocol.schedule, seed)
        if whitening is not None:
            fitted = [whitening.absorb(readout) for readout in fitted]
        readouts.update(zip(columns, fitted, strict=True))
    return Probe([readouts[column] for column in range(len(variables))], centre)


def _is_ruled_by_few_rows(white: Tensor) -> bool:
    """Whitening then leaves the other rows so small that Adam's steps would not reach a fit."""
    squares = torch.linalg.vector_norm(white, dim=1).square()
    return bool(30 * squares.median() < squares.mean())


def _centred_targets(train: Labelled, columns: list[int], ignore_label: int | None) -> Targets:
    """These columns as one-hot, and a missing label 0. All rows at once may not fit in memory."""
    known = (own[has_label(own, ignore_label)] for own in train.labels.T[columns])
    counted = [own.unique(return_counts=True) for own in known]

    def encode(labels: Tensor, classes: Tensor, counts: Tensor) -> Tensor:
        centred = (labels[:, None] == classes).float() - counts / counts.sum()
        return centred.to(train.features) * has_label(labels, ignore_label)[:, None]

    return lambda labels: [
        encode(own, *pair) for own, pair in zip(labels.T[columns], counted, strict=True)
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
