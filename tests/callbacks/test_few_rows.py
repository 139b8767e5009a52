"""The whitened probe finds the ridge that its features need."""

import pytest
import torch
from lightning import LightningModule
from torch.utils.data import DataLoader

from lightning_atlas.callbacks import LinearProbe

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")


class Pixels(LightningModule):
    def forward(self, inputs):
        return inputs

    def test_step(self, batch, batch_idx): ...


@pytest.mark.parametrize(
    ("centres", "noise", "rows", "wrong_ridge"),
    [
        # Few rows, with classes along the strongest directions, as in a pretrained model.
        (lambda: 0.3 * torch.randn(4, 256), 1, 200, 0.01),
        # Many rows, with classes along faint directions.
        (lambda: 0.03 * torch.eye(4, 64), torch.where(torch.arange(64) < 4, 0.005, 1), 1000, 10),
    ],
)
def test_the_ridge_is_chosen_on_validation(make_trainer, centres, noise, rows, wrong_ridge):
    centres, own = centres(), {}
    for split, count in {"train": rows, "val": 100, "test": 1000}.items():
        labels = torch.arange(count) % 4
        inputs = centres[labels] + noise * torch.randn(count, centres.shape[1])
        own[f"{split}_loader"] = [(inputs, labels)]

    def accuracy(**options):
        trainer = make_trainer(callbacks=LinearProbe("whitened", 20, **own, **options))
        (metrics,) = trainer.test(Pixels(), DataLoader([0]), verbose=False)
        return metrics["test/whitened_probe/accuracy"]

    assert accuracy() > 0.95 > 0.85 > accuracy(whitened_ridge=wrong_ridge)
