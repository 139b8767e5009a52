"""A sorted loader is sampled throughout, and no metric or warning is mistaken for another."""

from itertools import repeat

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_atlas.callbacks import AtlasMonitor, FeatureMonitor, KernelPCA
from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.cli import main
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.reporting.figures import spectrum as figures
from tests import tiny
from tests.callbacks.rings import Ring, Table
from tests.callbacks.strangers import Transparent, TwoCharts, loaders, pairs

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")


@pytest.fixture
def score(make_trainer, monkeypatch):
    monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)

    def run(model, *callbacks, data=None):
        return make_trainer(callbacks=list(callbacks)).test(model, data or pairs(), verbose=False)[
            0
        ]

    return run


def sorted_pairs(count):
    """Three classes in order. Two eigenvalues are (1/3) / (1/3 + 0.1²) = 0.97."""
    centres = torch.eye(24)[torch.arange(count) * 3 // count]
    return TensorDataset(*(centres + 0.1 * torch.randn(2, count, 24)))


@pytest.mark.parametrize("form", [lambda loader: loader, list])
@pytest.mark.parametrize("num_pairs", [4000, 20_000])
def test_a_sorted_loader_gives_the_true_spectrum(score, form, num_pairs):
    train, test = (form(DataLoader(sorted_pairs(count), 500)) for count in (10_000, 3000))
    sizes = {"num_pairs": num_pairs, "num_held_out_pairs": 900, "max_features": 2}
    pca = KernelPCA(num_components=3, train_loader=train, test_loader=test, **sizes)
    assert score(Transparent(), pca)["test/spectrum/held_out_mean"] == pytest.approx(0.97, abs=0.01)
    assert f"on {min(num_pairs, 10_000):,} pairs" in pca.findings.notes[0]
    assert "900 held-out" in pca.findings.notes[0]


def test_the_monitors_sample_across_many_small_batches(score):
    labels = torch.arange(6).repeat_interleave(100)
    loader = DataLoader(TensorDataset(torch.eye(6)[labels], labels), batch_size=2)
    monitor = FeatureMonitor(3, 60, 100, loader, loader, loader)
    metrics = score(TwoCharts(0.5), AtlasMonitor(200, loader))
    assert metrics["test/atlas/usage_1"] == pytest.approx(1 / 6, abs=0.06)
    assert score(Transparent(), monitor)["test/effective_rank"] == pytest.approx(6, abs=0.2)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def test_a_sorted_stream_is_sampled_from_end_to_end(score):
    rows = sorted_pairs(1500)

    def metrics(wrap):
        sorted_loader = DataLoader(wrap(rows), 100)
        labelled = {name: DataLoader(wrap(x.dataset), 50) for name, x in loaders().items()}
        pca = KernelPCA(
            num_components=3, num_pairs=500, train_loader=sorted_loader, test_loader=sorted_loader
        )
        monitors = FeatureMonitor(num_samples=100, **labelled), AtlasMonitor(50, sorted_loader)
        return score(Transparent(), pca, *monitors)

    found = metrics(Stream)
    assert found["test/spectrum/eigenvalue_03"] == pytest.approx(0.97, abs=0.02)
    assert found == pytest.approx(metrics(lambda rows: rows), nan_ok=True)


@pytest.mark.parametrize("is_labelled", [False, True])
def test_an_endless_stream_is_refused(score, is_labelled):
    stream = DataLoader(Stream(repeat((torch.randn(9000, 24), torch.arange(9000) % 2))), None)
    splits = dict.fromkeys(("train_loader", "val_loader", "test_loader"), stream)
    monitor = FeatureMonitor(**splits) if is_labelled else AtlasMonitor(loader=stream)
    with pytest.raises(InputError, match="has not ended after 100,000 rows"):
        score(Transparent(), monitor)


def test_named_monitors_keep_their_own_scores(score):
    first, second = loaders(), loaders() | {"test_loader": loaders()["val_loader"]}
    alone = [score(Transparent(), FeatureMonitor(**splits)) for splits in (first, second)]
    both = score(Transparent(), FeatureMonitor(**first), FeatureMonitor(**second, name="other"))
    assert both["test/effective_rank"] == alone[0]["test/effective_rank"]
    assert both["test/other/effective_rank"] == alone[1]["test/effective_rank"]
    assert "test/untrained/other/knn/accuracy" in both


class Constant(Measurement):
    def measure(self, subject, split):
        return {"identity": id(self)}


@pytest.mark.parametrize(
    "make", [lambda: FeatureMonitor(**loaders()), lambda: AtlasMonitor(loader=pairs()), Constant]
)
def test_callbacks_that_would_overwrite_each_other_are_refused(score, make):
    with pytest.raises(InputError, match="`name`"):
        score(Transparent(), make(), make())


def test_a_doubt_names_the_setting_to_change(score):
    wanted = r"Raise KernelPCA's `num_held_out_pairs` \(now 20\), for example to 80"
    with pytest.warns(AtlasWarning, match=wanted):
        score(Table(), KernelPCA(num_components=3, num_held_out_pairs=20), data=Ring())


def test_held_out_inputs_are_captioned_with_their_own_correlation(make_trainer, monkeypatch):
    captions = []
    monkeypatch.setattr(figures, "extremes_figure", lambda _, values: captions.extend(values))
    monkeypatch.setattr(figures, "eigenvalue_figure", lambda *arguments, truth: None)
    monkeypatch.setattr(Measurement, "draw", lambda self, trainer, name, make, caption: make())
    views, others = torch.randn(2, 2000, 1, 6, 6)
    pca = KernelPCA(num_components=2, train_loader=[(views, views)], test_loader=[(views, others)])
    with pytest.warns(AtlasWarning, match="lower on held-out pairs"):
        make_trainer(callbacks=pca).test(Table(), pairs(), verbose=False)
    assert captions == pytest.approx([0], abs=0.1)


@pytest.mark.filterwarnings("always::lightning_atlas.errors.AtlasWarning")
def test_the_command_line_prints_a_warning_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Measurement, "draw", lambda *arguments: None)
    flags = ["--config=regions_spectral.yaml", f"--trainer.default_root_dir={tmp_path}"]
    assert main(["fit", *flags, *tiny.FEW_STEPS]) == 0
    assert "".join(capsys.readouterr()).count("in full in the report: spectrum: ") == 1
