"""Behaving as a scikit-learn transformer, and as a guest in the user's program."""

import logging
import pickle
import random
import signal
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from torch import nn

from lightning_atlas import distributed
from lightning_atlas.errors import AtlasError, AtlasWarning, InputError
from lightning_atlas.estimators import PairEigenfunctions
from lightning_atlas.methods import VICReg
from tests.estimators.systems import drift

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning"),
    pytest.mark.usefixtures("small_solver"),
]

X = drift()


def quick(**settings):
    return PairEigenfunctions(**{"max_steps": 2} | settings)


@estimator_checks.parametrize_with_checks([quick()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_global_output_transform_pandas",
        "check_set_output_transform",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_checks_of_names(check):
    getattr(estimator_checks, check)("PairEigenfunctions", quick())


def test_a_list_of_dataframes_gives_a_list_of_dataframes():
    frames = [pd.DataFrame(X, columns=list("abc"))[part] for part in np.s_[:150, 150:]]
    outputs = quick().set_output(transform="pandas").fit_transform(frames)
    assert [list(out.index) for out in outputs] == [list(frame.index) for frame in frames]
    assert list(outputs[0].columns) == [f"paireigenfunctions{i}" for i in range(4)]
    with pytest.raises(ValueError, match="same order"):
        quick().fit([frames[0], frames[1][list("cba")]])


def test_a_row_gets_the_window_around_it_and_the_edges_repeat():
    pairs = quick(window=4, lag=4).fit(X)
    whole = pairs.transform(X)
    assert np.array_equal(pairs.transform(X[100:104]), whole[[102] * 4])
    assert np.array_equal(whole[[0, 1, -1]], whole[[2, 2, -2]])
    assert not np.array_equal(whole[2], whole[3])


def test_a_search_over_a_pipeline_prefers_the_encoder_that_sees_the_signal():
    rows = np.c_[np.random.default_rng(0).normal(size=(len(X), 3)), X]
    blind = nn.Sequential(nn.Linear(6, 3, bias=False))
    blind[0].weight.data = torch.eye(3, 6)
    grid = {"paireigenfunctions__encoder": [blind, nn.Flatten()]}
    search = GridSearchCV(make_pipeline(StandardScaler(), quick(max_steps=0)), grid, cv=2).fit(rows)
    assert search.best_index_ == 1


def test_searches_over_recordings_and_over_explicit_pairs():
    search = GridSearchCV(quick(encoder=nn.Flatten()), {"cca": [False]}, cv=2, error_score="raise")
    assert search.fit([X, drift(300, seed=1)]).best_score_ > 3
    with pytest.raises(InputError, match="enable_metadata_routing"):
        search.fit(X[:-1], positives=X[1:])
    with sklearn.config_context(enable_metadata_routing=True):
        assert search.fit(X[:-1], positives=X[1:]).best_score_ > 3


def test_random_state_decides_the_result_in_any_grad_mode():
    first = quick(encoder="MLP").fit_transform(X)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert np.array_equal(quick(encoder="MLP").fit_transform(torch.tensor(X)), first)
    assert not np.allclose(quick(encoder="MLP", random_state=1).fit_transform(X), first)


def test_it_leaves_no_trace_even_under_slurm(tmp_path, monkeypatch, capfd, caplog):
    def state():
        streams = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()  # noqa: NPY002
        levels = [logging.getLogger(name).level for name in ("", "lightning.pytorch")]
        return pickle.dumps(streams), levels, [*map(signal.getsignal, signal.valid_signals())]

    monkeypatch.chdir(tmp_path)
    for name in ("SLURM_NTASKS", "SLURM_JOB_ID", "SLURM_PROCID"):
        monkeypatch.setenv(name, "4")
    before = state()
    quick(random_state=None).fit(X).transform(X)
    assert state() == before
    assert (list(tmp_path.iterdir()), capfd.readouterr(), caplog.records) == ([], ("", ""), [])


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"method": "vicregg"}, {}, "Did you mean 'VICReg'"),
        ({"encoder": nn.Flatten}, {}, "a name or an instance"),
        ({"encoder": nn.Linear(7, 2)}, {}, "does not fit"),
        ({"encoder": "TemporalConvNet"}, {}, "window is 1"),
        ({"method": "EdgePrediction"}, {}, "images"),
        ({"method": VICReg(), "learning_rate": 0.1}, {}, "instance"),
        ({"learning_rate": 1e30}, {}, "Lower the learning rate"),
        ({"lag": 0}, {}, "lag"),
        ({"lag": 400}, {}, "needs window"),
        ({"lag": 300}, {}, "too few"),
        ({"lag": 2}, {"positives": X}, "leave them at 1"),
        ({"device": "gpu"}, {}, "no device 'gpu'"),
        ({}, {"positives": X[1:]}, "one positive for each row"),
        ({}, {"X": (X, X)}, "pairs or recordings"),
        ({}, {"X": X.reshape(4, 100, 3)}, "trials as a list"),
    ],
)
def test_bad_input_names_its_cause(settings, arguments, message):
    with pytest.raises((AtlasError, ValueError), match=message):
        quick(**settings).fit(**{"X": X} | arguments)


def test_positives_passed_as_y_warn():
    with pytest.warns(AtlasWarning, match="positives=y"):
        quick().fit(X[:-1], X[1:])


def test_a_process_group_is_refused(monkeypatch):
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    with pytest.raises(InputError, match="one process"):
        quick().fit(X)


def test_without_scikit_learn_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "lightning_atlas.estimators")
    with pytest.raises(InputError, match=r"pip install 'lightning-atlas\[sklearn\]'"):
        import_module("lightning_atlas.estimators")
