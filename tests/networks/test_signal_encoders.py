import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning import Trainer
from scipy.signal import csd

from lightning_atlas import methods
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.networks import FilterBank, TemporalConvNet
from lightning_atlas.networks.filter_bank import _relative_powers
from lightning_atlas.networks.kernel_heads import GaussianHead

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
METHODS = ["KernelContrastive", "NeuralEF", "SpIN", "VICReg", "SimCLR", "MSimCLR", "SimCLRUA"]


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def recordings(rate=128, channels=3):
    signal = noise(1500, channels).numpy()
    return SequenceDataModule.from_arrays(signal, sampling_rate=rate, window=64, batch_size=16)


def fitted(model, data, steps=2):
    trainer = Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, **QUIET)
    trainer.fit(model, data)
    return trainer


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.integers(512, 900), st.integers(0, 99))
def test_band_powers_are_scipys_cross_spectra_under_each_gaussian(channels, length, seed):
    torch.manual_seed(seed)
    bank = FilterBank(channels, 256, spatial_filters=2).double()
    bank.shifts.data.uniform_(-1, 0)
    bank.log_widths.data.uniform_(-0.5, 0.3)
    signal = noise(channels, length, seed=seed)
    places = (np.arange(length) + 0.5) / length
    taper = np.sin(np.pi / 2 * np.minimum(8 * np.minimum(places, 1 - places), 1)) ** 2
    hertz, cross = csd(signal[:, None], signal, 256, taper, return_onesided=False)
    kept = (hertz >= 0) & (hertz <= 50)
    centres, widths, spatial, _, unit = bank.filters()
    weights = np.exp(
        -0.5 * ((hertz[kept] - centres[:, None].numpy()) / widths[:, None].numpy()) ** 2
    )
    expected = 256 * np.einsum("bf,ijf->bij", weights, cross[..., kept].real)
    expected /= weights.sum(1)[:, None, None]
    powers = np.einsum("bki,bij,bkj->bk", spatial, expected, spatial)

    assert unit == "Hz"
    inner = slice(-4)  # The last bands reach past the highest frequency that is computed.
    covariances = bank.band_covariances(signal[None])[0].detach()
    np.testing.assert_allclose(covariances[inner], expected[inner], atol=1e-6)
    found = bank.log_powers(signal[None])[0, :, :2].exp().detach()
    np.testing.assert_allclose(found[inner], powers[inner], atol=1e-5)


def test_the_relative_power_finds_a_rhythm_however_the_channels_are_mixed():
    bank = FilterBank(4, 256).double()
    signal = noise(64, 4, 512)
    signal[:, 0] += torch.sin(2 * torch.pi * 23 * torch.arange(512) / 256)
    mixing = 7 * (torch.eye(4) + 0.3 * noise(4, 4, seed=1))
    plain, mixed = (bank.log_powers(x)[..., -1] for x in (signal, mixing @ signal))
    torch.testing.assert_close(plain, mixed, atol=0.01, rtol=0)
    assert bank.filters().centres[plain.mean(0).argmax()] == pytest.approx(23, abs=0.5)


@pytest.mark.parametrize("kind", [FilterBank, TemporalConvNet])
@pytest.mark.parametrize("length", [1, 7, 256, 1001])
def test_flat_and_repeated_channels_of_any_length_give_finite_gradients(kind, length):
    encoder = kind(64)
    signal = noise(3, 1, length).float().repeat(1, 64, 1)
    signal[0] = 0
    with torch.autocast("cpu", torch.bfloat16):
        encoder(signal).float().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in encoder.parameters())


@pytest.mark.parametrize("kind", [FilterBank, TemporalConvNet])
@pytest.mark.parametrize("method", METHODS)
def test_a_method_sizes_the_encoder_and_its_checkpoint_loads_without_data(method, kind, tmp_path):
    model = getattr(methods, method)(encoder=kind())
    fitted(model, recordings()).save_checkpoint(tmp_path / "a.ckpt")
    loaded = type(model).load_from_checkpoint(tmp_path / "a.ckpt")
    windows = noise(5, 3, 100).float()
    assert torch.equal(loaded.eval()(windows), model.eval()(windows))


def test_the_control_is_the_model_at_its_start():
    start, trained = (methods.KernelContrastive(FilterBank()) for _ in range(2))
    trained.init_seed = start.init_seed
    fitted(start, recordings(), steps=0)
    fitted(trained, recordings())
    windows = noise(5, 3, 64).float()
    assert torch.equal(trained.untrained_copy()(windows), start(windows))
    assert not torch.equal(trained(windows), start(windows))


def test_the_sampling_rate_comes_back_with_the_weights():
    trained, fresh = FilterBank(3, 173.61), FilterBank(3)
    fresh.load_state_dict(trained.bfloat16().float().state_dict())
    assert fresh.sampling_rate == 173.61
    assert torch.equal(fresh(noise(2, 3, 90).float()), trained(noise(2, 3, 90).float()))


def test_only_a_bank_that_has_not_trained_takes_the_datas_rate():
    for bank, shape in ((FilterBank(3), None), (FilterBank(), [3, 64])):
        fitted(methods.KernelContrastive(bank, input_shape=shape), recordings())
        assert bank.sampling_rate == 128
    bank.sampling_rate = None
    bank.adapt([3, 64], 128)
    assert bank.sampling_rate is None
    (slow := FilterBank(3)).adapt([3, 64], 1)  # No band would fit under this rate.
    assert slow.sampling_rate is None


def test_bands_stay_below_half_the_rate():
    assert FilterBank(1, 50).filters().centres.max() == pytest.approx(24)


def test_bad_settings_are_named():
    with pytest.raises(InputError, match="made for 256 Hz, and the data has 128"):
        fitted(methods.KernelContrastive(FilterBank(3, 256)), recordings())
    with pytest.raises(InputError, match="lowest is 2"):
        fitted(methods.KernelContrastive(FilterBank()), recordings(rate=1))
    with pytest.raises(InputError, match="needs its `channels`"):
        TemporalConvNet()(torch.zeros(1, 2, 30))
    with pytest.raises(InputError, match=r"windows of \[channels, time\]"):
        methods.SimCLR(encoder=FilterBank(), input_shape=[3, 32, 32])


def test_the_gaussian_head_gives_squared_distances():
    head = GaussianHead(temperature=8, learn_temperature=False, global_bias=True).double()
    left, right = noise(5, 7), noise(6, 7, seed=1)
    expected = -torch.cdist(left, right).square() / 8 + head.global_bias
    torch.testing.assert_close(
        head.log_kernel(head(left), head(right)), expected, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("channels", [3, 40])
def test_relative_powers_are_a_plain_solve_with_few_channels_or_many(channels):
    spectra, count = torch.randn(2, channels, 2, 11, dtype=torch.float64), 11
    expected = torch.zeros(2, count, dtype=torch.float64)
    for frequency in range(count):  # With 11 frequencies, each has a background of its own.
        weights = (-0.5 * ((torch.arange(count) - frequency) / 0.8).double() ** 2).softmax(0)
        background = torch.einsum("bipf,f,bjpf->bij", spectra, weights, spectra)
        ridge = 1e-4 * background.diagonal(0, 1, 2).mean(1) + 1e-8
        own = spectra[..., frequency]
        solved = torch.linalg.solve(background + ridge[:, None, None] * torch.eye(channels), own)
        expected[:, frequency] = (own * solved).sum((1, 2))
    torch.testing.assert_close(_relative_powers(spectra), expected, rtol=1e-5, atol=0)


def test_a_loaded_bank_keeps_its_rate_though_its_bands_never_moved():
    bank = FilterBank(3)
    bank.load_state_dict(FilterBank(3).state_dict())
    bank.adapt([3, 64], 128)
    assert bank.sampling_rate is None
    with torch.device("meta"):
        FilterBank(3).adapt([3, 64], 128)
