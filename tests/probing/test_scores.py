import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from lightning_atlas.contracts import Variable
from lightning_atlas.data.atari.annotations import game_annotations
from lightning_atlas.probing.intervals import mean_interval
from lightning_atlas.probing.probe import Probe
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.scores import (
    area_under_roc,
    average_scores,
    classification_scores,
    regression_scores,
    score_probe,
    score_variables,
)


@pytest.mark.parametrize("index", [0, 1])
def test_scores_are_the_benchmarks(reference, index):
    case = reference("probe_scores.json")[index]
    categories = {row.variable: row.categories for row in game_annotations(case["game"], None)[1]}
    variables = [Variable(name, categories[name]) for name in case["labels"]]
    labels = torch.tensor(list(case["labels"].values())).T
    predictions = [torch.tensor(case["predictions"][variable.name]) for variable in variables]
    found = average_scores(score_variables(predictions, labels, variables), variables)
    expected = case["expected"]
    by_category = {name[3:]: value for name, value in found.items() if name.startswith("f1/")}
    assert by_category == pytest.approx(expected["f1_by_category"], abs=1e-6)
    assert found["f1"] == pytest.approx(expected["f1"], abs=1e-6)
    assert found["accuracy"] == pytest.approx(expected["accuracy"], abs=1e-6)


LABEL = st.sampled_from([-(2**40), -1, 0, 3, 255])


@given(st.lists(st.tuples(LABEL, LABEL), min_size=1, max_size=30))
def test_classification_scores_are_scikit_learns(rows):
    predictions, labels = torch.tensor(rows).T
    expected = {
        "f1": metrics.f1_score(labels, predictions, average="weighted"),
        "accuracy": metrics.accuracy_score(labels, predictions),
    }
    assert classification_scores(predictions, labels) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_regression_scores_are_scikit_learns_in_any_unit(unit):
    labels = torch.randn(50, dtype=torch.float64) * unit
    predictions = labels + torch.randn(50) * unit / 2
    expected = {
        "r2": metrics.r2_score(labels, predictions),
        "mse": metrics.mean_squared_error(labels, predictions),
        "median_error": metrics.median_absolute_error(labels, predictions),
    }
    assert regression_scores(predictions, labels) == pytest.approx(expected, rel=1e-6, abs=0)


def test_without_categories_every_variable_of_a_task_counts_equally():
    variables = [Variable("a"), Variable("b"), Variable("c", task="regression")]
    found = average_scores([{"f1": 0.25}, {"f1": 0.75}, {"r2": 0.1}], variables)
    assert found == {"f1": 0.5, "r2": 0.1}


@given(st.lists(st.tuples(st.sampled_from([-1e9, -1.0, 0.0, 50.0, 51.0]), st.booleans())))
def test_auc_is_scikit_learns_with_ties_and_confident_predictions(rows):
    evidence, truth = map(torch.tensor, zip(*rows, (0.0, True), (50.0, False), strict=True))
    assert area_under_roc(evidence, truth) == pytest.approx(metrics.roc_auc_score(truth, evidence))


def test_a_probe_has_an_auc_for_labelled_rows_of_variables_with_its_two_classes():
    features, centre = torch.randn(60, 4), torch.randn(4)
    known = [[3, 7], [0, 1, 2], [0, 1], [0, 1]]
    scored = [[-1, 3, 7], [0, 1, 2], [1, 1, 1], [0, 1, 2]]
    readouts = [
        Readout(torch.randn(len(c), 4), torch.randn(len(c)), torch.tensor(c)) for c in known
    ]
    labels = torch.tensor(scored).T.repeat(20, 1)
    variables = [Variable(name) for name in "abcd"]
    scores = score_probe(Probe(readouts, centre), Labelled(features, labels), variables, -1)

    kept = labels[:, 0] != -1
    chances = ((features - centre) @ readouts[0].weight.T + readouts[0].bias).double().softmax(1)
    expected = metrics.roc_auc_score(labels[kept, 0], chances[kept, 1])
    assert [row.get("auc") for row in scores] == [pytest.approx(expected), None, None, None]
    assert "auc" not in average_scores(scores, variables)
    assert average_scores(scores[:1], variables[:1])["auc"] == pytest.approx(expected)


def test_equal_gains_in_accuracy_give_no_interval():
    def accuracy(hits):
        return classification_scores((torch.arange(200) < hits).long(), torch.ones(200).long())

    gains = [accuracy(hits + 6)["accuracy"] - accuracy(hits)["accuracy"] for hits in (121, 141)]
    assert mean_interval([gains]) is None
