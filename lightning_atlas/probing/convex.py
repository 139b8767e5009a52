"""Probes that are solved to their optimum, with the penalty chosen on the validation split."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.whitening import covariance, feature_mean, mean_variance

# Strongest first, so that a tie goes to the simpler model.
RIDGE_PENALTIES = (1e3, 1e2, 1e1, 1e0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8)
LOGISTIC_PENALTIES = (1e-2, 1e-3, 1e-4, 1e-5)


def fit_ridge(train: Labelled, val: Labelled) -> list[Readout]:
    """For each column, minimise `mean (w·x + b − y)² + penalty × mean feature variance × ‖w‖²`."""
    mean, targets = feature_mean(train.features), train.labels.double()
    target_mean = targets.mean(0)
    gram = covariance(train.features, mean)
    variances, scale = gram.diagonal().clone(), mean_variance(gram)
    cross = gram.new_zeros(len(mean), len(target_mean))
    for rows, values in zip(train.features.split(2048), targets.split(2048), strict=True):
        cross += (rows - mean).T @ (values - target_mean) / len(targets)

    solutions = []
    for penalty in RIDGE_PENALTIES:
        gram.diagonal().copy_(variances + penalty * scale)
        solutions.append(torch.cholesky_solve(cross, torch.linalg.cholesky(gram)))
    weights = torch.stack(solutions)  # [penalties, features, variables]
    errors = (val.features - mean) @ weights + target_mean - val.labels
    readouts = []
    for column, best in enumerate(errors.square().mean(1).argmin(0)):
        weight = weights[best, None, :, column]
        readouts.append(Readout(weight, target_mean[column] - weight @ mean))
    return readouts


def fit_logistic(train: Labelled, val: Labelled) -> list[Readout]:
    """For each column, minimise `mean cross-entropy + penalty × ‖W‖² / 2` with L-BFGS.

    Every step reads the whole split, so this suits few features, of about unit variance.
    """
    features = train.features.double()
    readouts = []
    for labels, val_labels in zip(train.labels.T, val.labels.T, strict=True):
        classes, targets = labels.unique(return_inverse=True)
        weight = features.new_zeros(len(classes), features.shape[1])
        path = [Readout(weight, features.new_zeros(len(classes)), classes)]
        for penalty in LOGISTIC_PENALTIES:
            path.append(_minimise(path[-1], features, targets, penalty))
        correct = [int((fit.predict(val.features) == val_labels).sum()) for fit in path[1:]]
        readouts.append(path[1 + correct.index(max(correct))])
    return readouts


def _minimise(start: Readout, features: Tensor, targets: Tensor, penalty: float) -> Readout:
    weight, bias = (tensor.clone().requires_grad_() for tensor in (start.weight, start.bias))
    optimizer = torch.optim.LBFGS(
        [weight, bias],
        max_iter=1000,
        tolerance_grad=1e-6,
        tolerance_change=1e-12,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = cross_entropy(torch.addmm(bias, features, weight.T), targets)
        loss = loss + penalty / 2 * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return Readout(weight.detach(), bias.detach(), start.classes)
