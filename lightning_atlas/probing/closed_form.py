"""Linear probes that need no iteration and no tuning, so that hundreds of them cost little."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_atlas.contracts import Variable
from lightning_atlas.probing.labels import columns_to_fit_together, labelled_rows
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.scores import Scores, score_variables
from lightning_atlas.spectral.spectrum import leading_directions

_SHRINKAGE = 1e-6  # Keeps the discriminants finite where a feature is constant within each class.
_ROUNDING = 1e-13  # A feature that varies by less than this share of its square is constant.


def scores_by_size(
    train: Labelled,
    held_out: Labelled,
    variables: Sequence[Variable],
    sizes: Sequence[int],
    ignore_label: int | None = None,
) -> list[list[Scores]]:
    """`[sizes][variables]`: held-out scores of a probe on the first d features, for each size d.

    A continuous label gets least squares, and a class label linear discriminant analysis. Both
    have an intercept, and depend only on the span of the features, not on their scale.
    """
    predictions: list[dict[int, Tensor]] = [{} for _ in sizes]
    for columns in columns_to_fit_together(train.labels, variables, ignore_label):
        features, labels = labelled_rows(train.columns(columns), ignore_label)
        known, new = _centred(features, held_out.features)
        is_continuous = variables[columns[0]].task == "regression"
        readouts = _least_squares if is_continuous else _discriminants
        for predicted, size in zip(predictions, sizes, strict=True):
            white = _whitening(known[:, :size])
            inputs, fitted = new[:, :size] @ white, readouts(known[:, :size] @ white, labels)
            predicted |= {c: fit.predict(inputs) for c, fit in zip(columns, fitted, strict=True)}
    in_order = ([predicted[column] for column in sorted(predicted)] for predicted in predictions)
    return [score_variables(found, held_out.labels, variables, ignore_label) for found in in_order]


def single_feature_shares(train: Labelled, held_out: Labelled, task: str) -> dict[str, Tensor]:
    """How each feature alone relates to one column of labels. Each result is `[features]`.

    `explained` is the share of the label's held-out squared error that a least-squares line in
    the feature removes, against guessing the training mean. Classes count as one-hot vectors.
    `separation`, for classes, is the same with the roles swapped: the share of the feature's
    squared error that its class means remove, which is the correlation ratio η².
    """
    known, new = _centred(train.features, held_out.features)
    variances = known.square().mean(0).clamp(min=torch.finfo(known.dtype).tiny)
    if task == "regression":
        mean = train.labels.double().mean()
        slopes = (known * (train.labels - mean)).mean(0) / variances
        return {"explained": _share_removed(held_out.labels - mean, slopes * new)}

    classes, indices = torch.cat([train.labels, held_out.labels])[:, 0].unique(return_inverse=True)
    indices, new_indices = indices.split([len(known), len(new)])
    priors, means = _class_means(known, indices, len(classes))
    slopes = priors[:, None] * means / variances
    # The squared distances to the one-hot vectors, expanded so that those are never formed.
    error = (1 - 2 * priors[new_indices] + priors @ priors).mean()
    gain = 2 * new * (slopes[new_indices] - priors @ slopes) - new.square() * slopes.square().sum(0)
    return {
        "explained": _ratio(gain.mean(0), error),
        "separation": _share_removed(new, means[new_indices]),
    }


def _centred(known: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float64, less the mean of `known`. Columns that are constant there become 0."""
    mean = known.double().mean(0)
    varies = (known - mean).square().mean(0) > _ROUNDING * mean.square()
    return (known - mean) * varies, (new - mean) * varies


def _whitening(centred: Tensor) -> Tensor:
    variances, directions = leading_directions(centred.T @ centred / len(centred))
    return directions * variances.rsqrt()


def _least_squares(white: Tensor, labels: Tensor) -> Iterator[Readout]:
    for column in labels.double().T:
        mean = column.mean(0, keepdim=True)
        yield Readout((column - mean)[None] @ white / len(white), mean)


def _discriminants(white: Tensor, labels: Tensor) -> Iterator[Readout]:
    total = (1 + _SHRINKAGE) * torch.eye(white.shape[1]).to(white)
    for column in labels.T:
        classes, indices = column.unique(return_inverse=True)
        priors, means = _class_means(white, indices, len(classes))
        weight = torch.linalg.solve(total - means.T @ (priors[:, None] * means), means.T).T
        yield Readout(weight, priors.log() - (weight * means).sum(1) / 2, classes)


def _class_means(features: Tensor, indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each class's share of the rows, and its `[classes, features]` means: 0 if it has no rows."""
    sizes = indices.bincount(minlength=count).to(features)
    sums = features.new_zeros(count, features.shape[1]).index_add_(0, indices, features)
    return sizes / len(features), sums / sizes.clamp(min=1)[:, None]


def _share_removed(values: Tensor, predictions: Tensor) -> Tensor:
    error = values.square().mean(0)
    return _ratio(error - (values - predictions).square().mean(0), error)


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return (part / whole).where(whole > 0, 0)
