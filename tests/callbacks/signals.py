"""A filter bank and a signal whose spatial pattern is known."""

import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.contracts import Filters
from tests.callbacks.strangers import Labelled

CHANNELS = ["Oz", "<i>$O1$", "Fz"]
SOURCE, NOISE = torch.tensor([1.0, 0.5, 0.0]), torch.tensor([1.0, 1.0, 1.0])


class TwoBands(nn.Module):
    """Of windows of one second. The second band's main filter cancels the noise."""

    def __init__(self):
        super().__init__()
        self.spatial = nn.Parameter(
            torch.tensor([[[0.0, 0, 1], [0, 1, 0]], [[0, 1, 0], [-1, 0, 1]]])
        )
        self.importance = nn.Parameter(torch.tensor([[1.0, 0.0], [1.0, 2.0]]))

    def reset_parameters(self):
        nn.init.normal_(self.spatial)
        nn.init.ones_(self.importance)

    def filters(self):
        return Filters(torch.tensor([5.0, 13]), torch.ones(2), self.spatial, self.importance, "Hz")

    def band_covariances(self, inputs):
        spectrum = torch.fft.rfft(inputs)[..., [5, 13]]
        return torch.einsum("nib,njb->nbij", spectrum, spectrum.conj()).real

    def forward(self, inputs):
        covariances = self.band_covariances(inputs)
        return torch.einsum("bfi,nbij,bfj->nbf", self.spatial, covariances, self.spatial).flatten(1)


class Listener(LightningModule):
    """The bank is not its first layer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Unflatten(1, (3, 64)), TwoBands())

    def forward(self, inputs):
        return self.layers(inputs)

    def test_step(self, batch, batch_idx):
        pass


class Signal(Labelled):
    """A 13 Hz source on two channels, under noise that all three share."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        phases = 7 * torch.rand(1009, 1, 1, generator=generator)
        wave = torch.sin(2 * torch.pi * 13 * torch.arange(64) / 64 + phases)
        noise = 3 * torch.randn(1009, 1, 64, generator=generator)
        self.windows = (SOURCE[:, None] * wave + NOISE[:, None] * noise).flatten(1)
        self.splits = {"test": (self.windows, None)}

    def test_dataloader(self):
        return DataLoader(TensorDataset(self.windows), batch_size=500)

    def budget(self):
        return {"feature_columns": CHANNELS}
