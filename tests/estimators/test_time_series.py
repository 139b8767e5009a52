import warnings

import numpy as np
import pytest
from scipy.linalg import eigh
from torch import nn

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.estimators import PairEigenfunctions
from lightning_atlas.estimators.pairs import Scaling
from lightning_atlas.networks import WindowEncoder
from tests.callbacks.test_timescales import decaying
from tests.estimators.systems import drift, walk

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")


def linear(**settings):
    return PairEigenfunctions(3, encoder=nn.Flatten(), max_steps=0, **settings)


def test_the_timescales_of_a_markov_process_are_level():
    X = decaying([40, 10], 60_000)
    fitted = linear(lag=2, sampling_rate=10).fit(X)
    low, high = fitted.timescale_intervals_[1:].T
    assert np.all((low < [4, 1]) & (high > [4, 1]) & (high < 1.5 * low))
    table = fitted.timescales_by_lag(X, [8, 2, 4]).pivot(index="lag", columns="component")
    assert table.index.tolist() == [0.2, 0.4, 0.8]
    np.testing.assert_allclose(table["timescale"], [[4, 1]] * 3, rtol=0.1)
    np.testing.assert_allclose(table["timescale"].iloc[0], fitted.timescales_[1:], rtol=1e-4)
    (axes,) = fitted.plot_timescales(X, [2, 4]).axes
    assert "(s)" in axes.get_ylabel()


def test_noise_is_added_where_plain_training_memorises():
    """Sixty neurons, each with its own place on a ring that is walked round at random."""
    rng = np.random.default_rng(1)
    angle = np.cumsum(rng.normal(0, 0.2, (6000, 1)), axis=0)
    counts = rng.poisson(0.1 * np.exp(np.cos(angle + np.linspace(0, 2 * np.pi, 60))))
    settings = {"window": 8, "max_steps": 200, "batch_size": 64}
    fits = [
        PairEigenfunctions(3, encoder=WindowEncoder(widths=[64, 64]), augment=augment, **settings)
        for augment in (None, False)
    ]
    chosen, plain = (fit.fit(counts[:3000]) for fit in fits)
    assert (chosen.augmented_, plain.augmented_) == (True, False)
    assert chosen.score(counts[3000:]) > plain.score(counts[3000:]) + 0.03


def test_the_default_does_as_well_as_tica_on_a_later_stretch_of_a_drifting_recording():
    noise = np.random.default_rng(0).normal(size=(3000, 40))
    X = drift(3000, 40) * np.geomspace(0.1, 0.01, 40) + noise
    X[:, :2] += 0.1 * noise[:, 2:4].cumsum(0)
    earlier, later = X[:2200], X[2200:]
    centred = earlier - earlier.mean(0)
    lagged = centred[:-1].T @ centred[1:]
    slowest = later @ eigh(lagged + lagged.T, centred.T @ centred)[1][:, -2:]
    white = np.linalg.qr(slowest - slowest.mean(0)).Q
    fitted = PairEigenfunctions(3, max_steps=300).fit(earlier)
    assert fitted.score(later) > 1 + np.trace(white[:-1].T @ white[1:]) - 0.03
    assert fitted.linear_


def test_a_small_but_sure_gain_over_linear_functions_keeps_the_network():
    """The slowest function is a step between two wells, which a line nearly follows."""
    wells = walk(np.array([[0.95, 0.05], [0.05, 0.95]]), 3000)
    X = (2 * wells + np.random.default_rng(1).normal(0, 0.25, 3000))[:, None]
    fitted = PairEigenfunctions(2, max_steps=300).fit(X)
    assert not fitted.linear_
    assert fitted.eigenvalues_[1] == pytest.approx(0.9, abs=0.02)


def test_a_switch_that_validation_misses_keeps_the_network():
    rng = np.random.default_rng(1)
    X = (1 + np.cumsum(rng.random(6000) < 0.002) % 2)[:, None] * rng.normal(size=(6000, 4))
    assert PairEigenfunctions(window=16, max_steps=100, augment=False).fit(X).eigenvalues_[1] > 0.9


def test_windows_of_a_reversible_process_are_not_said_to_cycle():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        linear(window=8).fit(drift(20_000))
    assert not [warning for warning in caught if "cycles" in str(warning.message)]


def test_a_neuron_that_seldom_fires_is_not_magnified():
    counts = np.random.default_rng(0).poisson([0.002, 0.2], (5000, 2))
    assert np.ptp(Scaling.of(counts)(counts).numpy(), axis=0).tolist() == pytest.approx(
        counts.max(0)
    )


def test_explicit_pairs_have_no_lags_to_draw_or_vary():
    X = decaying([5, 2], 500)
    with pytest.raises(InputError, match="augment needs recordings"):
        linear(augment=True).fit(X[:-1], positives=X[1:])
    with pytest.raises(InputError, match="no lag to vary"):
        linear().fit(X[:-1], positives=X[1:]).timescales_by_lag(X, [1, 2])


def test_the_control_is_the_model_that_the_fit_started_from():
    X, encoder = decaying([5, 2], 500), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    fitted = PairEigenfunctions(2, encoder=encoder, max_steps=1, learning_rate=1e-12).fit(X)
    assert fitted.untrained_eigenvalues_ == pytest.approx(fitted.eigenvalues_, abs=1e-6)


@pytest.mark.parametrize("cca", [False, True])
def test_the_window_does_not_lengthen_the_timescales(cca):
    X = decaying([20], 12_000)
    fitted = linear(window=16, cca=cca).fit(X)
    low, high = fitted.timescale_intervals_[1]
    assert 15 < low < fitted.timescales_[1] < high < 28
    assert np.isnan(fitted.timescales_[2])  # There is no second process.
    assert fitted.timescales_by_lag(X, [16])["timescale"][0] == pytest.approx(fitted.timescales_[1])


def test_windows_that_share_rows_imply_no_timescale():
    X = decaying([20], 4000)
    with pytest.warns(AtlasWarning, match="no timescale is given"):
        fitted = linear(window=4, lag=1).fit(X)
    assert np.isnan(fitted.timescales_).all()
    with pytest.raises(ValueError, match="With this window, a lag == 2, must be >= 4"):
        fitted.timescales_by_lag(X, [2, 4])
