import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression

from lightning_atlas.contracts import Variable
from lightning_atlas.probing.closed_form import scores_by_size, single_feature_shares
from lightning_atlas.probing.readout import Labelled

VARIABLES = [Variable("class"), Variable("value", task="regression")]


def splits(seed, num_classes):
    """Unequal classes and scales, and a shift between the splits."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(500, 6, generator=generator, dtype=torch.float64)
    hidden[300:] += 0.3
    features = (
        hidden[:, :5] @ torch.randn(5, 5, generator=generator).double() * 3 ** torch.arange(5)
    )
    classes = 10 * (hidden[:, -num_classes:] + torch.arange(num_classes) / 3).argmax(1)
    labels = torch.stack([classes, hidden.sum(1)], dim=1)
    return Labelled(features[:300] + 7, labels[:300]), Labelled(features[300:] + 7, labels[300:])


@given(st.integers(0, 1000), st.integers(2, 5))
def test_probes_equal_scikit_learns(seed, num_classes):
    train, test = splits(seed, num_classes)
    train.labels[:40, 0] = test.labels[:40, 1] = -1
    found = scores_by_size(train, test, VARIABLES, [1, 4], ignore_label=-1)
    for size, (of_class, of_value) in zip([1, 4], found, strict=True):
        x, new = train.features[:, :size], test.features[:, :size]
        lda = LinearDiscriminantAnalysis(solver="lsqr").fit(x[40:], train.labels[40:, 0])
        line = LinearRegression().fit(x, train.labels[:, 1])
        assert of_class["accuracy"] == pytest.approx(lda.score(new, test.labels[:, 0]))
        assert of_value["r2"] == pytest.approx(line.score(new[40:], test.labels[40:, 1]))


def share_removed(inputs, targets):
    """The first 300 rows are for training."""
    predicted = LinearRegression().fit(inputs[:300], targets[:300]).predict(inputs[300:])
    errors = (
        np.square(targets[300:] - guess).sum() for guess in (predicted, targets[:300].mean(0))
    )
    return 1 - np.divide(*errors)


@given(st.integers(0, 1000), st.integers(2, 5))
def test_shares_equal_regressions_on_one_feature(seed, num_classes):
    train, test = splits(seed, num_classes)
    features, labels = (np.concatenate(both) for both in zip(train, test, strict=True))
    one_hot = (labels[:, :1] == np.unique(labels[:, 0])).astype(float)
    of_class = single_feature_shares(train.columns([0]), test.columns([0]), "classification")
    of_value = single_feature_shares(train.columns([1]), test.columns([1]), "regression")
    for i, feature in enumerate(features.T[:, :, None]):
        assert of_class["explained"][i] == pytest.approx(share_removed(feature, one_hot))
        assert of_class["separation"][i] == pytest.approx(share_removed(one_hot, feature))
        assert of_value["explained"][i] == pytest.approx(share_removed(feature, labels[:, 1]))


def test_constant_repeated_and_perfect_features_and_an_unseen_class():
    classes = torch.arange(60.0) % 3
    features = torch.stack([torch.full([60], 0.1), classes, classes], dim=1)
    train = Labelled(features, torch.stack([classes, classes], dim=1))
    test = Labelled(features, train.labels.clone())
    test.labels[:6, 0] = 9
    constant, whole = scores_by_size(train, test, VARIABLES, [1, 3])
    assert (constant[0]["accuracy"], constant[1]["r2"]) == pytest.approx((0.3, 0))
    assert (whole[0]["accuracy"], whole[1]["r2"]) == pytest.approx((0.9, 1))
    shares = single_feature_shares(train.columns([0]), test.columns([0]), "classification")
    assert shares["separation"].tolist() == pytest.approx([0, 0.9, 0.9])
    assert shares["explained"][0] == 0
