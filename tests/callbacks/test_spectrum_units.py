"""What a spectrum's interval takes as independent, and which functions get a timescale."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from lightning_atlas.callbacks import KernelPCA
from lightning_atlas.data import SequenceDataModule
from lightning_atlas.reporting.scores import verdict
from lightning_atlas.spectral.timescales import confirmed
from tests.callbacks.strangers import Stranger


class Half(Stranger):
    """The model reads the first four channels, and its control the other four."""

    def __init__(self, first=0):
        super().__init__()
        self.first = first

    def forward(self, windows):
        return windows[:, self.first : self.first + 4, 0] * self.layers[1].weight[0]

    def untrained_copy(self):
        return Half(4)


def recordings(count, seed):
    """Both halves follow one law, and forget at another pace in each recording."""
    rng = np.random.default_rng(seed)
    decays = np.exp(-np.exp(rng.normal(-2, 0.5, (count, 2))))
    halves = [
        [lfilter([(1 - d * d) ** 0.5], [1, -d], rng.normal(size=(4, 800))) for d in pair]
        for pair in decays
    ]
    return SequenceDataModule.from_arrays([np.vstack(own).T for own in halves], window=4)


@pytest.fixture
def score(make_trainer, monkeypatch):
    monkeypatch.setattr(KernelPCA, "draw", lambda *_: None)

    def run(data):
        spectrum = KernelPCA(num_components=5, baseline=False)
        make_trainer(callbacks=spectrum).test(Half(), data, verbose=False)
        return spectrum.results["test"].scores["spectrum/held_out_mean"]

    return run


def test_few_held_out_recordings_get_no_verdict(score):
    assert verdict(score(recordings(10, 0))) == "too few recordings"


def test_differences_between_recordings_are_noise(score):
    scores = [score(recordings(25, seed)) for seed in range(12)]
    assert {(own.difference.unit, own.difference.count) for own in scores} == {("recordings", 5)}
    assert sum(verdict(own) != "within noise" for own in scores) <= 2


def test_each_pair_has_the_unit_that_it_came_from():
    levels = [np.random.default_rng(n).normal(100 * n, size=(50 + 9 * n, 1)) for n in range(30)]
    data, sizes = SequenceDataModule.from_arrays(levels, window=4), [40, 40, 900]
    parts = [data.pair_batches("test", size, (index, 3)) for index, size in enumerate(sizes)]
    values = torch.cat([batch.anchor[:, 0, 0] for part in parts for batch in part]).numpy()
    centre, scale = (data.preparation[name][0] for name in ("centres", "scales"))
    assert data.pair_units("test", sizes)[1] == ((values * scale + centre) / 100).round().tolist()


@pytest.mark.parametrize(
    ("errors", "kept"),
    [([0, 0.4, 0.1, 0.1], [1, 2]), ([0, 0.4, 0.4, 0.1], []), ([0] * 4, [1, 2, 3])],
)
def test_a_slow_function_counts_if_a_faster_one_is_confirmed(errors, kept):
    assert confirmed(torch.tensor([1, 0.8, 0.5, 0.1]), torch.tensor(errors)).tolist() == kept
