"""The whitened probe with fewer training rows than features."""

import pytest
import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from lightning_atlas.callbacks import LinearProbe
from lightning_atlas.errors import AtlasWarning

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")


class Pixels(LightningModule):
    def forward(self, inputs):
        return inputs

    def test_step(self, batch, batch_idx): ...


@pytest.fixture
def accuracy(make_trainer):
    """Four classes lie along the features' strongest directions, as in a pretrained model."""
    centres, own = 0.3 * torch.randn(4, 256), {}
    for split, rows in {"train": 200, "val": 100, "test": 1000}.items():
        labels = torch.arange(rows) % 4
        own[f"{split}_loader"] = [(centres[labels] + torch.randn(rows, 256), labels)]

    def measure(*protocols, **options):
        trainer = make_trainer(callbacks=LinearProbe(protocols, 20, **own, **options))
        (metrics,) = trainer.test(Pixels(), DataLoader([0]), verbose=False)
        return metrics["test/whitened_probe/accuracy"]

    return measure


@pytest.mark.parametrize("protocols", [["whitened"], ["benchmark", "whitened"]])
def test_the_loss_is_warned_of_and_the_cure_works(accuracy, protocols):
    with pytest.warns(AtlasWarning, match="200 training rows for 256.*`whitened_ridge` to 10"):
        assert accuracy(*protocols) < 0.8
    assert accuracy(*protocols, whitened_ridge=10) > 0.95
