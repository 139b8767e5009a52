"""F1 and accuracy follow how guesses are spread over the classes, even without information."""

import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_atlas.callbacks import DistributionShift, FeatureMonitor, LinearProbe
from lightning_atlas.callbacks.base.outcome import scores_beside
from lightning_atlas.contracts import Variable
from lightning_atlas.errors import AtlasWarning
from lightning_atlas.probing.jackknife import Units
from lightning_atlas.probing.scores import score_variables
from lightning_atlas.reporting.breakdowns import breakdowns
from lightning_atlas.reporting.scores import verdict
from lightning_atlas.results import Score


class Projection(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 4)

    def forward(self, inputs):
        return self.layer(inputs)

    def test_step(self, batch, batch_idx): ...


def f1_verdicts(make_trainer, module, labels_of):
    inputs = {split: torch.randn(400, 64) for split in ("train", "val", "test")}
    loaders = {f"{split}_loader": [(rows, labels_of(rows))] for split, rows in inputs.items()}
    probe = LinearProbe(baseline=False, **loaders)
    make_trainer(callbacks=probe).test(module, DataLoader([0]), verbose=False)
    tables = [part for part in breakdowns(probe.findings) if part.metric.endswith("probe/f1")]
    return [verdict(score) for table in tables for score in table.rows.values()]


@pytest.mark.parametrize("classes", [2, 5])
def test_labels_of_pure_noise_rarely_get_a_verdict_on_f1(make_trainer, classes):
    found = f1_verdicts(make_trainer, Projection(), lambda _: torch.randint(classes, (400, 20)))
    assert len(found) == 40
    assert found.count("better") + found.count("worse") <= 4 < found.count("within chance")


def test_labels_that_the_model_knows_are_still_better(make_trainer):
    module = Projection()
    with torch.no_grad():
        module.layer.weight.copy_(torch.eye(4, 64))
    found = f1_verdicts(make_trainer, module, lambda rows: (rows[:, :4] > 0).long())
    assert found == ["better"] * 8


class LastColumns(Projection):
    def forward(self, inputs):
        return inputs[:, 2:]


class FirstColumns(Projection):
    def forward(self, inputs):
        return inputs[:, :2]

    def untrained_copy(self):
        return LastColumns()


def test_neighbours_without_information_are_not_worse_for_being_alike(make_trainer):
    """Among repeated rows a vote is a single guess, which strays from the commonest class."""

    def batches(repeats):
        inputs = torch.randn(4000 // repeats, 64).repeat_interleave(repeats, 0)
        inputs[:, 2:] = torch.randn(4000, 62)
        return [(inputs, (torch.rand(4000 // repeats) < 0.25).long().repeat_interleave(repeats))]

    loaders = {"train_loader": batches(20), "val_loader": batches(1), "test_loader": batches(1)}
    monitor = FeatureMonitor(baseline=False, **loaders)
    make_trainer(callbacks=monitor).test(FirstColumns(), DataLoader([0]), verbose=False)
    score = monitor.findings.scores["knn/accuracy"]
    assert score.value < score.control - 0.05
    assert verdict(score) == "within chance"


def test_offsets_between_splits_earn_noise_no_verdict_in_regression(make_trainer):
    loaders = {
        f"{split}_loader": [
            (torch.randn(200, 64) + 2 * torch.randn(64), torch.randn(200, 40) + torch.randn(40))
        ]
        for split in ("train", "val", "test")
    }
    probe = LinearProbe(task="regression", baseline=False, **loaders)
    make_trainer(callbacks=probe).test(Projection(), DataLoader([0]), verbose=False)
    (table,) = (part for part in breakdowns(probe.findings) if part.metric == "probe/r2")
    found = [verdict(score) for score in table.rows.values()]
    assert len(found) == 40
    assert found.count("better") + found.count("worse") <= 4


@pytest.mark.parametrize("name", ["r2", "mse", "median_error"])
def test_a_real_fit_beats_one_that_has_drifted(name):
    truth, units = torch.randn(400, 1), Units.blocks(400)
    variables, guesses = [Variable("y", task="regression")], truth[:, 0] + 0.1 * torch.randn(400)
    found = (score_variables([guesses + shift], truth, variables, units=units) for shift in (0, 2))
    good, drifted = ({name: Score(own[name], "", name == "r2")} for (own,) in found)
    assert verdict(scores_beside(good, drifted, {})[name]) == "better"
    assert verdict(scores_beside(drifted, good, {})[name]) == "worse"


def test_a_warning_of_shifted_data_names_that_data(make_trainer):
    def loaders(test_classes):
        classes = {"train": 2, "val": 2, "test": test_classes}
        return {
            f"{split}_loader": [(torch.randn(50, 64), torch.arange(50) % count)]
            for split, count in classes.items()
        }

    callbacks = [LinearProbe(**loaders(2)), DistributionShift(name="clinic", **loaders(1))]
    with pytest.warns(AtlasWarning, match="On clinic: .* only one value"):
        make_trainer(callbacks=callbacks).test(Projection(), DataLoader([0]), verbose=False)


@pytest.mark.parametrize(("task", "metric"), [("regression", "r2"), ("classification", "auc")])
def test_the_labels_of_each_person_are_not_taken_for_sorted_classes(make_trainer, task, metric):
    """Blocks with a share of every person would be near copies, and show almost no error."""

    def people():
        inputs, labels = torch.randn(30, 64), torch.randn(30, 40)
        rows = inputs.repeat_interleave(20, 0) + 0.1 * torch.randn(600, 64)
        labels = labels if task == "regression" else (labels > 0).long()
        return [(rows, labels.repeat_interleave(20, 0))]

    loaders = {f"{split}_loader": people() for split in ("train", "val", "test")}
    probe = LinearProbe(task=task, baseline=False, **loaders)
    make_trainer(callbacks=probe).test(Projection(), DataLoader([0]), verbose=False)
    (table,) = (part for part in breakdowns(probe.findings) if part.metric == f"probe/{metric}")
    found = [verdict(score) for score in table.rows.values()]
    assert len(found) == 40
    assert found.count("better") + found.count("worse") <= 4
