import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from lightning_atlas.callbacks import KernelPCA, RunReport
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.methods import KernelContrastive
from lightning_atlas.networks import MLP
from lightning_atlas.spectral.timescales import implied_timescales, timescale_intervals
from tests.callbacks.strangers import Stranger


class Flat(Stranger):
    def forward(self, inputs):
        return inputs.flatten(1)


def decaying(timescales, length, seed=0):
    """Each channel forgets as exp(-rows / timescale)."""
    noise = np.random.default_rng(seed).normal(size=(len(timescales), length))
    channels = zip(timescales, noise, strict=True)
    return np.transpose([lfilter([1], [1, -np.exp(-1 / own)], row) for own, row in channels])


@given(st.floats(0.01, 0.99), st.floats(0, 0.5), st.floats(0.1, 100))
def test_an_interval_holds_its_timescale(eigenvalue, margin, lag):
    (timescale,) = implied_timescales([eigenvalue], lag)
    ((low, high),) = timescale_intervals([eigenvalue], [margin], lag)
    assert np.exp(-lag / timescale) == pytest.approx(eigenvalue)
    assert 0 <= low <= timescale <= high


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_a_markov_process_has_the_same_timescales_at_every_lag(make_trainer, tmp_path):
    signal = decaying([40, 10], 60_000)
    data = SequenceDataModule.from_arrays(
        signal,
        {"first": signal[:, 0]},
        feature_columns=["column_0", "column_1"],
        window=1,
        lag=2,
        sampling_rate=10,
    )
    spectrum = KernelPCA(
        num_components=3, lag_multiples=[2, 4, 10_000], num_pairs=20_000, baseline=False
    )
    trainer = make_trainer(callbacks=[RunReport(), spectrum])
    (metrics,) = trainer.test(Flat(), data, verbose=False)

    rows = spectrum.results["test"].tables["spectrum_timescales"]
    assert sorted({row["lag"] for row in rows}) == [0.2, 0.4, 0.8]  # The last is too long.
    truths = [{2: 4, 3: 1}[row["component"]] for row in rows]
    assert [row["timescale"] for row in rows] == pytest.approx(truths, rel=0.1)
    assert sum(r["low"] < truth < r["high"] for r, truth in zip(rows, truths, strict=True)) >= 5
    assert all(row["high"] < 1.5 * row["low"] and row["unit"] == "s" for row in rows)
    assert metrics["test/spectrum/timescale_02"] == pytest.approx(rows[0]["timescale"])
    for name in ("timescales", "embedding"):
        assert (tmp_path / f"figures/spectrum_{name}.png").exists()


def timescales(make_trainer, model, data, **options):
    spectrum = KernelPCA(baseline=False, **options)
    make_trainer(callbacks=spectrum, limit_test_batches=1).test(model, data, verbose=False)
    return spectrum.findings.tables["spectrum_timescales"]


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(KernelPCA, "draw", lambda *_: None)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
@pytest.mark.usefixtures("no_figures")
class TestAgainstKnownTimescales:
    @pytest.mark.parametrize("cca", [None, False])
    def test_the_window_does_not_lengthen_them(self, make_trainer, cca):
        data = SequenceDataModule.from_arrays(decaying([20], 12_000), window=16)
        (row,) = timescales(make_trainer, Flat(), data, cca=cca)
        assert 14 < row["low"] < 20 < row["high"] < 30

    def test_an_oscillation_has_that_of_its_envelope(self, make_trainer):
        radius, noise = np.exp(-1 / 20), np.random.default_rng(0).normal(size=12_000)
        signal = lfilter([1], [1, -2 * radius * np.cos(0.7), radius**2], noise)
        data = SequenceDataModule.from_arrays(signal[:, None], window=16)
        rows = timescales(make_trainer, Flat(), data)
        assert [row["timescale"] for row in rows] == pytest.approx([20, 20], rel=0.15)

    def test_white_noise_has_none(self, make_trainer):
        noise = np.random.default_rng(0).normal(size=(4000, 4))
        data = SequenceDataModule.from_arrays(noise, window=16)
        assert timescales(make_trainer, Flat(), data, lag_multiples=[2]) == []

    def test_those_of_a_kernel_do_not_grow_with_the_lag(self, make_trainer):
        data = SequenceDataModule.from_arrays(decaying([20], 12_000), window=1, lag=4)
        model = KernelContrastive(encoder=MLP(1, [8]), embedding_dim=4, input_shape=(1, 1))
        options = {"solver": "nystrom", "num_landmarks": 16, "num_components": 2}
        rows = timescales(make_trainer, model, data, lag_multiples=[4], **options)
        assert [row["timescale"] for row in rows] == pytest.approx([20, 20], rel=0.2)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_windows_that_share_rows_imply_no_timescale(make_trainer):
    data = SequenceDataModule.from_arrays(decaying([20], 20_000), window=8, lag=2)
    spectrum = KernelPCA(num_components=3, lag_multiples=[2, 4], baseline=False)
    (metrics,) = make_trainer(callbacks=[spectrum]).test(Flat(), data, verbose=False)
    first = spectrum.results["test"].tables["spectrum_timescales"][0]
    assert (first["lag"], first["timescale"]) == (8, pytest.approx(20, rel=0.25))
    assert not any("timescale" in name for name in metrics)
