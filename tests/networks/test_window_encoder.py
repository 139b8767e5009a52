import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct

from lightning_atlas import methods
from lightning_atlas.callbacks import BestWeights, LinearProbe
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.networks import WindowEncoder
from lightning_atlas.networks.window_features import DenoisedSpectrum, cosines
from tests.estimators.systems import drift

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")


@given(st.integers(1, 300))
def test_the_cosines_are_scipys(length):
    windows = torch.randn(2, 3, length, dtype=torch.float64)
    np.testing.assert_allclose(
        cosines(windows), dct(windows.numpy(), norm="ortho"), atol=1e-11, rtol=0
    )


def test_the_gains_are_those_of_a_wiener_filter():
    """A level of variance 1/16 over 16 rows has variance 1 in the first cosine, as noise has."""
    layer = DenoisedSpectrum(1, 16)
    layer.fit(torch.randn(20_000, 1, 1) / 4 + torch.randn(20_000, 1, 16))
    assert layer.gains[0, :16].tolist() == pytest.approx([0.5] + [0] * 15, abs=0.04)


def test_mains_hum_does_not_erase_a_weaker_rhythm():
    times = (torch.arange(32) + torch.randint(10_000, (2000, 1, 1))) / 128
    layer = DenoisedSpectrum(1, 32)
    layer.fit((2 * torch.pi * 6 * times).sin() + 6 * (2 * torch.pi * 50 * times).sin())
    assert layer.gains[0, 3] > 0.5


def test_broad_noise_in_the_fast_half_does_not_erase_a_weaker_rhythm():
    times = (torch.arange(32) + torch.randint(10_000, (2000, 1, 1))) / 128
    rates = 35 + 29 * torch.rand(2000, 1, 1)
    layer = DenoisedSpectrum(1, 32)
    layer.fit((2 * torch.pi * 6 * times).sin() + 6 * (2 * torch.pi * rates * times).sin())
    assert layer.gains[0, 3] > 0.5


def test_a_method_fits_the_gains_and_a_checkpoint_keeps_them(make_trainer, tmp_path):
    data = SequenceDataModule.from_arrays(drift(2000), window=16, batch_size=16)
    model, trainer = methods.KernelContrastive(encoder=WindowEncoder()), make_trainer(max_steps=1)
    trainer.fit(model, data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = methods.KernelContrastive.load_from_checkpoint(tmp_path / "last.ckpt")
    gains = loaded.encoder.spectrum.gains
    assert gains[:, 0].min() > 0.9 > 0.3 > gains[:, 15].max()
    assert torch.equal(model.untrained_copy().encoder.spectrum.gains, gains)
    with pytest.raises(InputError, match="takes 16 rows, not 8"):
        loaded(torch.zeros(1, 3, 8))


@pytest.mark.parametrize("precision", ["64-true", "bf16-true", "bf16-mixed"])
def test_it_trains_beside_its_baseline_in_any_precision(make_trainer, precision):
    signal = drift(600)
    columns = [f"column_{index}" for index in range(signal.shape[1])]
    data = SequenceDataModule.from_arrays(
        signal, {"first": signal[:, 0]}, feature_columns=columns, window=8, noise=0.1
    )
    model = methods.KernelContrastive(encoder=WindowEncoder(widths=[32]))
    callbacks = [BestWeights(), LinearProbe("whitened")]
    trainer = make_trainer(max_steps=1, precision=precision, callbacks=callbacks)
    trainer.fit(model, data)
    (metrics,) = trainer.test(model, data, verbose=False)
    assert metrics["test/baseline/whitened_probe/r2"] > 0.99
    assert metrics["test/whitened_probe/r2"] > 0.5


class Convolution(torch.nn.Conv1d):
    def forward(self, windows):
        patches = super().forward(windows)
        return patches, patches.mean(2)


@pytest.mark.parametrize("method", [methods.STDIM, methods.DIMUA])
@pytest.mark.parametrize("is_own", [False, True])
def test_patches_along_time_are_learned_from(method, is_own, make_trainer):
    data = SequenceDataModule.from_arrays(drift(3000), window=16, lag=1, batch_size=16)
    width = {"chart_dim" if method is methods.DIMUA else "feature_dim": 16}
    model = method(encoder=Convolution(3, 8, 3) if is_own else None, learning_rate=0.003, **width)
    trainer = make_trainer(max_steps=40, limit_val_batches=4, check_val_every_n_epoch=None)
    (before,) = trainer.validate(model, data, verbose=False)
    trainer.fit(model, data)
    assert trainer.validate(model, data, verbose=False)[0]["val/loss"] < before["val/loss"] - 0.5
