import h5py
import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch

from lightning_atlas.data import SequenceDataModule

NAMES = ["Fz", "Cz", "Pz"]
SIGNAL = np.random.default_rng(0).normal(size=(3, 3000))
OPTIONS = {"window": "0.2s", "seed": 0}


def make_raw(signal=SIGNAL, bads=()):
    raw = mne.io.RawArray(signal, mne.create_info(NAMES, 100.0, "eeg"), verbose=False)
    raw.info["bads"] = list(bads)
    return raw


def first_batch(data):
    data.setup("fit")
    return next(iter(data.train_dataloader())).anchor


def test_every_format_gives_the_batches_of_the_plain_array(tmp_path):
    make_raw().save(tmp_path / "a_raw.fif", fmt="double", verbose=False)
    scipy.io.savemat(tmp_path / "a.mat", {"eeg": SIGNAL, "fs": 100, "channels": NAMES})
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("eeg", data=SIGNAL.T).attrs["sfreq"] = 100
    frame = pd.DataFrame(SIGNAL.T, columns=NAMES)
    frame.attrs["sfreq"] = 100
    frame.to_parquet(tmp_path / "a.parquet")
    modules = [SequenceDataModule(path, **OPTIONS) for path in tmp_path.iterdir()]
    modules += [SequenceDataModule.from_arrays(given, **OPTIONS) for given in (make_raw(), frame)]
    expected = first_batch(SequenceDataModule.from_arrays(SIGNAL.T, window=20, seed=0))
    for data in modules:
        assert torch.equal(first_batch(data), expected)


@pytest.mark.filterwarnings("ignore::lightning_atlas.errors.AtlasWarning")
def test_a_folder_shares_its_classes_and_leaves_out_what_any_file_marks_bad(tmp_path):
    for index, bads in enumerate([[], ["Cz"], [], []]):
        signal = np.random.default_rng(index).normal(size=(3, 3000))
        signal[0, 1000:1500] += 15  # The rows of "high".
        raw = make_raw(signal, bads)
        raw.set_annotations(mne.Annotations([10, 20], 5, ["high", "zero" if index % 2 else "calm"]))
        raw.save(tmp_path / f"{index}_raw.fif", verbose=False)
    data = SequenceDataModule(tmp_path, "event", window=1)
    data.setup("fit")
    windows, labels = map(torch.cat, zip(*data.labelled_batches("train"), strict=True))
    assert windows.shape == (2 * 1000, 2, 1)
    assert torch.equal(labels[:, 0] == 1, windows[:, 0, 0] > 5)
