"""Scores for each variable, and the benchmark's way of averaging them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional import mean_squared_error

from lightning_atlas.contracts import Variable
from lightning_atlas.probing import left_out_scores
from lightning_atlas.probing.jackknife import FEWEST_UNITS, Jackknifed, LeftOut, Units, mean_score
from lightning_atlas.probing.labels import has_label
from lightning_atlas.probing.probe import Probe
from lightning_atlas.probing.readout import Labelled

Scores = dict[str, float]


def classification_scores(
    predictions: Tensor, labels: Tensor, weights: Tensor | None = None
) -> Scores:
    """Support-weighted F1 and accuracy. The labels may be any integers, and rows have `weights`."""
    classes, (guessed, true) = torch.stack([predictions, labels]).cpu().unique(return_inverse=True)
    weights = torch.ones(len(true), dtype=torch.float64) if weights is None else weights
    support, claimed = (found.bincount(weights, len(classes)) for found in (true, guessed))
    hits = true.bincount(weights * (guessed == true), len(classes))
    f1 = support @ (2 * hits / (support + claimed))
    return {"f1": float(f1 / support.sum()), "accuracy": float(hits.sum() / support.sum())}


def episode_scores(predictions: Tensor, labels: Tensor, episodes: Tensor) -> Scores:
    """F1 and accuracy where every episode counts equally.

    AtariARI scores a sample that draws an episode and then one of its rows. This is its limit.
    """
    _, owners, lengths = episodes.unique(return_inverse=True, return_counts=True)
    scores = classification_scores(predictions, labels, 1 / lengths[owners].double())
    return {f"{name}_by_episode": value for name, value in scores.items()}


def regression_scores(predictions: Tensor, labels: Tensor) -> Scores:
    """R², the mean squared error and the median error. R² is 0 for labels that never vary."""
    labels = labels.double()
    error = float(mean_squared_error(predictions.double().contiguous(), labels.contiguous()))
    # Not torchmetrics' R², which treats an error under 1e-4 as 0 whatever the labels' scale.
    varies = bool(labels.min() < labels.max())
    r2 = 1 - error / float(labels.var(correction=0)) if varies else 0.0
    return {"r2": r2, "mse": error, "median_error": float(np.median((predictions - labels).abs()))}


def area_under_roc(evidence: Tensor, is_positive: Tensor) -> float:
    """The chance that a positive row has more evidence than a negative one. A tie counts half."""
    # Not torchmetrics' AUROC, whose sigmoid makes ties of confident predictions.
    positives, negatives = evidence[is_positive], evidence[~is_positive].sort().values
    below, up_to = (torch.searchsorted(negatives, positives, right=r) for r in (False, True))
    return float((below + up_to).double().mean()) / (2 * len(negatives))


def score_variables(
    predictions: Sequence[Tensor],
    labels: Tensor,
    variables: Sequence[Variable],
    ignore_label: int | None = None,
    episodes: Tensor | None = None,
    units: Units | None = None,
) -> list[Scores]:
    """Score `[samples]` predictions, or one constant, against each column of `labels`.

    With each row's episode, on the CPU, classes are scored by episode too. With `units`, the
    scores are `Jackknifed`.
    """
    scores = []
    for predicted, truth, variable in zip(predictions, labels.cpu().T, variables, strict=True):
        score = regression_scores if variable.task == "regression" else classification_scores
        kept = has_label(truth, ignore_label)
        compared = predicted.cpu().expand_as(truth)[kept], truth[kept]
        scores.append(score(*compared))
        if episodes is not None and variable.task == "classification":
            scores[-1] |= episode_scores(*compared, episodes[kept])
        if units is not None:
            owners = None if episodes is None else episodes[kept].numpy()
            scores[-1] = _jackknifed(scores[-1], *compared, owners, units.where(kept.numpy()))
    return scores


def _jackknifed(
    scores: Scores, predicted: Tensor, truth: Tensor, episodes: np.ndarray | None, units: Units
) -> Scores:
    compared = predicted.double().numpy(), truth.double().numpy(), units
    if np.count_nonzero(rows := units.sums(None)) < FEWEST_UNITS:
        left_out = dict.fromkeys(scores, LeftOut(np.full(len(rows), np.nan)))
    elif "r2" in scores:
        left_out = left_out_scores.regression_scores(*compared)
    else:
        left_out = left_out_scores.class_scores(*compared, episodes)
    return {name: Jackknifed.of(scores[name], own, units) for name, own in left_out.items()}


def score_probe(
    probe: Probe,
    data: Labelled,
    variables: Sequence[Variable],
    ignore_label: int | None = None,
    episodes: Tensor | None = None,
    units: Units | None = None,
) -> list[Scores]:
    """Each variable's scores, with an AUC if it has the same two classes as in training."""
    predictions = probe.predict(data.features)
    scores = score_variables(predictions, data.labels, variables, ignore_label, episodes, units)
    for row, readout, truth in zip(scores, probe.readouts, data.labels.cpu().T, strict=True):
        kept = has_label(truth, ignore_label)
        classes = [] if readout.classes is None else readout.classes.tolist()
        if len(classes) == 2 and set(classes) == set(truth[kept].tolist()):
            features = data.features if probe.centre is None else data.features - probe.centre
            evidence, is_positive = (
                readout.log_odds(features).cpu()[kept],
                truth[kept] == classes[1],
            )
            row["auc"] = area_under_roc(evidence, is_positive)
            if units is not None:
                own = units.where(kept.numpy())
                left_out = left_out_scores.area_under_roc(
                    evidence.numpy(), is_positive.numpy(), own
                )
                row["auc"] = Jackknifed.of(row["auc"], left_out, own)
    return scores


def average_scores(scores: Sequence[Scores], variables: Sequence[Variable]) -> Scores:
    """`<score>/<category>` is a category's mean, and `<score>` the mean of those.

    As in the benchmark, a variable counts in each of its categories, and one without a category
    is left out. When none has a category, `<score>` is the mean over variables. AUC is averaged
    only if every variable with an accuracy has one, so that the two means can stand side by side.
    """
    averages: Scores = {}
    for name in dict.fromkeys(name for row in scores for name in row):
        if name.startswith("auc") and any("accuracy" in row and name not in row for row in scores):
            continue
        scored = [(v, row[name]) for v, row in zip(variables, scores, strict=True) if name in row]
        if name == "median_error":  # Each is in its own label's unit, so they have no mean.
            averages |= {f"{name}/{variable.name}": value for variable, value in scored}
            continue
        by_category: dict[str, list[float]] = {}
        for variable, value in scored:
            for category in variable.categories:
                by_category.setdefault(f"{name}/{category}", []).append(value)
        means = {key: mean_score(values) for key, values in by_category.items()}
        averages[name] = mean_score([*means.values()] or [value for _, value in scored])
        averages.update(means)
    return averages
