import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas.callbacks import DistributionShift, KernelPCA, LinearProbe, RunReport
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.baseline import Baseline
from lightning_atlas.reporting.closing_table import closing_table
from lightning_atlas.reporting.scores import verdict
from lightning_atlas.results import Difference, Score
from lightning_atlas.runs.record_files import load_record
from tests.callbacks.strangers import Labelled, Stranger
from tests.callbacks.test_verdicts import Sighted


class Deaf(Stranger):
    def forward(self, inputs):
        return inputs[:, :1, 0]


def test_it_spans_scikit_learns_principal_components():
    sample = torch.randn(400, 200) * 0.9 ** torch.arange(200) + 5
    ours = Baseline("inputs", lambda x: x, sample)(sample)[:, :6]
    assert subspace_angles(ours, PCA(6).fit_transform(sample)).max() < 1e-3
    assert ours.mean(0).abs().max() < 1e-4


def test_a_model_that_beats_only_its_control_is_not_better(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_atlas.reporting.report._Figures.add", lambda *_: [])
    trainer = make_trainer(callbacks=[RunReport(), LinearProbe("whitened")])
    (metrics,) = trainer.test(Sighted(slice(2)), Labelled(), verbose=False)
    control, ours, baseline = (
        metrics[f"test/{view}whitened_probe/accuracy"] for view in ("untrained/", "", "baseline/")
    )
    assert control + 0.2 < ours < baseline - 0.1
    table = closing_table(load_record(tmp_path))
    (row,) = (line for line in table.splitlines() if "whitened_probe/accuracy" in line)
    assert f"{baseline:.3f}" in row
    assert row.endswith("below baseline")


@pytest.mark.parametrize(
    ("control", "baseline", "expected"),
    [
        (0.5, 0.6, "better"),
        (0.5, 0.79, "within noise"),
        (0.79, 0.5, "within noise"),
        (0.5, 0.9, "below baseline"),
        (0.9, 0.5, "worse"),
        (0.9, 0.9, "worse"),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_better_means_better_than_both(control, baseline, expected, sign):
    error = Difference(0.02, "episodes", 30)
    rivals = {"control": sign * control, "baseline": sign * baseline}
    errors = {"difference": error, "baseline_difference": error}
    assert verdict(Score(sign * 0.8, higher_is_better=sign > 0, **rivals, **errors)) == expected


@pytest.mark.parametrize("cue", ["rhythm", "slope"])
def test_a_recording_gets_band_powers_or_raw_windows_as_validation_prefers(make_trainer, cue):
    """A rhythm of any phase is lost on raw windows, and a slope's sign on powers and means."""
    rng, time = np.random.default_rng(0), np.arange(16)
    classes = rng.integers(2, size=(600, 1))
    rhythm = classes * np.sin(2.5 * time + rng.uniform(0, 7, classes.shape))
    signal = rhythm if cue == "rhythm" else (2 * classes - 1) * np.linspace(-1, 1, 16)
    trials = signal + 0.2 * rng.normal(size=signal.shape)
    labels = {"class": classes[:, 0]}
    data = SequenceDataModule.from_arrays(trials[:, None], labels, window=15, lag=1)
    trainer = make_trainer(callbacks=LinearProbe("whitened"))
    (metrics,) = trainer.test(Deaf(), data, verbose=False)
    assert metrics["test/baseline/whitened_probe/accuracy"] > 0.97


@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_it_does_not_depend_on_the_trainers_precision(make_trainer, precision):
    def score(**options):
        data = Labelled()
        for split, (inputs, labels) in data.splits.items():
            data.splits[split] = (40 * inputs + 128).clamp(0, 255).byte(), labels
        trainer, model = make_trainer(callbacks=LinearProbe("whitened"), **options), Sighted()
        model.takes_uint8 = False
        return trainer.test(model, data, verbose=False)[0]["test/baseline/whitened_probe/r2"]

    assert score(precision=precision) == pytest.approx(score(), abs=1e-4)


def test_it_never_sees_the_held_out_inputs(make_trainer):
    def on_validation(data):
        trainer = make_trainer(callbacks=LinearProbe("whitened"))
        return trainer.validate(Sighted(), data, verbose=False)[0]["val/baseline/whitened_probe/r2"]

    altered = Labelled()
    altered.splits["test"][0].mul_(100)
    assert on_validation(altered) == on_validation(Labelled())


@pytest.mark.parametrize("callback", [LinearProbe, KernelPCA])
@pytest.mark.parametrize("name", ["baseline", "untrained"])
def test_a_measurement_cannot_take_a_rivals_name(callback, name):
    with pytest.raises(InputError, match="starts other metrics"):
        callback(name=name)


@pytest.mark.parametrize("units", [[1e4, 1e-3], [1e-12, 1e-12]])
def test_it_does_not_depend_on_the_channels_units(make_trainer, units):
    def loader(count):
        classes, windows = torch.arange(count) % 2, 0.2 * torch.randn(count, 2, 16)
        phases = 7 * torch.rand(count, 1)
        windows[:, 1] += classes[:, None] * torch.sin(2.5 * torch.arange(16) + phases)
        return DataLoader(TensorDataset(windows * torch.tensor(units)[:, None], classes), count)

    torch.manual_seed(0)
    loaders = {f"{split}_loader": loader(200) for split in ("train", "val", "test")}
    trainer = make_trainer(callbacks=LinearProbe("whitened", **loaders))
    (metrics,) = trainer.test(Deaf(), loaders["test_loader"], verbose=False)
    assert metrics["test/baseline/whitened_probe/accuracy"] > 0.97


def as_loaders(inputs, labels, sizes):
    parts = zip(("train", "val", "test"), inputs.split(sizes), labels.split(sizes), strict=True)
    return {f"{split}_loader": DataLoader(TensorDataset(x, y), 256) for split, x, y in parts}


def rhythms():
    """`[rows, channels, time]`. The class is the frequency, at any phase."""
    labels, time = torch.arange(600) % 2, torch.arange(64) / 64
    waves = torch.sin(6.28 * ((6 + 10 * labels)[:, None, None] * time + torch.rand(600, 2, 1)))
    return waves + torch.randn(600, 2, 64), labels


@pytest.mark.parametrize("is_time_first", [False, True])
def test_it_finds_a_rhythm_along_either_axis_and_on_shifted_data(make_trainer, is_time_first):
    inputs, labels = rhythms()
    loaders = as_loaders(inputs.mT if is_time_first else inputs, labels, 200)
    shift = DistributionShift(test_loader=loaders["test_loader"])
    trainer = make_trainer(callbacks=[LinearProbe("converged", **loaders), shift])
    (metrics,) = trainer.test(Deaf(), loaders["test_loader"], verbose=False)
    assert metrics["test/baseline/probe/accuracy"] > 0.95
    assert metrics["test/baseline/transfer/probe/accuracy"] > 0.95


@pytest.mark.parametrize("shape", [(16, 8), (14, 12)])
def test_either_axis_may_have_another_length_at_the_test(make_trainer, shape):
    labels = torch.arange(300) % 2
    inputs = torch.randn(300, 16, 12) + labels[:, None, None]
    loaders = as_loaders(inputs[:, : shape[0], : shape[1]], labels, 100)
    loaders["test_loader"] = as_loaders(inputs, labels, 100)["test_loader"]
    trainer = make_trainer(callbacks=LinearProbe("converged", **loaders))
    (metrics,) = trainer.test(Deaf(), loaders["test_loader"], verbose=False)
    assert metrics["test/baseline/probe/accuracy"] > 0.95


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_with_few_labels_it_matches_scikit_learn(make_trainer, task):
    """Most of its components are noise, which standardising each would enlarge."""
    causes = torch.randn(1200, 4)
    inputs = causes @ torch.randn(4, 100) + torch.randn(1200, 100)
    is_class = task == "classification"
    labels = causes.argmax(1) if is_class else causes[:, 0] + 0.5 * torch.randn(1200)
    loaders = as_loaders(inputs, labels, [100, 100, 1000])
    trainer = make_trainer(callbacks=LinearProbe("converged", task=task, **loaders))
    (metrics,) = trainer.test(Sighted(slice(2)), loaders["test_loader"], verbose=False)
    peer = (LogisticRegression() if is_class else Ridge(1000)).fit(inputs[:100], labels[:100])
    ours = metrics[f"test/baseline/probe/{'accuracy' if is_class else 'r2'}"]
    assert ours > peer.score(inputs[200:], labels[200:]) - 0.04
