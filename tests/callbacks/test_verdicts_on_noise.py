"""F1 rises when guesses are spread over more classes, which is no sign of information."""

import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_atlas.callbacks import LinearProbe
from lightning_atlas.reporting.breakdowns import breakdowns
from lightning_atlas.reporting.scores import verdict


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
