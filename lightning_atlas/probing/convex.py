"""Probes that are solved to their optimum, with the penalty chosen on the validation split."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightning_atlas.probing.classifiers import class_indices
from lightning_atlas.probing.readout import Labelled, Readout, brier_scores
from lightning_atlas.probing.whitening import (
    covariance,
    feature_mean,
    ridged_factor,
    squared_scales,
)

# Strongest first, so that a tie goes to the simpler model.
RIDGE_PENALTIES = (1e3, 1e2, 1e1, 1e0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)
LOGISTIC_PENALTIES = (1e2, 1e1, 1e0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
_FEWEST_FIRING = 20
_CURVATURE = 0.1  # About that of the cross-entropy in a logit. It only affects the speed.


def fit_ridge(
    train: Labelled, val: Labelled, centre: Tensor | None = None, shared_scale: bool = False
) -> list[Readout]:
    """For each column, minimise `mean (w·x + b − y)² + penalty × ‖w‖²`, on standardised x.

    Validation chooses the penalty by squared errors, each limited to the labels' range, so that
    one wild row cannot. The readouts take features from which `centre` was subtracted.
    With `shared_scale`, all features are divided by one number.
    """
    mean, targets = feature_mean(train.features), train.labels.double()
    target_mean = targets.mean(0)
    gram = covariance(train.features, mean)
    scales = _squared_scales(train.features, gram, mean, shared_scale)
    cross = gram.new_zeros(len(mean), len(target_mean))
    for rows, values in zip(train.features.split(2048), targets.split(2048), strict=True):
        cross += (rows - mean).T @ (values - target_mean) / len(targets)

    factors = (ridged_factor(gram, penalty * scales) for penalty in RIDGE_PENALTIES)
    solutions = [torch.cholesky_solve(cross, factor) for factor in factors]
    weights = torch.stack(solutions)  # [penalties, features, variables]
    errors = (val.features - mean) @ weights + target_mean - val.labels
    labels = torch.cat([targets, val.labels])
    errors = errors.abs().minimum(labels.amax(0) - labels.amin(0))
    readouts, offset = [], mean if centre is None else mean - centre
    for column, best in enumerate(errors.square().mean(1).argmin(0)):
        weight = weights[best, None, :, column]
        readouts.append(Readout(weight, target_mean[column] - weight @ offset))
    return readouts


def fit_logistic(train: Labelled, val: Labelled, shared_scale: bool = False) -> list[Readout]:
    """For each column, minimise `mean cross-entropy + penalty × ‖W‖² / 2` with L-BFGS.

    The features are first standardised, so their scale has no effect. With `shared_scale`, they
    are all divided by one number.
    """
    mean = feature_mean(train.features).to(train.features)
    gram = covariance(train.features, mean)
    scale = _squared_scales(train.features, gram, mean, shared_scale).rsqrt()
    correlation = gram.mul_(scale).mul_(scale[:, None])
    scale = scale.to(train.features)
    scaled = (Labelled((split.features - mean).mul_(scale), split.labels) for split in (train, val))
    return [
        replace(fit, weight=fit.weight * scale, bias=fit.bias - fit.weight @ (scale * mean))
        for fit in _logistic_path(next(scaled), next(scaled), correlation)
    ]


def _squared_scales(features: Tensor, gram: Tensor, mean: Tensor, is_shared: bool) -> Tensor:
    """A unit that seldom fires has too low a variance by chance, and would get a huge weight."""
    scales = squared_scales(gram, mean)
    if is_shared:
        return scales.mean().expand_as(scales)
    rest = features.amin(0)
    firing = sum((rows > rest).sum(0) for rows in features.split(2048))
    return scales * (_FEWEST_FIRING / torch.as_tensor(firing).clamp(1, _FEWEST_FIRING)) ** 2


def _logistic_path(train: Labelled, val: Labelled, correlation: Tensor) -> list[Readout]:
    """Each column keeps the penalty with the best Brier score on `val`.

    All are tried, since a signal in directions of little variance shows only at the weakest.
    """
    classes, counts = zip(*(c.unique(return_counts=True) for c in train.labels.T), strict=True)
    targets, val_targets = (class_indices(classes, split.labels).T for split in (train, val))
    zeros = train.features.new_zeros
    paths = [
        [(torch.inf, Readout(zeros(len(own), len(correlation)), sizes.to(zeros(())).log(), own))]
        for own, sizes in zip(classes, counts, strict=True)
    ]
    for penalty in LOGISTIC_PENALTIES:
        factor = ridged_factor(_CURVATURE * correlation, penalty).to(train.features)
        for path, own, known in zip(paths, targets, val_targets, strict=True):
            fit = _minimise(path[-1][1], train.features, own, penalty, factor)
            error = brier_scores(torch.addmm(fit.bias, val.features, fit.weight.T), known).mean()
            # Validation rows of one class would favour a constant guess, so they get no say.
            has_say = len(known[known >= 0].unique()) > 1
            path.append((float(error) if has_say else abs(penalty - 1e-3), fit))
    return [min(path, key=lambda step: step[0])[1] for path in paths]


def _minimise(
    start: Readout, features: Tensor, targets: Tensor, penalty: float, factor: Tensor
) -> Readout:
    """It searches over `weight @ factor`, in which the loss curves about equally every way."""
    mixed, bias = (start.weight @ factor).requires_grad_(), start.bias.clone().requires_grad_()
    # Separable classes have a tiny loss, and fixed tolerances would stop far from its optimum.
    size = min(float(cross_entropy(torch.addmm(start.bias, features, start.weight.T), targets)), 1)
    optimizer = torch.optim.LBFGS(
        [mixed, bias],
        max_iter=1000,
        tolerance_grad=1e-5 * size,
        tolerance_change=max(torch.finfo(features.dtype).eps, 1e-10) * size,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def weight() -> Tensor:
        return torch.linalg.solve_triangular(factor, mixed, upper=False, left=False).contiguous()

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(torch.addmm(bias, features, (own := weight()).T), targets)
        loss = loss + penalty / 2 * own.square().sum()
        loss.backward()
        mixed.grad = mixed.grad.contiguous()  # type: ignore[union-attr]
        return loss.detach()

    optimizer.step(objective)
    return Readout(weight().detach(), bias.detach(), start.classes)
