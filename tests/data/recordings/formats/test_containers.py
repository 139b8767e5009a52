from datetime import UTC, datetime
from posixpath import dirname

import h5py
import numpy as np
import pymatreader
import pynwb
import pytest
import scipy.io
import scipy.sparse

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.recordings.formats import containers
from lightning_atlas.data.recordings.formats.array_files import read_hdf5
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import lengths, read, read_all, stretches, trials

NAMES = ["Fz", "Cz", "Pz"]
SIGNAL = np.random.default_rng(0).normal(size=(3, 900))
TRIALS = np.random.default_rng(1).normal(size=(12, 3, 50))
STAGES = np.arange(900) // 300


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


def save_mat73(path, variables):
    """MATLAB's layout: axes reversed, text in UTF-16, and cells as references."""

    def put(group, name, value):
        if isinstance(value, dict):
            node, kind = group.create_group(name), "struct"
            for key, member in value.items():
                put(node, key, member)
        elif isinstance(value, list):
            cells = [put(refs, f"{name}{i}", member).ref for i, member in enumerate(value)]
            node, kind = group.create_dataset(name, None, h5py.ref_dtype, [cells]), "cell"
        elif scipy.sparse.issparse(value):
            node, kind = group.create_group(name), "double"
            node.update(data=value.data, ir=value.indices, jc=value.indptr)
            node.attrs["MATLAB_sparse"] = value.shape[0]
        elif isinstance(value, str):
            node, kind = group.create_dataset(name, None, "u2", [[ord(c)] for c in value]), "char"
        else:
            node, kind = group.create_dataset(name, None, "f8", np.atleast_2d(value).T), "double"
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        refs = file.create_group("#refs#")
        for name, value in variables.items():
            put(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_npz(path, arrays):
    np.savez(path, **arrays)


WRITERS = [("a.h5", save_hdf5), ("a.mat", scipy.io.savemat), ("a.mat", save_mat73)]


@pytest.mark.parametrize(("name", "save"), WRITERS)
def test_a_signal_with_its_rate_names_and_labels(tmp_path, name, save):
    content = {"eeg": SIGNAL, "Fs": 250, "ch_names": NAMES, "stage": STAGES, "xyz": np.eye(3)}
    save(tmp_path / name, content)
    found = read(tmp_path / name, label_columns="stage")
    assert (found.channels.names, found.rate) == (NAMES, 250)
    np.testing.assert_array_equal(found.signal, SIGNAL)
    np.testing.assert_array_equal(found.labels.stage, STAGES)


@pytest.mark.parametrize(("name", "save"), WRITERS)
def test_several_candidates_are_listed_and_one_is_chosen(tmp_path, name, save):
    save(tmp_path / name, {"raw": SIGNAL.T, "clean": SIGNAL.T[:, :2]})
    for dataset in (None, "row"):
        with pytest.raises(InputError, match=r"(?=.*raw \[900, 3\])(?=.*clean \[900, 2\])"):
            read(tmp_path / name, dataset=dataset)
    np.testing.assert_array_equal(read(tmp_path / name, dataset="clean").signal, SIGNAL[:2])


@pytest.mark.parametrize(("name", "save"), [*WRITERS, ("a.npz", save_npz)])
@pytest.mark.parametrize("array", [TRIALS, TRIALS[:, :1]], ids=["three channels", "one"])
def test_each_trial_is_a_recording(tmp_path, name, save, array):
    save(tmp_path / name, {"X": array, "y": np.arange(12) % 4, "sfreq": 128.0})
    found = read(tmp_path / name, label_columns="y")
    np.testing.assert_array_equal(trials(found), array)
    np.testing.assert_array_equal(found.labels.y, (np.arange(12) % 4).repeat(50))
    assert (found.rate, found.units.name[7], found.units.session[7]) == (128, f"{name}#7", name)


@pytest.mark.parametrize("save", [scipy.io.savemat, save_mat73])
def test_a_struct_with_a_cell_array_of_trials(tmp_path, save):
    parts = [SIGNAL[:, :400], SIGNAL[:, 400:]]
    cells = parts if save is save_mat73 else np.array([*parts, None], object)[:2]
    save(path := tmp_path / "a.mat", {"data": {"trial": cells, "label": NAMES, "fsample": 500}})
    for found, part in zip(
        read_all(path), pymatreader.read_mat(path)["data"]["trial"], strict=True
    ):
        np.testing.assert_array_equal(found.signal, part)
        assert (found.channels.names, found.rate) == (NAMES, 500)
    assert lengths(read(path, dataset="data.trial.2")) == [500]


def test_groups_keep_their_own_labels_and_attributes(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        for subject in (1, 2):
            file[f"s{subject}/eeg"], file[f"s{subject}/y"] = SIGNAL.T * subject, STAGES + subject
            file[f"s{subject}/eeg"].attrs["sampling_rate"] = 100 + subject / 10
    for dataset in ("*/eeg", "/s2"):
        found = read_all(path, dataset=dataset, label_columns="y")[-1]
        assert (found.rate, found.labels.y[0], found.unused_columns) == (100.2, 2, [])
        np.testing.assert_array_equal(found.signal, 2 * SIGNAL)


@pytest.mark.parametrize("how", ["attribute", "creation"])
def test_fill_values_are_no_data_and_the_scale_is_applied(tmp_path, how):
    counts = (1000 * SIGNAL.T).astype(np.int16)
    counts[300:400] = -32767
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("x", data=counts, fillvalue=-32767 * (how == "creation"))
        stored.attrs.update({"scale_factor": 0.5, "add_offset": 3})
        stored.attrs.update({"_FillValue": -32767} if how == "attribute" else {})
    found = read(path)
    assert lengths(found) == [300, 500]
    np.testing.assert_array_equal(found.signal.T, np.delete(counts, np.s_[300:400], 0) / 2 + 3)


def test_a_gap_in_the_times_beside_a_signal_is_a_break(tmp_path):
    save_hdf5(tmp_path / "a.h5", {"x": SIGNAL.T, "t": np.arange(900) + 50 * STAGES})
    assert lengths(read(tmp_path / "a.h5")) == [300] * 3


def test_rows_that_were_never_written_are_refused(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2000, 3), float, chunks=(100, 3))[:900] = SIGNAL.T
    with pytest.raises(InputError, match="never written"):
        read(path)


def test_vectors_are_columns_and_a_long_one_rivals_a_matrix(tmp_path):
    save_hdf5(path := tmp_path / "a.h5", {"x": SIGNAL[0], "y": SIGNAL[1], "fs": 5})
    np.testing.assert_array_equal(read(path).signal, SIGNAL[:2])
    save_hdf5(path, {"ecg": SIGNAL[0], "beats": np.ones((40, 2))})
    with pytest.raises(InputError, match="more than one array"):
        read(path)


def test_trials_from_python_and_from_npy(tmp_path):
    labels = {"side": list("lr") * 6}
    given = read(TRIALS, labels=labels, label_columns="side")
    assert given.labels.side.tolist() == np.repeat(labels["side"], 50).tolist()
    np.save(tmp_path / "a.npy", TRIALS.swapaxes(1, 2))
    for found in (given, read(tmp_path / "a.npy", time_axis=0)):
        np.testing.assert_array_equal(trials(found), TRIALS)
    with pytest.raises(InputError, match="Set time_axis"):
        read(tmp_path / "a.npy")
    with pytest.raises(InputError, match="one label for each trial"):
        read(TRIALS, labels={"side": [0, 1]})


@pytest.mark.parametrize(
    "timing", [{"rate": 100.0, "starting_time": 5.0}, {"timestamps": 5 + np.arange(900) / 100}]
)
def test_nwb(tmp_path, timing):
    file = pynwb.NWBFile("session", "id", datetime(2020, 1, 1, tzinfo=UTC))
    group = file.create_electrode_group("shank", "shank", "CA1", file.create_device("probe"))
    for _ in range(4):
        file.add_electrode(group=group, location="CA1")
    region = file.create_electrode_table_region([3, 0, 1], "some")
    units = {"conversion": 1e-6, "offset": 0.5, "channel_conversion": [1.0, 2.0, 4.0]}
    counts = (1000 * SIGNAL.T).astype(np.int16)
    series = pynwb.ecephys.ElectricalSeries(
        name="lfp", data=counts, electrodes=region, **units, **timing
    )
    file.add_acquisition(series)
    speed = np.random.default_rng(2).normal(size=900)
    file.add_acquisition(pynwb.TimeSeries(name="speed", data=speed, unit="m/s", **timing))
    file.add_trial_column("side", "where the cue was")
    file.add_trial(6.0, 7.0, side="left")
    file.add_trial(9.0, 11.0, side="right")
    file.add_invalid_time_interval(10.5, 12.0)
    with pynwb.NWBHDF5IO(path := tmp_path / "a.nwb", "w") as io:
        io.write(file)
    with pytest.raises(InputError, match=r"acquisition/lfp \[900, 3\], acquisition/speed"):
        read(path)
    found = read(path, dataset="lfp", label_columns=["event", "side", "speed"])
    valid = np.r_[:550, 700:900]
    with pynwb.NWBHDF5IO(path) as io:
        expected = io.read().acquisition["lfp"].get_data_in_units()
    np.testing.assert_allclose(found.signal.T, expected[valid])
    assert found.channels.names == ["electrode_3", "electrode_0", "electrode_1"]
    assert (found.rate, lengths(found)) == (100, [550, 200])
    assert stretches(found) == stretches(found, "side") == [("left", 100, 200), ("right", 400, 550)]
    np.testing.assert_array_equal(found.labels.speed, speed[valid])


@pytest.mark.parametrize("is_from_working_folder", [False, True])
def test_a_virtual_array_that_lacks_a_part_is_refused(
    tmp_path, monkeypatch, is_from_working_folder
):
    monkeypatch.chdir(tmp_path.parent)
    signal, layout = SIGNAL.T[:100, :2], h5py.VirtualLayout((100, 2), "f8")
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["x"] = signal
    layout[:] = h5py.VirtualSource(
        f"{tmp_path.name}/" * is_from_working_folder + "part.h5", "x", (100, 2)
    )
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    np.testing.assert_array_equal(read(tmp_path / "all.h5").signal, signal.T)
    (tmp_path / "part.h5").unlink()
    with pytest.raises(InputError, match="are missing"):
        read(tmp_path / "all.h5")


def test_matlab_trials_need_time_axis_or_a_named_label(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"x": TRIALS.transpose(1, 0, 2), "ok": [1, 1, 0]})
    with pytest.raises(InputError, match="which axis holds the trials"):
        read(path)
    scipy.io.savemat(path, {"x": TRIALS.T, "y": np.arange(12) % 2, "subject": 3})
    with pytest.raises(InputError, match="which axis holds the trials"):
        read(path, label_columns=["y", "subject"])
    scipy.io.savemat(path, {"s": {"x": TRIALS[:, :1]}})
    np.testing.assert_array_equal(trials(read(path, time_axis=1)), TRIALS[:, :1])


@pytest.mark.parametrize("save", [scipy.io.savemat, save_mat73])
def test_a_struct_array_gives_each_member_its_subject_rate_and_labels(tmp_path, save):
    fields = {"x": [own.T for own in TRIALS], "y": [np.full(50, n % 2) for n in range(12)]}
    fields |= {"subject": [f"p{n // 3}" for n in range(12)], "fs": [100] * 12}
    structs = np.array([*zip(*fields.values(), strict=True)], [(name, object) for name in fields])
    save(path := tmp_path / "a.mat", {"runs": fields if save is save_mat73 else structs})
    data = SequenceDataModule(path, "y", window=4)
    assert (data.budget()["held_out"], data.samples_per_second()) == ("people", 100)
    assert data.groups.names.tolist() == fields["subject"]
    np.testing.assert_array_equal(data.source.labels.y, np.ravel(fields["y"]))


@pytest.mark.parametrize("save", [scipy.io.savemat, save_mat73])
def test_a_sparse_signal_is_not_passed_over(tmp_path, save):
    spikes = scipy.sparse.csc_array((SIGNAL.T > 1) * 1.0)
    save(path := tmp_path / "a.mat", {"spikes": spikes, "position": SIGNAL.T[:, :2]})
    with pytest.raises(InputError, match="more than one array"):
        read(path)
    np.testing.assert_array_equal(read(path, dataset="spikes").signal, SIGNAL > 1)


@pytest.mark.parametrize(("name", "save"), WRITERS[:2])
def test_a_complex_signal_is_not_passed_over(tmp_path, name, save):
    save(tmp_path / name, {"iq": SIGNAL.T * 1j, "snr": SIGNAL[0]})
    with pytest.raises(InputError, match="it is complex"):
        read(tmp_path / name)


def test_a_matlab_vector_that_cannot_fit_is_refused(tmp_path):
    with h5py.File(path := tmp_path / "a.mat", "w") as file:
        file.create_dataset("x", (1, 10**13), float, chunks=(1, 1000))
    with pytest.raises(InputError, match="of memory"):
        read(path)


@pytest.mark.parametrize("name", ["time_stamps", "ts", "Times"])
def test_a_gap_in_a_clock_beside_the_signal_is_a_break(tmp_path, name):
    save_hdf5(path := tmp_path / "a.h5", {"eeg": SIGNAL.T, name: np.arange(900) + 500.0 * STAGES})
    assert lengths(read(path)) == [300] * 3


def test_arrays_in_other_units_are_refused(tmp_path):
    for unit in ("mV", "V"):
        with h5py.File(tmp_path / f"{unit}.h5", "w") as file:
            file.create_dataset("eeg", data=SIGNAL.T).attrs["units"] = unit
    with pytest.raises(InputError, match=r"is in V in .* and in mV"):
        read_all(tmp_path)


def test_nwb_files_in_different_units_are_refused(tmp_path):
    for unit in ("cm", "m"):
        file = pynwb.NWBFile("session", "id", datetime(2020, 1, 1, tzinfo=UTC))
        file.add_acquisition(pynwb.TimeSeries(name="x", data=SIGNAL[0], unit=unit, rate=100.0))
        with pynwb.NWBHDF5IO(tmp_path / f"{unit}.nwb", "w") as io:
            io.write(file)
    with pytest.raises(InputError, match=r"is in cm in .*, and in m in"):
        read_all(tmp_path)


def test_recordings_of_one_number_are_not_read_as_each_others_labels(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.update({"ann/1": SIGNAL.T, "bob/1": SIGNAL.T + 1})
    tables = read_hdf5(path, ReadOptions(dataset="*/*"))
    assert [list(table.frame) for table in tables] == [[], []]


def test_the_work_for_each_trial_does_not_grow_with_their_number(monkeypatch):
    def paths_split(count):
        calls = []
        monkeypatch.setattr(containers, "dirname", lambda path: calls.append(0) or dirname(path))
        arrays = {f"x/{number}": SIGNAL.T for number in range(1, count + 1)}
        arrays |= {f"y/{number}": STAGES for number in range(1, count + 1)}
        tables = list(containers.tables_of_container(arrays, "a", ReadOptions(dataset="x/*")))
        assert [list(table.frame) for table in tables] == [["y"]] * count
        return len(calls)

    assert paths_split(40) < 5 * paths_split(10)


@pytest.mark.parametrize(("rows", "message"), [(2000, "never written"), (10**12, "of memory")])
def test_an_nwb_series_that_states_more_rows_than_it_has_is_refused(tmp_path, rows, message):
    file = pynwb.NWBFile("session", "id", datetime(2020, 1, 1, tzinfo=UTC))
    data = pynwb.H5DataIO(np.sin(np.arange(1000)), maxshape=(None,), chunks=(100,))
    file.add_acquisition(pynwb.TimeSeries(name="x", data=data, unit="m", rate=100.0))
    with pynwb.NWBHDF5IO(tmp_path / "a.nwb", "w") as io:
        io.write(file)
    with h5py.File(tmp_path / "a.nwb", "r+") as stored:
        stored["acquisition/x/data"].resize((rows,))
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.nwb")


@pytest.mark.parametrize(("width", "count"), [(2, 3), (3, 6)])
def test_targets_in_an_npz_are_no_features_unless_they_are_like_the_signal(tmp_path, width, count):
    noise = np.random.default_rng(0).normal
    np.savez(tmp_path / "a.npz", x=noise(size=(500, 3)), y=noise(size=(500, width)))
    assert len(read(tmp_path / "a.npz").channels.names) == count
