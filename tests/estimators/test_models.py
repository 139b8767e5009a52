"""Every method and encoder, by name and as an instance."""

import pickle
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_atlas import methods, networks
from lightning_atlas.errors import InputError
from lightning_atlas.estimators import PairEigenfunctions
from tests.estimators.systems import drift

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning"),
    pytest.mark.usefixtures("small_solver"),
]

FRAMES = np.random.default_rng(0).integers(0, 256, (24, 1, 20, 20), dtype=np.uint8)
SMALL_ATLAS = {"num_charts": 2, "chart_dim": 8}
SMALL = {
    "DIMUA": SMALL_ATLAS,
    "EdgePrediction": {"feature_dim": 8, "num_edges": 64},
    "MSimCLR": {"backbone": "small", **SMALL_ATLAS},
    "SimCLR": {"backbone": "small", "feature_dim": 8},
    "SimCLRUA": {"backbone": "small", **SMALL_ATLAS},
}
TRAINED = sorted(set(methods.__all__) - {"Pretrained"})
FOR_SIGNALS = {"MLP", "FilterBank", "TemporalConvNet", "WindowEncoder"}


def assert_fits(X, **settings):
    pairs = PairEigenfunctions(3, max_steps=2, batch_size=8, **settings).fit(X)
    functions = pairs.transform(X)
    assert functions.shape == (len(X), 3)
    assert functions[:, 1:].std(0).min() > 0.5
    assert list(pairs.validation_scores_) == [0, 2]
    assert pairs.validation_scores_[0] != pairs.validation_scores_[2]
    return pairs, functions


@pytest.mark.parametrize("name", sorted(set(TRAINED) - {"EdgePrediction"}))
def test_methods_by_name_on_a_table(name):
    pairs, _ = assert_fits(drift(60), method=name.lower())
    assert type(pairs.model_).__name__ == name


@pytest.mark.parametrize("name", TRAINED)
def test_instances_on_frames_are_not_changed_and_pickle(name):
    method = getattr(methods, name)(**SMALL.get(name, {}))
    weights, shape = deepcopy(method.state_dict()), method.input_shape
    pairs, functions = assert_fits(FRAMES, method=method)
    torch.testing.assert_close(method.state_dict(), weights, rtol=0, atol=0)
    assert (method.input_shape, method.training) == (shape, True)
    assert np.array_equal(pickle.loads(pickle.dumps(pairs)).transform(FRAMES), functions)


@pytest.mark.parametrize("name", sorted(set(networks.__all__) - {"AtlasHead"}))
def test_encoders_by_name(name, monkeypatch):
    monkeypatch.setattr(networks.ResNet.__init__, "__defaults__", ("resnet18", 3, False))
    if name in FOR_SIGNALS:
        assert_fits(drift(300), encoder=name, window=32, lag=32, sampling_rate=128)
    else:
        assert_fits(FRAMES, encoder=name)


def test_an_encoder_is_copied_into_a_method_and_sees_channels_by_window():
    encoder = nn.Sequential(nn.Conv1d(3, 4, 5), nn.Flatten())
    weights = deepcopy(encoder.state_dict())
    pairs, _ = assert_fits(drift(), method=methods.STDIM(8), encoder=encoder, window=7, lag=7)
    assert pairs.model_.input_shape == (3, 7)
    torch.testing.assert_close(encoder.state_dict(), weights, rtol=0, atol=0)


def test_frames_in_a_window_are_stacked_and_floats_equal_bytes():
    pairs, functions = assert_fits(FRAMES, window=2, lag=2)
    assert pairs.model_.input_shape == (2, 20, 20)
    assert pairs.transform(FRAMES.astype(float)) == pytest.approx(functions, abs=1e-3)


def test_random_state_decides_the_weights_of_an_instance_that_is_not_built():
    first, second = (assert_fits(drift(), method=methods.VICReg())[1] for _ in range(2))
    assert np.array_equal(first, second)


def test_a_method_keeps_its_optimizer_and_schedule():
    rates = []

    def schedule(optimizer):
        rates.append(optimizer.param_groups[0])
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    method = methods.KernelContrastive(
        optimizer=partial(torch.optim.SGD, lr=0.08), lr_scheduler=schedule
    )
    assert_fits(drift(), method=method)
    assert rates[0]["lr"] == pytest.approx(0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": networks.FilterBank(bands=8)},
        {"method": methods.KernelContrastive(networks.FilterBank(bands=8))},
    ],
)
def test_a_filter_bank_gets_the_sampling_rate(settings):
    pairs, _ = assert_fits(drift(300), window=32, lag=32, sampling_rate=250, **settings)
    assert pairs.model_.encoder.sampling_rate == pairs._control.model.encoder.sampling_rate == 250
    (given,) = settings.values()
    assert getattr(given, "encoder", given).channels is None


def test_a_pickle_from_before_augment_prints_and_fits_again():
    pairs, _ = assert_fits(drift(60), encoder="MLP")
    del pairs.augment
    loaded = pickle.loads(pickle.dumps(pairs))
    assert "augment=False" in repr(loaded)
    assert not loaded.fit(drift(60)).augmented_


def test_a_trained_method_gets_its_inputs_as_they_are_or_is_refused(make_trainer):
    X = (3 + 5 * drift(400)).astype(np.float32)
    rows = torch.from_numpy(X)
    method = methods.VICReg(networks.MLP(X.shape[1], [4]), input_shape=X.shape[1:])
    pairs = PairEigenfunctions(2, method=method.double().float(), max_steps=0).fit(X)
    loader = DataLoader(TensorDataset(rows[:-1], rows[1:]), 100)
    make_trainer(max_epochs=1, limit_val_batches=0).fit(method, loader)
    with pytest.raises(InputError, match="scale=False"):
        clone(pairs).fit(X)

    features = np.c_[np.ones(len(X)), method.eval()(rows).detach()]
    for scale in (False, True):
        functions = pairs.set_params(scale=scale).fit_transform(X)
        residual = functions - features @ np.linalg.lstsq(features, functions, rcond=None)[0]
        assert (np.abs(residual).max() > 1e-2) == scale
