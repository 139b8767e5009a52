import mne
import numpy as np

from tests.data.recordings.formats.reading import read


def test_the_onsets_of_resampled_epochs_are_in_their_own_rows():
    info = mne.create_info(2, 100.0, "eeg")
    raw = mne.io.RawArray(np.random.default_rng(0).normal(size=(2, 600)), info, verbose=False)
    epochs = mne.make_fixed_length_epochs(raw, 2, preload=True, overlap=1, verbose=False)
    assert read(epochs.resample(50)).units.onset.tolist() == [0, 50, 100, 150, 200]
