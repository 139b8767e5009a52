import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.callbacks import FilterMonitor, RunReport
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.contracts import Filters
from lightning_atlas.probing.patterns import Bands
from tests.callbacks.strangers import Labelled, Stranger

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


def test_the_pattern_is_the_sources_and_not_the_filter(make_trainer, tmp_path):
    monitor = FilterMonitor()
    make_trainer(callbacks=[monitor, RunReport()]).test(Listener(), Signal(), verbose=False)
    first, second = monitor.findings.tables["filters"]
    assert (first["centre"], first["share"], first["untrained_share"]) == (13, 0.75, 0.5)
    assert (first["peak_channel"], second["centre"]) == ("Oz", 5)
    pattern = {row["channel"]: row["band_1"] for row in monitor.findings.tables["filters_patterns"]}
    assert pattern == pytest.approx(dict(zip(CHANNELS, SOURCE.tolist(), strict=True)), abs=0.06)
    page = (tmp_path / "report.html").read_text()
    section = page[page.index("<h2>Filters") :].partition("</section>")[0]
    assert "<img" in section
    assert "&lt;i&gt;$O1$" in section
    assert "<h2>More" not in page


def test_a_loader_has_numbered_channels(make_trainer, monkeypatch):
    monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)
    loader = Signal().test_dataloader()
    monitor = FilterMonitor(300, loader)
    make_trainer(callbacks=monitor).test(Listener(), loader, verbose=False)
    assert monitor.findings.tables["filters"][0]["peak_channel"] == "0"


def test_the_weight_over_frequency_adds_up_to_each_bands_share():
    bands = Bands.of(TwoBands().filters(), torch.eye(3).repeat(2, 1, 1))
    density = bands.density(torch.arange(0, 18, 0.01).double())
    assert (density.view(2, -1).sum(1) * 0.01).tolist() == pytest.approx([0.25, 0.75], abs=1e-3)


@pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
def test_without_a_filter_bank_there_is_only_a_note(make_trainer, tmp_path):
    monitor = FilterMonitor()
    make_trainer(callbacks=monitor).test(Stranger(), Labelled(), verbose=False)
    assert monitor.findings.notes == ["Stranger uses no filter bank, so no filters were drawn."]
    assert not monitor.findings.tables
    assert not (tmp_path / "figures").exists()
