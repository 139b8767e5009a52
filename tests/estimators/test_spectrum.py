"""The numbers, against exact spectra and plain linear algebra."""

import warnings

import numpy as np
import pytest
from deeptime.decomposition import TICA
from scipy.linalg import eigh
from torch import nn

from lightning_atlas.errors import AtlasWarning
from lightning_atlas.estimators import PairEigenfunctions
from tests.estimators.systems import CYCLE, STICKY, drift, hidden, walk

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")


def linear(n_components=4, **settings):
    return PairEigenfunctions(n_components, encoder=nn.Flatten(), max_steps=0, **settings)


def plain_eigenvalues(anchors, positives):
    mean = np.concatenate([anchors, positives]).mean(0)
    x, y = anchors - mean, positives - mean
    return np.r_[1, eigh(x.T @ y + y.T @ x, x.T @ x + y.T @ y)[0][::-1]]


@pytest.fixture(scope="module")
def fitted():
    X = hidden(walk(STICKY, 8000))
    return PairEigenfunctions(3).fit(X), X


def test_the_defaults_find_a_spectrum_that_tica_cannot(fitted):
    pairs, X = fitted
    exact = np.linalg.eigvalsh(STICKY)[::-1]
    assert pairs.eigenvalues_ == pytest.approx(exact, abs=0.02)
    assert np.all(np.abs(pairs.validation_eigenvalues_ - exact) < 0.05)
    assert TICA(lagtime=1).fit_fetch(X).singular_values.max() < 0.2
    assert pairs.timescales_[0] == np.inf
    assert np.exp(-1 / pairs.timescales_) == pytest.approx(pairs.eigenvalues_)


def test_the_functions_are_orthonormal_and_have_those_eigenvalues(fitted):
    pairs, X = fitted
    f = pairs.transform(X)
    assert np.all(f[:, 0] == 1)
    assert f.T @ f / len(f) == pytest.approx(np.eye(3), abs=2e-3)
    assert f[:-1].T @ f[1:] / len(f) == pytest.approx(np.diag(pairs.eigenvalues_), abs=5e-3)


def test_the_score_is_the_trace_on_new_data_and_beats_the_control(fitted):
    pairs, _ = fitted
    new = hidden(walk(STICKY, 3000, seed=1), seed=1)
    f = pairs.transform(new)[:, 1:]
    assert pairs.score(new) == pytest.approx(plain_eigenvalues(f[:-1], f[1:]).sum())
    assert pairs.score(new) > pairs.untrained_score(new) + 0.02
    shuffled = np.random.default_rng(0).permutation(new)
    assert pairs.score(shuffled) == pytest.approx(1, abs=0.1)


def test_scoring_what_was_fitted_warns(fitted):
    pairs, X = fitted
    with pytest.warns(AtlasWarning, match="not held out"):
        pairs.score(X[-1000:])


def test_new_data_with_the_same_few_values_is_held_out():
    train, new = (np.eye(3)[walk(STICKY, 4000, seed)] for seed in (0, 1))
    assert linear(3).fit(train).score(new) == pytest.approx(np.trace(STICKY), abs=0.05)


def test_no_pair_crosses_a_recording_and_explicit_pairs_agree():
    recordings = list(drift(6000).reshape(-1, 5, 3)[::-1])
    anchors, positives = (np.concatenate([x[s] for x in recordings]) for s in np.s_[:-2, 2:])
    expected = plain_eigenvalues(anchors, positives)
    assert linear(lag=2).fit(recordings).eigenvalues_ == pytest.approx(expected, abs=1e-5)
    explicit = linear().fit(anchors, positives=positives)
    assert explicit.eigenvalues_ == pytest.approx(expected, abs=1e-5)


def test_units_and_constant_columns_do_not_matter():
    X = drift(4000)
    other = np.c_[X * [1e-9, 1, 1e9] + [0, 1e8, 0], np.full(len(X), 0.1)]
    assert linear().fit(other).eigenvalues_ == pytest.approx(linear().fit(X).eigenvalues_, abs=1e-5)


def test_standard_errors_follow_the_theory_of_an_autoregression():
    pairs = linear(2, lag=1, sampling_rate=100).fit(drift(20_000, 1))
    assert pairs.standard_errors_[1] == pytest.approx(((1 - 0.81) / 20_000) ** 0.5, rel=0.2)
    assert pairs.timescales_[1] == pytest.approx(-0.01 / np.log(0.9), rel=0.1)


def test_overfitting_warns_and_gains_no_score():
    noise, new = np.random.default_rng(0).normal(size=(2, 4000, 200))
    with pytest.warns(AtlasWarning) as caught:
        pairs = linear().fit(noise)
    assert any("overfitted" in str(warning.message) for warning in caught)
    assert pairs.eigenvalues_[1] > 0.2
    assert pairs.score(new) == pytest.approx(1, abs=0.1)


def test_an_eigenvalue_that_an_error_lowers_warns_with_the_true_decay():
    """Noise takes a fifth of the variance, so the correlations are 0.8 · 0.9 and 0.8 · 0.9²."""
    slow = drift(20_000, 1)
    X = slow + 0.5 * slow.std() * np.random.default_rng(1).normal(size=slow.shape)
    with pytest.warns(AtlasWarning, match=r"eigenvalues_\[1\].* too low.* of 0\.6[3-6]"):
        assert linear(2).fit(X).eigenvalues_[1] == pytest.approx(0.72, abs=0.02)
    linear(2).fit(X[:-1], positives=X[1:])  # Explicit pairs have no second lag.


def test_cca_learns_a_cycle():
    pairs = PairEigenfunctions(cca=True).fit(hidden(walk(CYCLE, 4000)))
    assert pairs.eigenvalues_ == pytest.approx(np.linalg.svd(CYCLE)[1], abs=0.03)
    assert pairs.score(hidden(walk(CYCLE, 2000, 1), 1)) == pytest.approx(3.7, abs=0.1)


def test_a_cycle_without_cca_warns_and_its_negative_eigenvalue_has_no_timescale():
    with pytest.warns(AtlasWarning, match="cca=True"):
        pairs = linear().fit(np.eye(4)[walk(CYCLE, 8000)])
    assert pairs.eigenvalues_ == pytest.approx([1, 0, 0, -0.9], abs=0.02)
    assert np.isnan(pairs.timescales_[-1])


@pytest.mark.parametrize(
    ("pairs", "X", "message"),
    [
        (linear(6), drift(4000), "Only 4 of 6"),
        (linear(), drift(100), "Too few pairs"),
        (linear(window=4, lag=1), drift(4000), "share rows"),
        (linear(), [drift(4000), drift(1)], r"X\[1\]"),
        (PairEigenfunctions(3, max_steps=10), hidden(walk(STICKY, 4000)), "still rising"),
    ],
)
def test_doubts_are_said(pairs, X, message):
    with warnings.catch_warnings(action="ignore"), pytest.warns(AtlasWarning, match=message):
        pairs.fit(X)


def test_one_wild_value_does_not_hide_a_slow_function():
    X = drift(4000, 1)
    clean = linear(2).fit(X).eigenvalues_[1]
    X[1000] = 99_999
    assert linear(2).fit(X).eigenvalues_[1] == pytest.approx(clean, abs=0.04)


def test_the_lag_follows_the_window():
    noise = np.random.default_rng(0).normal(size=(40_000, 1))
    assert linear(2, window=10).fit(noise).eigenvalues_[1] < 0.2
