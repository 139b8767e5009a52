"""The user's module and data behind `format_3/python`."""

import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader


class Own(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        return self(batch[0])[:, 0].square().mean()

    def validation_step(self, batch, batch_idx): ...

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3)


def labelled():
    inputs = torch.arange(160.0).square().sin().view(32, 5)
    return DataLoader([(x, int(x[1] > 0)) for x in inputs], batch_size=8)
