import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_atlas.contracts import Variable
from lightning_atlas.probing.classifiers import Schedule
from lightning_atlas.probing.convex import (
    LOGISTIC_PENALTIES,
    RIDGE_PENALTIES,
    fit_logistic,
    fit_ridge,
)
from lightning_atlas.probing.probe import Protocol, constant_guesses, fit_probe
from lightning_atlas.probing.readout import Labelled, Readout
from lightning_atlas.probing.whitening import Whitening, covariance

CONVERGED = Protocol(whiten=False, schedule=None)
MIXED = [Variable("value", task="regression"), Variable("sign")]


def test_covariance_across_blocks_of_rows_and_columns():
    features = torch.randn(2100, 520, dtype=torch.float64) + 3
    expected = features.T.cov(correction=0)
    torch.testing.assert_close(covariance(features, features.mean(0)), expected)


@given(st.integers(2, 60), st.integers(1, 30), st.integers(-8, 8))
def test_whitening_is_a_rotation_of_scaled_principal_components(samples, width, exponent):
    torch.manual_seed(samples)
    features = (torch.randn(samples, width) * torch.logspace(0, -4, width) + 5) * 10.0**exponent
    centred = features.double() - features.double().mean(0)
    values, vectors = torch.linalg.eigh(centred.T @ centred / samples)
    expected = centred @ vectors * (values + 0.01 * values.mean()).rsqrt()
    found = Whitening(features, 0.01)(features).double()
    torch.testing.assert_close(found @ found.T, expected @ expected.T, rtol=1e-3, atol=1e-3)


def test_a_readout_absorbs_the_whitening():
    features = torch.randn(50, 6) @ torch.randn(6, 6) + 2
    whitening, readout = Whitening(features, 0.01), Readout(torch.randn(1, 6), torch.randn(1))
    found = whitening.absorb(readout).predict(features - whitening.mean)
    torch.testing.assert_close(found, readout.predict(whitening(features)), rtol=0, atol=1e-4)


def test_ridge_is_scikit_learns_at_each_variables_best_validation_penalty():
    features = torch.randn(140, 30, dtype=torch.float64) * 7 + 3
    signal = features @ torch.randn(30, dtype=torch.float64)
    labels = signal[:, None] + torch.randn(140, 2) * torch.tensor([1.0, 50.0])
    train, val = Labelled(features[:40], labels[:40]), Labelled(features[40:], labels[40:])
    standard = features / train.features.std(0, correction=0)
    chosen = set()
    for column, readout in enumerate(fit_ridge(train, val)):
        peers = [Ridge(p * 40).fit(standard[:40], labels[:40, column]) for p in RIDGE_PENALTIES]
        best = max(peers, key=lambda peer: peer.score(standard[40:], labels[40:, column]))
        expected = torch.as_tensor(best.predict(standard[40:]))
        torch.testing.assert_close(readout.predict(val.features), expected)
        chosen.add(best.alpha)
    assert len(chosen) == 2


@pytest.mark.parametrize("factor", [30, 1000])
def test_one_wild_validation_row_does_not_choose_the_ridge(factor):
    features = torch.randn(900, 8, generator=torch.Generator().manual_seed(0))
    labels = features[:, :4].sum(1, keepdim=True).double()
    features[600] = factor
    train, val = (Labelled(features[rows], labels[rows]) for rows in (slice(600), slice(600, None)))
    (readout,) = fit_ridge(train, val)
    assert readout.weight[0].tolist() == pytest.approx([1] * 4 + [0] * 4, abs=0.01)


@pytest.mark.parametrize("fit", [fit_ridge, fit_logistic])
def test_the_unit_of_one_feature_changes_no_prediction(fit):
    features = torch.randn(200, 6, dtype=torch.float64)
    labels = features[:, :1] if fit is fit_ridge else (features[:, :1] > 0).long()
    predictions = []
    for unit in (1, 1e8):
        rows = features * torch.tensor([1, 1, 1, 1, 1, unit])
        (readout,) = fit(Labelled(rows[:100], labels[:100]), Labelled(rows[100:], labels[100:]))
        predictions.append(readout.predict(rows[100:]))
    torch.testing.assert_close(*predictions)


@pytest.mark.parametrize("units", [(1e-5, 1), (1, 1e5)])
def test_the_whitened_probe_reads_a_feature_in_a_far_smaller_unit(units):
    features = torch.randn(900, 6)
    labels = (features[:, :1] > 0).long()
    features = features * torch.tensor([units[0], *[units[1]] * 4, 0])
    train, val, test = map(Labelled, features.chunk(3), labels.chunk(3))
    protocol = Protocol(whiten=True, schedule=Schedule(max_epochs=24))
    (predicted,) = fit_probe(train, val, [Variable("sign")], protocol, 0).predict(test.features)
    assert (predicted == test.labels[:, 0]).float().mean() > 0.95


def test_logistic_regression_reaches_scikit_learns_optimum_at_the_best_brier_score():
    features = torch.randn(600, 5, dtype=torch.float64)
    labels = (features[:, :4] + 0.5 * torch.randn(600, 4)).argmax(1, keepdim=True) * 9
    features = (features - features[:300].mean(0)) / features[:300].std(0, correction=0)
    train, val = Labelled(features[:300], labels[:300]), Labelled(features[300:], labels[300:])
    (readout,) = fit_logistic(train, val)
    peers = [
        LogisticRegression(C=1 / (300 * p), tol=1e-9, max_iter=999).fit(*train[:1], labels[:300, 0])
        for p in LOGISTIC_PENALTIES
    ]
    one_hot = (val.labels == labels.unique()).numpy()
    best = min(peers, key=lambda peer: ((peer.predict_proba(val.features) - one_hot) ** 2).sum())
    torch.testing.assert_close(readout.weight, torch.as_tensor(best.coef_), rtol=0, atol=5e-3)


@pytest.mark.parametrize("protocol", [CONVERGED, Protocol(whiten=True, schedule=Schedule(4))])
def test_regression_on_few_rows_of_correlated_features_is_scikit_learns_ridge(protocol):
    sources = torch.randn(3, 200, 4)
    features = sources @ torch.randn(4, 150) + torch.randn(3, 200, 150) + 50
    labels = torch.stack([sources[..., 0] + torch.randn(3, 200), sources[..., 1] > 0], dim=2)
    train, val, test = map(Labelled, features, labels.double())
    variables = [Variable("amount", task="regression"), Variable("sign")]
    amount, sign = fit_probe(train, val, variables, protocol, 0).predict(test.features)
    peers = (make_pipeline(StandardScaler(), Ridge(200 * p)) for p in RIDGE_PENALTIES)
    fits = [peer.fit(train.features.double(), train.labels[:, 0]) for peer in peers]
    best = max(fits, key=lambda peer: peer.score(val.features, val.labels[:, 0]))
    assert amount.tolist() == pytest.approx(best.predict(test.features), abs=1e-3)
    assert (sign == test.labels[:, 1]).double().mean() > 0.8


def test_the_probe_of_separable_classes_converges_too():
    """Its loss is tiny long before the optimum, which shows on rows near the boundaries."""
    labels = torch.arange(2000) % 10
    features = 2 * torch.eye(64)[labels] + 0.3 * torch.randn(2000, 64)
    features = (features - features.mean(0)) / features.std(0, correction=0)
    train = Labelled(features, labels[:, None])
    (readout,) = fit_logistic(train, train)  # So the weakest penalty wins.
    peer = LogisticRegression(C=1 / (2000 * LOGISTIC_PENALTIES[-1]), tol=1e-12, max_iter=5000)
    others = torch.randn(5000, 64)
    expected = peer.fit(features.double(), labels).predict(others.double())
    assert (readout.predict(others).numpy() != expected).mean() < 0.02


@given(st.integers(-6, 6), st.integers(0, 9))
def test_the_converged_probe_does_not_depend_on_any_features_scale_or_offset(exponent, seed):
    torch.manual_seed(seed)
    signal = torch.randn(2, 200, 4, dtype=torch.float64)
    labels = (signal[..., :3] + 0.5 * torch.randn(2, 200, 3)).argmax(2, keepdim=True)

    def predictions(features):
        probe = fit_probe(*map(Labelled, features, labels), [Variable("v")], CONVERGED, seed=0)
        return probe.predict(features[1])[0]

    scaled = (signal + 7) * torch.logspace(0, 3, 4) * 10.0**exponent
    assert (predictions(scaled) != predictions(signal)).sum() <= 1


def test_whitening_recovers_the_score_of_a_signal_hidden_under_an_offset():
    signal = torch.randn(2, 1280, 8)
    labels = signal[..., :3].argmax(2, keepdim=True)

    def accuracy(features, whiten):
        train, val = map(Labelled, features, labels)
        probe = fit_probe(train, val, [Variable("v")], Protocol(whiten, Schedule(4)), seed=0)
        return (probe.predict(val.features)[0] == val.labels[:, 0]).float().mean()

    hidden, in_the_open = 10 + 0.01 * signal, accuracy(signal, whiten=False)
    assert accuracy(hidden, whiten=False) < in_the_open - 0.4
    assert accuracy(hidden, whiten=True) > in_the_open - 0.02


@pytest.mark.parametrize("schedule", [Schedule(20), None])
def test_constant_features_give_the_constant_guesses(schedule):
    labels = torch.tensor([[1.0, 4.0], [2.0, 7.0], [6.0, 7.0]])
    data = Labelled(torch.full((3, 5), 0.1), labels)
    value, sign = fit_probe(data, data, MIXED, Protocol(True, schedule), 0).predict(data.features)
    assert value.tolist() == pytest.approx([3, 3, 3])
    assert sign.tolist() == [7, 7, 7]
    assert constant_guesses(labels, MIXED) == [3, 7]


def test_a_whitened_probe_keeps_a_label_that_is_far_from_zero():
    features = torch.randn(300, 2)
    rows = Labelled(features, 1.7e9 + 10 * features[:, :1].double())
    probe = fit_probe(rows, rows, [Variable("time", task="regression")], Protocol(True, None), 0)
    torch.testing.assert_close(probe.predict(features)[0], rows.labels[:, 0], rtol=0, atol=0.01)


def test_a_signal_under_far_larger_nuisance_directions_is_found():
    torch.manual_seed(0)
    classes, hidden = torch.randint(2, (3000,)), torch.randn(3000, 32)
    hidden[:, :16] *= 300
    hidden[:, 16] += 4 * classes  # The best accuracy is Φ(2) = 0.977.
    features = hidden @ torch.linalg.qr(torch.randn(32, 32)).Q
    train, val, test = map(Labelled, features.split(1000), classes[:, None].split(1000))
    (readout,) = fit_logistic(train, val)
    assert (readout.predict(test.features) == test.labels[:, 0]).float().mean() > 0.95


@pytest.mark.parametrize("solver", ["whitening", "logistic"])
def test_a_ridge_below_the_rounding_of_the_covariance_does_not_crash(solver):
    """Copies of a few features, of which some are nearly always 0, as those of a rare chart are."""
    base = torch.randn(3000, 4, generator=(generator := torch.Generator().manual_seed(0)))
    base[1:, 2] = base[:-1, 3] = 0
    features = base.repeat(1, 100) * torch.rand(400, generator=generator)
    labels = (base[:, :1] > 0).long()
    if solver == "whitening":
        assert Whitening(features, 1e-12)(features).var(0).sum() == pytest.approx(4, abs=0.1)
    else:
        (fit,) = fit_logistic(Labelled(features, labels), Labelled(features, labels))
        guesses = torch.addmm(fit.bias, features, fit.weight.T).argmax(1)
        assert (guesses == labels[:, 0]).float().mean() > 0.99


def test_features_that_have_decayed_to_nothing_count_as_constant():
    features = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    rows = Labelled(features * torch.tensor([1, 1e-35, 1e-35]), (features[:, :1] > 0).long())
    (fit,) = fit_logistic(rows, rows)
    assert (fit.predict(rows.features) == rows.labels[:, 0]).float().mean() > 0.97


@pytest.mark.parametrize("seed", range(4))
def test_units_that_seldom_fire_get_no_huge_weights(seed):
    torch.manual_seed(seed)
    inputs = torch.randn(2000, 4, dtype=torch.float64)
    directions = torch.nn.functional.normalize(torch.randn(4, 200, dtype=torch.float64), dim=0)
    features = (inputs @ directions - torch.linspace(-1, 3, 200)).relu()
    labels = inputs[:, :1] + 0.5 * torch.randn(2000, 1)
    train, val = (Labelled(features[rows], labels[rows]) for rows in (slice(100), slice(100, 150)))
    peer = Ridge(30).fit(train.features, train.labels).score(features[150:], labels[150:])
    (fit,) = fit_ridge(train, val)
    assert r2_score(labels[150:], fit.predict(features[150:])) > peer - 0.05


@pytest.mark.parametrize("fit", [fit_ridge, fit_logistic])
def test_one_hot_features_of_few_rows_are_still_read(fit):
    states = torch.arange(60) % 20
    rows = Labelled(torch.eye(20)[states], states[:, None] % 3)
    (readout,) = fit(rows, rows)
    assert readout.predict(rows.features).tolist() == pytest.approx(states % 3, abs=0.01)


@pytest.mark.parametrize("shared_scale", [False, True])
def test_a_wild_validation_value_does_not_flatten_the_fit(shared_scale):
    features = torch.randn(600, 5, dtype=torch.float64)
    labels = features.sum(1, keepdim=True)
    features[200] = 1e9
    train, val = (Labelled(features[rows], labels[rows]) for rows in (slice(200), slice(200, 400)))
    (fit,) = fit_ridge(train, val, shared_scale=shared_scale)
    assert r2_score(labels[400:], fit.predict(features[400:])) > 0.99
