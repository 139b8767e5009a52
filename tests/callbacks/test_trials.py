"""Scores of whole trials, of centred groups, and in a label's own unit."""

import mne
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.callbacks import LinearProbe
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.probing.labels import NO_LABEL, by_trial
from lightning_atlas.probing.readout import Labelled as Rows
from tests.callbacks.strangers import Labelled, Stranger, Subjects, Transparent

pytestmark = pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
RATE = 20


class Averager(Stranger):
    def forward(self, inputs):
        return inputs.mean(2)


@pytest.fixture(scope="module")
def sessions(tmp_path_factory):
    """Every 5 s an event, whose class weakly shifts the signal from 1 to 4 s after it."""
    folder, rng = tmp_path_factory.mktemp("sessions"), np.random.default_rng(0)
    for name in "abc":
        classes, signal = rng.permutation([0, 1] * 20), rng.normal(size=(40, 5 * RATE))
        signal[:, RATE : 4 * RATE] += classes[:, None] - 0.5
        info = mne.create_info(1, RATE, "eeg")
        raw = mne.io.RawArray(signal.reshape(1, -1), info, verbose="error")
        raw.set_annotations(mne.Annotations(5 * np.arange(40), 0, classes.astype(str)))
        raw.save(folder / f"{name}_raw.fif", verbose="error")
    return folder


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=30).filter(lambda own: max(own) >= 0))
def test_a_trial_is_the_mean_of_its_rows(trials):
    features, owners = torch.randn(len(trials), 2), torch.tensor(trials)
    pooled, firsts = by_trial(Rows(features, 10 * owners[:, None]), owners)
    expected = pd.DataFrame(features).groupby(np.array(trials)).mean().drop(-1, errors="ignore")
    np.testing.assert_allclose(pooled.features, expected, atol=1e-5)
    assert pooled.labels[:, 0].tolist() == (10 * expected.index).tolist()
    assert owners[firsts].tolist() == expected.index.tolist()


@pytest.mark.parametrize("most", [10_000, 30])
def test_every_event_is_one_trial(sessions, most):
    data = SequenceDataModule(sessions, window=4, event_span=(1, 4), max_probe_windows=most)
    trials = np.array(data.label_trials("test"))
    labels = torch.cat([batch[1] for batch in data.labelled_batches("test")])[:, 0]
    classes = pd.Series(labels).groupby(trials).agg(["min", "max"]).drop(-1, errors="ignore")
    assert classes["min"].equals(classes["max"])
    assert sorted(classes["min"].value_counts()) == [20, 20]
    assert data.label_recordings("test") == data.budget()["test_recordings"] * len(trials)


def test_a_trial_is_judged_by_all_its_windows(sessions, make_trainer):
    data = SequenceDataModule(sessions, window=2, event_span=(1, 4))
    trainer = make_trainer(callbacks=LinearProbe("whitened"))
    (metrics,) = trainer.test(Averager(), data, verbose=False)
    # The means of 2 and of 60 samples lie 0.71 and 3.9 standard deviations from the boundary.
    assert metrics["test/whitened_probe/accuracy"] == pytest.approx(0.76, abs=0.04)
    assert metrics["test/whitened_probe/accuracy_by_trial"] == 1
    assert metrics["test/majority/accuracy_by_trial"] == 0.5


@pytest.mark.parametrize("by", ["group", "recording"])
def test_centring_removes_each_ones_offset(make_trainer, by):
    def accuracy(offset, **options):
        data = Labelled()
        setattr(data, f"label_{by}s", lambda split: np.arange(len(data.splits[split][0])) % 2)
        data.splits["test"][0][::2, 0] += offset
        trainer = make_trainer(callbacks=LinearProbe("whitened", baseline=False, **options))
        return trainer.test(Transparent(), data, verbose=False)[0]["test/whitened_probe/accuracy"]

    assert accuracy(5) < 0.75
    assert accuracy(5, centre_by=by) == accuracy(0, centre_by=by) > 0.85


def test_centring_needs_groups(make_trainer):
    trainer = make_trainer(callbacks=LinearProbe(centre_by="group"))
    with pytest.raises(InputError, match="group_by"):
        trainer.test(Transparent(), Labelled(), verbose=False)


def test_the_median_error_is_in_the_labels_unit(make_trainer):
    data = Subjects()
    labels = data.splits["test"][1]
    labels[:, 1] += torch.linspace(-8, 8, len(labels))  # The probe is exact but for this.
    trainer = make_trainer(callbacks=LinearProbe("whitened"))
    (metrics,) = trainer.test(Transparent(), data, verbose=False)
    assert metrics["test/whitened_probe/median_error/sum"] == pytest.approx(4, abs=0.1)


def test_a_label_that_a_trial_or_a_group_lacks_leaves_the_others_scored(make_trainer):
    data = Subjects()
    inputs, labels = data.splits["test"]
    data.label_trials = lambda split: data.splits[split][1][:, 0].long()  # The sum varies in each.
    labels[inputs[:, -1] <= -0.5, 1] = NO_LABEL
    probe = LinearProbe("whitened", baseline=False)
    (metrics,) = make_trainer(callbacks=probe).test(Transparent(), data, verbose=False)
    assert metrics["test/whitened_probe/accuracy_by_trial"] == 1
    lacking, whole, _ = probe.findings.tables["probe_by_group"]
    assert lacking["whitened_probe/accuracy"] > 0.8
    assert whole.keys() - lacking.keys() >= {"whitened_probe/r2"}
