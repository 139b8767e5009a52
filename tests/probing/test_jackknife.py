import pickle
from itertools import permutations

import numpy as np
import pytest
import torch
from scipy import signal, stats
from sklearn.metrics import f1_score, mean_squared_error, r2_score

from lightning_atlas.contracts import Variable
from lightning_atlas.probing import left_out_scores
from lightning_atlas.probing.jackknife import Units, difference_error
from lightning_atlas.probing.probe import Probe
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.scores import average_scores, score_probe, score_variables


def accuracy_error(first, second, units, labels=None):
    """Each model is given by whether it is right in each row."""
    labels = torch.ones(len(first), 1).long() if labels is None else labels
    scores = (
        score_variables([torch.tensor(right).long()], labels, [Variable("x")], -1, units=units)
        for right in (first, second)
    )
    return difference_error(*(found["accuracy"] for (found,) in scores))


@pytest.mark.parametrize(("rows", "tolerance"), [(150, 1e-9), (5000, 0.15)])
def test_independent_rows_give_the_paired_standard_error(rows, tolerance):
    rng = np.random.default_rng(0)
    first = np.sort(rng.random(rows) < 0.7)
    second = first ^ (rng.random(rows) < 0.1)
    expected = stats.sem(first.astype(float) - second)
    found = accuracy_error(first, second, Units.of("rows", range(rows)))
    assert found == pytest.approx(expected, rel=tolerance)


def test_each_left_out_score_is_the_score_of_the_other_episodes():
    episodes = torch.arange(7).repeat_interleave(torch.tensor([9, 30, 12, 20, 14, 25, 10]))
    features = torch.randn(120, 3).round()  # So that the AUC meets ties.
    noisy = features + torch.randn(120, 3)
    labels = torch.stack([noisy.argmax(1), noisy[:, 0] > 0, noisy[:, 1] + 1000], 1).double()
    labels[:4, 0], labels[::5, :2], labels[9:39, 2] = 8, -1, -1
    variables = [Variable("a", ("p", "q")), Variable("b", ("q",)), Variable("c", task="regression")]
    probe = Probe(
        [
            Readout(torch.eye(3), torch.zeros(3), torch.arange(3)),
            Readout(torch.eye(3)[[2, 0]], torch.zeros(2), torch.arange(2)),
            Readout(torch.eye(3)[1:2], torch.tensor([1000.0])),
        ]
    )

    def scores(rows, units=None):
        data = Labelled(features[rows], labels[rows])
        found = score_probe(probe, data, variables, -1, episodes[rows], units)
        del found[2]["median_error"]  # It is smoothed, and the next test checks its interval.
        return average_scores(found, variables) | {"auc": found[1]["auc"]}

    whole = pickle.loads(pickle.dumps(scores(episodes >= 0, Units.of("episodes", episodes))))
    assert whole == scores(episodes >= 0)
    for episode in range(7):
        left_out = {name: score.left_out.values[episode] for name, score in whole.items()}
        assert left_out == pytest.approx(scores(episodes != episode), rel=1e-5)


@pytest.mark.parametrize("rows", [150, 1000])
def test_equally_good_median_errors_differ_by_two_errors_one_time_in_twenty(rows):
    units, variables = Units.of("rows", np.arange(rows)), [Variable("y", task="regression")]
    labels, ratios = torch.zeros(rows, 1), []
    for guesses in torch.randn(400, 2, rows):
        first, second = (
            score_variables([own], labels, variables, units=units)[0]["median_error"]
            for own in guesses
        )
        ratios.append(abs(first - second) / difference_error(first, second))
    assert 0.02 < np.mean(np.array(ratios) > 2) < 0.08


@pytest.mark.parametrize("noise", [1e-4, 3e-3, 3e-2])
def test_nearly_equal_guesses_rarely_differ_in_their_median_error(noise):
    units, variables = Units.blocks(200), [Variable("y", task="regression")]
    outside = 0
    for labels in torch.randn(200, 200, 1):
        first, second = (
            score_variables([own], labels, variables, units=units)[0]["median_error"]
            for own in noise * torch.randn(2, 200)
        )
        outside += abs(first - second) > 2.26 * difference_error(first, second)
    assert outside <= 12


@pytest.mark.parametrize("kind", ["episodes", "blocks"])
def test_the_error_matches_the_spread_between_samples_of_dependent_rows(kind):
    """Two equally good models, whose mistakes come in runs of dozens of rows."""
    noise = np.random.default_rng(0).normal(size=(200, 2, 1200))
    if kind == "episodes":
        units = Units.of(kind, np.repeat(range(8), [50, 50, 100, 100, 150, 200, 250, 300]))
        right = noise + noise[..., :8][..., units.parts] > 0
    else:
        units, right = Units.blocks(1200), signal.lfilter([1], [1, -0.98], noise) > 0
    differences = right[:, 0].mean(1) - right[:, 1].mean(1)
    errors = np.array([accuracy_error(*pair, units) for pair in right])
    assert 0.9 < np.sqrt(np.mean(errors**2)) / differences.std() < 1.3
    assert 0.6 < np.mean(abs(differences) <= errors) < 0.8
    assert accuracy_error(*right[0], Units.of("rows", range(1200))) < differences.std() / 3


def test_the_chance_level_is_that_of_shuffled_guesses():
    labels = torch.multinomial(torch.tensor([0.6, 0.3, 0.1]), 2000, True)[:, None]
    guesses, units = labels[:, 0].where(torch.rand(2000) < 0.6, 2), Units.blocks(2000)
    (found,) = score_variables([guesses], labels, [Variable("x")], units=units)
    shuffled = [
        f1_score(labels, guesses[torch.randperm(2000)], average="weighted") for _ in range(40)
    ]
    assert found["f1"].left_out.chance == pytest.approx(np.mean(shuffled), abs=0.005)
    assert found["f1"] > found["f1"].left_out.chance + 0.2
    every_match = (labels == guesses).double().mean()
    assert found["accuracy"].left_out.chance == pytest.approx(float(every_match), abs=0.005)


def test_only_the_units_that_have_labels_count():
    right, units = np.arange(60) % 7 < 3, Units.of("groups", np.arange(60) // 10)
    labels = torch.ones(60, 1).long()
    labels[:10] = -1
    assert accuracy_error(right, ~right, units, labels) > 0
    labels[:20] = -1
    assert accuracy_error(right, ~right, units, labels) is None


def test_the_chance_level_of_a_regression_is_the_mean_over_all_shuffles():
    guesses, truth = np.random.default_rng(0).normal([[1], [3]], [[2], [1]], size=(2, 6))
    found = left_out_scores.regression_scores(guesses, truth, Units.blocks(6, 6))
    orders = list(map(list, permutations(range(6))))
    for name, metric in (("mse", mean_squared_error), ("r2", r2_score)):
        expected = metric(np.tile(truth, len(orders)), guesses[orders].ravel())
        assert found[name].chance == pytest.approx(expected)
