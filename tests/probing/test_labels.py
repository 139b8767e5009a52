import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from lightning_atlas.contracts import Variable
from lightning_atlas.errors import InputError
from lightning_atlas.probing.classifiers import Schedule
from lightning_atlas.probing.labels import NO_LABEL, label_doubts, refuse_unlabelled_marks
from lightning_atlas.probing.neighbours import knn_accuracy
from lightning_atlas.probing.probe import Protocol, fit_probe
from lightning_atlas.probing.readout import Labelled


def doubts(train, val, test, task="classification", ignore_label=None):
    splits = {"train": train, "val": val, "test": test}
    labels = {split: torch.tensor(values)[:, None] for split, values in splits.items()}
    refuse_unlabelled_marks(labels, variables := [Variable("state", task=task)], ignore_label)
    return label_doubts(labels, variables, ignore_label)


@pytest.mark.parametrize(
    ("train", "val", "test", "words"),
    [
        ([0, 1], [0, 1], [0, 1, 7, 9], ["test split has classes", "state = 7, 9 (50.0% of rows)"]),
        ([0, 1], [0, 1, 1, 2], [0, 1], ["val split has classes", "state = 2 (25.0% of rows)"]),
        ([255, 255, 255, 0, 1], [0, 1], [0, 1], ["state = 255 (60.0% of rows)", "ignore_label"]),
        ([3, 3], [3], [3], ["train split has only one value of state"]),
        ([0, 1], [0, 1], [1, 1], ["test split has only one value of state"]),
    ],
)
def test_each_fault_gets_one_message(train, val, test, words):
    (message,) = doubts(train, val, test)
    assert all(word in message for word in words)


@pytest.mark.parametrize("classes", [[0, 1, 2], [-1, 1], [-2, -1, 0, 1, 2], [-5, 95]])
def test_ordinary_classes_raise_no_doubt(classes):
    assert doubts(classes * 9, classes, classes[:1] + classes) == []


@pytest.mark.parametrize(
    ("train", "held_out", "task"),
    [
        ([-1, -1, 0, 1], [0, 1], "classification"),
        ([-1, 0, 1], [-1, 0, 1], "classification"),
        ([-1, 0], [-1, 0], "classification"),
        ([-1, 0, 1, 2], [-1, 0, 1, 2], "classification"),
        ([NO_LABEL, -1, 0, 1, 2], [0, 1, 2], "classification"),
        ([-1.0] * 9 + [2.5], [0.1, 0.7], "regression"),
    ],
)
def test_a_minus_one_that_looks_unlabelled_is_refused_until_the_user_says(train, held_out, task):
    with pytest.raises(InputError, match="ignore_label=-1"):
        doubts(train, held_out, held_out, task)
    assert doubts(train + held_out, held_out, held_out, task, ignore_label=-100) == []


def test_torchs_ignore_index_is_refused_too():
    labels = [-100, 0, 1, 2]
    with pytest.raises(InputError, match="ignore_label=-100"):
        doubts(labels, labels, labels)
    assert doubts(labels, labels, labels, ignore_label=-100) == []


def test_a_rare_class_may_be_missing_from_the_held_out_splits():
    assert doubts([0, 0, 1, 1, 2], [0, 1], [0, 1]) == []


def test_ignored_rows_raise_no_doubt():
    assert doubts([-1, -1, -1, 0, 2], [0, 2], [0, 2, -1], ignore_label=-1) == []


def test_doubts_about_continuous_labels():
    assert doubts([-1.0, 0.5, 2.5], [0.1, 0.7], [3.0, 4.0], "regression") == []
    (constant,) = doubts([0.5, 2.5], [0.1, 0.7], [3.0, 3.0], "regression")
    assert "test split has only one value" in constant


def test_many_variables_share_one_short_message():
    labels = {"train": torch.arange(2)[:, None].expand(2, 40)}
    labels["test"] = labels["train"] + 1
    (message,) = label_doubts(labels, [Variable(f"v{i}") for i in range(40)], None)
    assert "and 35 more" in message


def partly_labelled(rows):
    """Three variables, each of which lacks labels in rows of its own."""
    features = torch.randn(rows, 4, dtype=torch.float64)
    labels = (features[:, :3] + 0.5 * torch.randn(rows, 3) > 0).long()
    return Labelled(features, labels.where(torch.rand(rows, 3) < 0.6, -1))


def only_labelled(data, column):
    kept = data.labels[:, column] != -1
    return Labelled(data.features[kept], data.labels[kept][:, [column]])


@pytest.mark.parametrize("schedule", [Schedule(3), None])
def test_each_variable_is_fitted_as_if_its_unlabelled_rows_were_absent(schedule):
    train, val, protocol = partly_labelled(200), partly_labelled(80), Protocol(False, schedule)
    variables = [Variable("a"), Variable("b"), Variable("c", task="regression")]
    probe = fit_probe(train, val, variables, protocol, 0, ignore_label=-1)
    for column, variable in enumerate(variables):
        splits = only_labelled(train, column), only_labelled(val, column)
        (alone,) = fit_probe(*splits, [variable], protocol, 0).readouts
        torch.testing.assert_close(probe.readouts[column].weight, alone.weight, rtol=0, atol=1e-6)


def test_unlabelled_neighbours_do_not_vote():
    bank, held_out = partly_labelled(200), partly_labelled(80)
    expected = 0
    for column in range(3):
        features, labels = only_labelled(bank, column)
        peer = KNeighborsClassifier(5, metric="cosine").fit(features, labels[:, 0])
        expected += peer.score(*only_labelled(held_out, column)) / 3
    found = knn_accuracy(bank, held_out, [Variable(name) for name in "abc"], 5, ignore_label=-1)
    assert found == pytest.approx(expected)


def test_minus_one_is_real_only_where_the_data_says_so():
    labels = {"train": torch.tensor([[-1, -1], [0, 0], [1, 1]])}
    with pytest.raises(InputError, match="-1 of reward"):
        refuse_unlabelled_marks(labels, [Variable("a", is_signed=True), Variable("reward")], None)
