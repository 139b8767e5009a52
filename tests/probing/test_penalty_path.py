import pytest
import torch
from sklearn.linear_model import LogisticRegression

from lightning_atlas.contracts import Variable
from lightning_atlas.probing.classifiers import Schedule
from lightning_atlas.probing.penalty_path import fit_penalty_path
from lightning_atlas.probing.probe import Protocol, fit_probe
from lightning_atlas.probing.readout import Labelled
from lightning_atlas.probing.stack import ClassifierStack


def imbalanced(rows, width, separation):
    """Three classes in the ratio 16:3:1, which differ in the first three features."""
    labels = torch.multinomial(torch.tensor([16.0, 3, 1]), rows, replacement=True)
    return Labelled(
        torch.randn(rows, width) + separation * torch.eye(width)[labels], labels[:, None]
    )


def accuracy(predictions, data):
    return (predictions == data.labels[:, 0]).double().mean().item()


def test_penalised_steps_reach_scikit_learns_optimum():
    features, labels = imbalanced(200, 5, separation=1.5)
    stack = ClassifierStack([3], features)
    stack.train(features, labels, torch.arange(200).expand(600, -1), [0.1], 1e-8, 0.05, anneal=True)
    peer = LogisticRegression(C=1 / (200 * 0.05), tol=1e-9).fit(features.double(), labels[:, 0])
    expected = torch.as_tensor(peer.coef_).float()
    torch.testing.assert_close(stack.parameters(0)[0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("epochs", [4, 100])
@pytest.mark.parametrize(("rows", "width"), [(300, 4), (2000, 8), (1000, 100)])
def test_the_score_is_that_of_tuned_logistic_regression_at_any_conditioning(epochs, rows, width):
    splits = [imbalanced(count, width, separation=2) for count in (rows, 500, 3000)]
    peers = [
        LogisticRegression(C=c).fit(splits[0].features, splits[0].labels[:, 0])
        for c in (0.01, 0.1, 1, 100)
    ]
    expected = max(peers, key=lambda peer: peer.score(*splits[1])).score(*splits[2])
    mixing = torch.linalg.qr(torch.randn(width, width)).Q * torch.logspace(-3, -4, width)
    train, val, test = (Labelled(features @ mixing + 1, labels) for features, labels in splits)
    probe = fit_probe(train, val, [Variable("v")], Protocol(True, Schedule(epochs)), seed=0)
    assert accuracy(probe.predict(test.features)[0], test) > expected - 0.02


@pytest.mark.parametrize("epochs", [1, 4, 100])
def test_features_without_information_score_as_the_majority_class(epochs):
    train, val, test = (imbalanced(rows, 200, separation=0) for rows in (300, 500, 2000))
    (readout,) = fit_penalty_path(train, val, Schedule(epochs), seed=0)
    assert accuracy(readout.predict(test.features), test) > accuracy(0, test) - 0.01


def test_the_path_starts_at_the_log_frequencies():
    train = imbalanced(300, 4, separation=3)
    misleading = Labelled(10 * torch.eye(4)[[1, 1, 2]], torch.tensor([[0], [0], [1]]))
    (readout,) = fit_penalty_path(train, misleading, Schedule(1), seed=0)
    assert not readout.predict(train.features).any()
    assert readout.weight.any()  # It still ranks rows, so its AUC is not exactly 0.5.
    torch.testing.assert_close(readout.bias.exp(), train.labels[:, 0].bincount() / 300)


def test_a_validation_split_of_one_class_does_not_choose_the_constant_guess():
    train, test = imbalanced(600, 4, separation=2.5), imbalanced(2000, 4, separation=2.5)
    val = Labelled(*(tensor[test.labels[:, 0] == 0] for tensor in test))
    (readout,) = fit_penalty_path(train, val, Schedule(), seed=0)
    assert accuracy(readout.predict(test.features), test) > 0.93


def test_the_whitened_probe_converges_on_few_rows():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(1150) % 3
    latent = torch.randn(1150, 40, generator=generator)
    latent[:, :3] = 0.1 * latent[:, :3] + torch.eye(3)[labels]
    features = latent @ torch.randn(40, 128, generator=generator)
    train, val, test = map(
        Labelled, *(x.split([120, 30, 1000]) for x in (features, labels[:, None]))
    )
    probe = fit_probe(train, val, [Variable("y")], Protocol(True, Schedule(10)), 0)
    assert (probe.predict(test.features)[0] == test.labels[:, 0]).float().mean() > 0.98
