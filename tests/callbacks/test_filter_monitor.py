import weakref

import pytest
import torch

from lightning_atlas.callbacks import FilterMonitor, RunReport
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.probing.patterns import Bands
from tests.callbacks.signals import CHANNELS, SOURCE, Listener, Signal, TwoBands
from tests.callbacks.strangers import Labelled, Stranger


def test_the_pattern_is_the_sources_and_not_the_filter(make_trainer, tmp_path):
    monitor = FilterMonitor()
    make_trainer(callbacks=[monitor, RunReport()]).test(Listener(), Signal(), verbose=False)
    first, second = monitor.findings.tables["filters"]
    assert (first["centre"], first["share"], first["untrained_share"]) == (13, 0.75, 0.5)
    assert (first["peak_channel"], second["centre"]) == ("Oz", 5)
    pattern = {row["channel"]: row["band_1"] for row in monitor.findings.tables["filters_patterns"]}
    assert pattern == pytest.approx(dict(zip(CHANNELS, SOURCE.tolist(), strict=True)), abs=0.06)
    page = (tmp_path / "report.html").read_text()
    section = page[page.index("<h2>FilterMonitor") :].partition("</section>")[0]
    assert "<img" in section
    assert "&lt;i&gt;$O1$" in section
    assert "<h2>More" not in page


def test_a_loader_has_numbered_channels(make_trainer, monkeypatch):
    monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)
    loader = Signal().test_dataloader()
    monitor = FilterMonitor(300, loader)
    make_trainer(callbacks=monitor).test(Listener(), loader, verbose=False)
    assert monitor.findings.tables["filters"][0]["peak_channel"] == "0"


def test_memory_does_not_grow_with_the_number_of_windows(make_trainer, monkeypatch):
    monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)
    sums, alive = [], []

    class Watched(torch.Tensor):
        def double(self):
            result = self.as_subclass(torch.Tensor).double()
            sums.append(weakref.ref(result))
            alive.append(sum(earlier() is not None for earlier in sums))
            return result

    plain = TwoBands.band_covariances
    monkeypatch.setattr(TwoBands, "band_covariances", lambda *a: plain(*a).as_subclass(Watched))
    monkeypatch.setattr(TwoBands, "forward", lambda self, inputs: inputs.flatten(1))
    make_trainer(callbacks=FilterMonitor()).test(Listener(), Signal(), verbose=False)
    assert len(sums) > 60
    assert max(alive) <= 3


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
