"""Copies are found in signals of many kinds, and other recordings of the same kind are not."""

import numpy as np
import pytest
from scipy.signal import lfilter

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.history.matching import places_in
from lightning_atlas.data.history.record import entry_of

ROWS = 20_000
TIME = np.arange(ROWS)[:, None]


def chaos(rng):
    state, path = rng.normal(size=3) + 10, []
    for _ in range(ROWS):
        x, y, z = state
        state = state + 0.01 * np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])
        path.append(state)
    return np.array(path)


SIGNALS = {
    "noise": lambda rng: rng.normal(size=(ROWS, 40)),
    "drift": lambda rng: 1e4 + rng.normal(size=(ROWS, 1)).cumsum(0),
    "smooth": lambda rng: lfilter([1], [1, -1.9, 0.91], rng.normal(size=(ROWS, 2)), axis=0),
    "beats": lambda rng: np.sin(TIME * np.pi / 25) ** 9 + rng.normal(0, 0.01, (ROWS, 1)),
    "tones": lambda rng: np.sin(TIME / [7, 11] + rng.uniform(0, 6, 2)),
    "spikes": lambda rng: rng.poisson(0.03, (ROWS, 1)),
    "states": lambda rng: np.eye(3)[(rng.random(ROWS) < 0.05).cumsum() % 3],
    "chaos": chaos,
}


def source(*recordings):
    return SequenceDataModule.from_arrays(list(recordings), window=2).source


@pytest.mark.parametrize("kind", SIGNALS)
def test_pieces_of_a_recording_are_found_among_new_rows(kind):
    old, new = (SIGNALS[kind](np.random.default_rng(seed)) for seed in (1, 2))
    places = np.repeat(np.uint8([1, 2, 4]), [3_000, 15_000, 2_000])
    entry = entry_of(source(old), "rows", places)
    assert not places_in(entry, source(new), "rows").any()
    assert source(old, new).shared_runs.empty

    rows = np.r_[17_000:19_000, 1_001:5_000]
    found = places_in(entry, source(np.concatenate([old[rows], new]).astype(np.float32)), "rows")
    assert (found[: len(rows)] & places[rows] > 0).all()
    assert (found[len(rows) :] > 0).mean() < 0.05
