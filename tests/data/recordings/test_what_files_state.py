"""A clock, a label or a subject counts wherever a file or a DataFrame keeps it."""

from decimal import Decimal

import h5py
import mne
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError

NOISE = np.random.default_rng(0).normal(size=(600, 3))
FRAME = pd.DataFrame(NOISE, columns=["x", "y", "z"])
WITH_A_GAP = np.r_[:300, 5000:5300]


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def lengths(frame, **options):
    return SequenceDataModule.from_arrays(frame, window=3, **options).source.lengths.tolist()


@pytest.mark.parametrize(
    "frame",
    [
        pd.concat([FRAME[:300], FRAME[1:301]]),
        pd.concat([FRAME[:300], FRAME[:300]], keys=[1, 2]),
        pd.concat([FRAME[:300], FRAME[:300]], keys=["a", "b"], names=["part", "row"]),
        FRAME.assign(reading=WITH_A_GAP).set_index("reading"),
        FRAME.assign(t=WITH_A_GAP).set_index("t"),
        FRAME.assign(timestamps=WITH_A_GAP).set_index("timestamps"),
        FRAME.set_index(pd.date_range("2000", periods=6000)[WITH_A_GAP].astype(str)),
    ],
)
def test_an_index_shows_a_break(frame):
    assert lengths(frame) == [300, 300]


@pytest.mark.parametrize(("names", "period"), [(["day", "hour"], 24), (["year", "month"], 12)])
def test_a_calendar_starts_again_without_a_break(names, period):
    index = pd.MultiIndex.from_arrays(np.divmod(np.arange(600), period), names=names)
    assert lengths(FRAME.set_index(index)) == [600]


@pytest.mark.parametrize("name", ["timestamps_ms", "lsl_timestamp", "sample_index"])
def test_a_clock_beside_the_signal_shows_a_break(tmp_path, name):
    path = hdf5(tmp_path / "a.h5", {"eeg": NOISE, name: WITH_A_GAP})
    assert SequenceDataModule(path, window=3).source.lengths.tolist() == [300, 300]


@pytest.mark.parametrize(
    ("more", "label"),
    [
        ({"sample_index": np.arange(600) * 2 % 256}, None),
        ({"time_left": np.arange(600)[::-1]}, None),
        ({"person": np.repeat(["absent", "present"] * 3, 100)}, "person"),
        ({"epoch": np.repeat(["before", "after"] * 3, 100)}, "epoch"),
    ],
)
def test_other_columns_do_not_cut_what_the_clock_joins(more, label):
    assert lengths(FRAME.assign(time_s=np.arange(600) / 100, **more), label_columns=label) == [600]


def test_whole_numbers_that_are_held_and_decimals_are_signals():
    pulse = np.random.default_rng(0).integers(60, 160, 100).repeat(60)
    frame = pd.concat([FRAME] * 10, ignore_index=True).assign(pulse=pulse)
    frame["x"] = [Decimal(f"{value:.3f}") for value in frame["x"]]
    assert SequenceDataModule.from_arrays(frame).channel_names == ["x", "y", "z", "pulse"]


def test_a_label_among_named_or_numbered_columns_is_refused(tmp_path):
    values = np.c_[NOISE, np.arange(600) // 50 % 3]
    path = hdf5(tmp_path / "a.h5", {"data": values, "columns": np.array([*"abcd"], "S")})
    for make, raw in [
        (SequenceDataModule, path),
        (SequenceDataModule.from_arrays, pd.DataFrame(values)),
    ]:
        with pytest.raises(InputError, match="as a label does"):
            make(raw).setup("fit")


@pytest.mark.parametrize("more", [{"subject": 3}, {"ch_names": np.array([*"abc"], object)}])
def test_only_classes_show_the_trials_axis_of_a_matlab_file(tmp_path, more):
    savemat(tmp_path / "a.mat", {"data": NOISE.reshape(30, 3, 20), **more})
    with pytest.raises(InputError, match="which axis holds the trials"):
        SequenceDataModule(tmp_path / "a.mat", window=3).setup("fit")


@pytest.mark.parametrize(
    ("arrays", "dataset"),
    [
        (lambda own: {"signal/x": own[:, 0], "signal/y": own[:, 1]}, None),
        (lambda own: {"signal/eeg": own, "signal/emg": own[:, :2]}, "eeg"),
        (lambda own: {"log": np.rec.fromarrays(own.T)}, "log"),
    ],
)
def test_a_subject_is_found_in_every_layout_of_hdf5(tmp_path, arrays, dataset):
    for number in range(8):
        hdf5(tmp_path / f"{number}.h5", arrays(NOISE + number) | {"meta/subject": number % 4})
    assert SequenceDataModule(tmp_path, dataset=dataset).budget()["held_out"] == "people"


def test_a_vector_that_cannot_fit_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**12,), "f4", chunks=True, fillvalue=np.nan)
    with pytest.raises(InputError, match="Reading an array"):
        SequenceDataModule(tmp_path / "a.h5").setup("fit")


def test_a_missing_value_does_not_respell_the_classes_of_its_file(tmp_path):
    for number, values in enumerate([[1, 2, 1], [1, 2, None]]):
        raw = mne.io.RawArray(NOISE.T + number, mne.create_info(3, 100.0, "eeg"), verbose=False)
        raw.save(tmp_path / f"sub-{number}_eeg.fif", verbose=False)
        events = pd.DataFrame({"onset": [0, 2, 4], "duration": 1, "value": values})
        events.to_csv(tmp_path / f"sub-{number}_events.tsv", sep="\t", index=False, na_rep="n/a")
    assert set(SequenceDataModule(tmp_path).source.labels["event"].dropna()) == {"1", "2"}


def test_edited_epochs_that_were_renumbered_are_refused(tmp_path):
    def saved(values):
        epochs = mne.EpochsArray(values, mne.create_info(3, 100.0, "eeg"), verbose=False)
        epochs.save(tmp_path / "a-epo.fif", overwrite=True, verbose=False)
        return SequenceDataModule(tmp_path / "a-epo.fif", window=3, batch_size=4)

    (trained := saved(values := NOISE.reshape(20, 3, 30))).record_training()
    state = trained.state_dict()
    (edited := saved(values[3:] + 1)).load_state_dict(state)
    with pytest.raises(InputError, match="has changed since"):
        edited.blocks("test")


@pytest.mark.parametrize("clock", ["t", "ts", "seconds"])
def test_a_clock_outranks_an_index_and_a_counter(clock):
    steps = np.random.default_rng(0).integers(1, 9, 600).cumsum()
    frame = FRAME.assign(step=steps, **{clock: np.arange(600) / 100}).set_index(steps)
    assert lengths(frame) == [600]


def test_the_rate_of_another_group_is_not_the_signals(tmp_path):
    arrays = {"imu/x": NOISE[:, 0], "imu/y": NOISE[:, 1], "imu/fs": 100, "camera/rate": 30}
    assert SequenceDataModule(hdf5(tmp_path / "a.h5", arrays)).samples_per_second() == 100


@pytest.mark.parametrize("group_by", [None, "subject"])
def test_a_table_that_is_partitioned_by_subject_holds_out_people(tmp_path, group_by):
    frame = pd.DataFrame({"x": NOISE.ravel(), "subject": np.arange(NOISE.size) // 300})
    frame.to_parquet(tmp_path / "parts", partition_cols=["subject"])
    data = SequenceDataModule(tmp_path / "parts", window=3, group_by=group_by)
    assert data.budget()["held_out"] == "people"
