import edfio
import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io

from lightning_atlas.data.recordings.arrays import tables_of_arrays
from lightning_atlas.data.recordings.columns import assign_roles
from lightning_atlas.data.recordings.files import find_recordings
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import features, read, signal, stretches

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES = ["Fz", "Cz", "Pz"]


@pytest.fixture(autouse=True)
def _quiet():
    with mne.use_log_level("error"):
        yield


def make_raw(first_samp=0, triggers=None, length=2000):
    data, names = 1e-5 * np.random.default_rng(0).normal(size=(3, length)), NAMES
    if triggers is not None:
        data, names = np.vstack([data, np.zeros(length)]), [*NAMES, "STI 014"]
        for row, code in triggers.items():
            data[3, row : row + 3] = code
    info = mne.create_info(names, 100.0, ["eeg"] * 3 + ["stim"] * (len(names) - 3))
    return mne.io.RawArray(data, info, first_samp)


def annotated(raw, *annotations):
    return raw.set_annotations(mne.Annotations(*zip(*annotations, strict=True)))


def of_object(recording, **options):
    return list(tables_of_arrays(recording, {}, ReadOptions(**options)).values())


@pytest.mark.parametrize("name", ["a.edf", "a.bdf", "a.vhdr", "a.fif", "a[1]_raw.fif.gz"])
def test_a_file_gives_what_mne_reads(tmp_path, name):
    raw, path = annotated(make_raw(), (1, 2, "rest"), (5, 1.5, "move")), tmp_path / name
    raw.save(path) if ".fif" in name else raw.export(path)
    assert list(find_recordings(tmp_path)) == [name]
    (table,) = read(path)
    assert (features(table), table.sampling_rate, table.doubts) == (NAMES, 100, [])
    np.testing.assert_array_equal(signal(table), mne.io.read_raw(path, preload=True).get_data())
    found = [(label.removeprefix("Comment/"), a, b) for label, a, b in stretches(table)]
    assert found == [("rest", 100, 300), ("move", 500, 650)]


def test_eeglab_with_its_data_in_a_second_file(tmp_path):
    data = np.random.default_rng(0).normal(size=(3, 900)).astype("<f4")
    data.T.tofile(tmp_path / "a.fdt")
    events = np.rec.fromarrays(
        [["go", "stop"], [101.0, 301.0], [1, 1]], names="type,latency,duration"
    )
    eeg = {"data": "a.fdt", "nbchan": 3, "pnts": 900, "trials": 1, "srate": 100.0, "xmin": 0.0}
    eeg |= {"chanlocs": np.rec.fromarrays([NAMES], names="labels"), "event": events}
    scipy.io.savemat(tmp_path / "a.set", {"EEG": eeg}, appendmat=False)
    assert list(find_recordings(tmp_path)) == ["a.set"]
    (table,) = read(tmp_path / "a.set")
    np.testing.assert_allclose(signal(table), data * 1e-6, rtol=1e-6)
    assert stretches(table) == [("go", 100, 300), ("stop", 300, 500)]
    with pytest.raises(InputError, match=r"Name .*a\.set instead"):
        find_recordings(tmp_path / "a.fdt")


def test_an_edf_with_mixed_rates_has_no_seams_and_finds_its_hypnogram(tmp_path):
    noise = np.random.default_rng(0).normal
    signals = [
        edfio.EdfSignal(noise(size=20 * rate), rate, label=f"at {rate}") for rate in (100, 4)
    ]
    edfio.Edf(signals).write(path := tmp_path / "SC4001E0-PSG.edf")
    stages = [edfio.EdfAnnotation(0, 12, "W"), edfio.EdfAnnotation(12, 30, "N1")]
    edfio.Edf([], annotations=stages).write(tmp_path / "SC4001EC-Hypnogram.edf")
    assert list(find_recordings(tmp_path).values()) == [path]
    (table,) = read(path)
    np.testing.assert_array_equal(signal(table), mne.io.read_raw(path, preload=True).get_data())
    assert stretches(table) == [("W", 0, 1200), ("N1", 1200, 2000)]


def test_a_split_fif_is_one_recording_and_a_numbered_one_is_its_own(tmp_path):
    raw = make_raw(length=20_000)
    raw.save(tmp_path / "a_raw.fif", split_size=1_150_000)
    raw.save(tmp_path / "sub-01_meg.fif", split_size=1_150_000, split_naming="bids")
    for name in ("run.fif", "run-1.fif"):
        make_raw().save(tmp_path / name)
    assert (tmp_path / "a_raw-1.fif").exists()
    found = find_recordings(tmp_path)
    assert list(found) == ["a_raw.fif", "run-1.fif", "run.fif", "sub-01_split-01_meg.fif"]
    assert len(read(found["a_raw.fif"])[0]) == 20_000


@pytest.mark.parametrize("date", [None, 1e9])
def test_events_count_from_the_first_sample(tmp_path, date):
    raw = annotated(make_raw(first_samp=700).set_meas_date(date), (3, 1, "rest"))
    raw.save(path := tmp_path / "x-[1.2]_raw.fif")
    assert stretches(read(path)[0]) == stretches(of_object(raw)[0]) == [("rest", 300, 400)]
    mne.write_events(tmp_path / "x-[1.2]-eve.fif", np.array([[800, 0, 7], [1700, 0, 2]]))
    assert list(find_recordings(tmp_path)) == [path.name]
    assert stretches(read(path, event_span=(2, 4))[0]) == [("7", 300, 500), ("2", 1200, 1400)]
    with pytest.raises(InputError, match="Name the recording itself"):
        find_recordings(tmp_path / "x-[1.2]-eve.fif")


def test_stim_and_bad_channels_are_no_features_and_triggers_are_events():
    raw = make_raw(first_samp=50, triggers={100: 1, 300: 2, 500: 1, 1500: 2})
    raw.info["bads"] = ["Cz"]
    (table,) = of_object(raw)
    assert features(table) == assign_roles(table, (), None, ["*"]).features == ["Fz", "Pz"]
    assert assign_roles(table, (), None, ["Cz"]).features == ["Cz"]
    assert all(name in " ".join(table.notes) for name in ("STI 014", "Cz", "median gap"))
    expected = [("1", 100, 300), ("2", 300, 500), ("1", 500, 700), ("2", 1500, 1700)]
    assert stretches(table) == expected
    with pytest.raises(InputError, match="holds events"):
        assign_roles(table, (), None, ["event"])


def test_bad_stretches_joins_and_overlaps_are_reported():
    marks = (0, 8, "block"), (2, 1, "inner"), (6, 1, "BAD_blink"), (9, 0, "EDGE boundary")
    (table,) = of_object(annotated(make_raw(), *marks))
    expected = [("block", 0, 200), ("inner", 200, 300), ("block", 300, 600), ("block", 700, 800)]
    assert stretches(table) == expected
    assert "overlap" in table.doubts[0]
    assert "joined from pieces at 9 s" in table.doubts[1]


def test_a_bids_folder(tmp_path):
    for folder in ("sub-01/eeg", "derivatives/clean/sub-01/eeg"):
        (tmp_path / folder).mkdir(parents=True)
        make_raw().export(tmp_path / folder / "sub-01_task-a_eeg.edf")
    for name, content in {
        "dataset_description.json": "{}",
        "participants.tsv": "participant_id\tage\nsub-01\t30\n",
        "sub-01/sub-01_scans.tsv": "filename\nx\n",
        "sub-01/eeg/sub-01_task-a_channels.tsv": "name\ttype\tstatus\nFz\tEEG\tbad\nCz\tEEG\tn/a\n",
        "sub-01/eeg/sub-01_task-a_events.tsv": "onset\tduration\ttrial_type\thand\n"
        "1\t0.5\tgo\tleft\n2\tn/a\tpress\tn/a\n4\t1\tstop\tright\n99\t1\tgo\tleft\n",
    }.items():
        (tmp_path / name).write_text(content)
    ((name, path),) = find_recordings(tmp_path).items()
    (table,) = read(path)
    assert (name, features(table)) == ("sub-01/eeg/sub-01_task-a_eeg.edf", ["Cz", "Pz"])
    assert stretches(table) == [("go", 100, 150), ("stop", 400, 500)]
    assert stretches(table, "hand") == [("left", 100, 150), ("right", 400, 500)]
    assert "1 of the 4 events" in table.doubts[0]


def test_each_epoch_is_a_recording(tmp_path):
    events = np.array([[10, 0, 1], [300, 0, 2], [600, 0, 1], [900, 0, 2]])
    metadata = pd.DataFrame({"subject": list("abcd")})
    epochs = mne.Epochs(make_raw(), events, {"go": 1, "stop": 2}, -0.2, 1, metadata=metadata)
    from_python = of_object(epochs)
    assert len(epochs.events) == 4  # The first starts too early, and only a copy drops it.
    epochs.save(tmp_path / "a-epo.fif", fmt="double")
    for tables in (from_python, read(tmp_path / "a-epo.fif")):
        np.testing.assert_allclose(list(map(signal, tables)), epochs.get_data(), atol=1e-18)
        assert [stretches(t) for t in tables] == [[(c, 0, 121)] for c in ("stop", "go", "stop")]
        assert [table.columns["subject"][5] for table in tables] == list("bcd")
    assert stretches(of_object(epochs, event_span=(0, 0.5))[0]) == [("stop", 20, 70)]
    with pytest.raises(InputError, match="Choose a span within them"):
        of_object(epochs, event_span=(2, 4))
    overlapping = mne.make_fixed_length_epochs(make_raw(), 2, overlap=1)
    assert "overlap the next" in of_object(overlapping)[0].doubts[0]


def test_a_cut_off_edf_is_reported(tmp_path):
    make_raw().export(path := tmp_path / "a.edf")
    path.write_bytes(path.read_bytes()[:-3000])
    assert "does not match the file size" in read(path)[0].doubts[0]


def test_real_ssvep_recordings_agree_with_mnes_epochs(real_data):
    if not (real_data / "ssvep").is_dir():
        pytest.skip("LIGHTNING_ATLAS_TEST_DATA has no ssvep folder")
    path = next(iter(find_recordings(real_data / "ssvep").values()))
    (table,) = read(path, event_span=(2, 4))
    events = mne.read_events(str(path).replace("_raw", "-eve"))
    epochs = mne.Epochs(mne.io.read_raw(path), events, None, 2, 4 - 1 / 256, None, proj=False)
    ours = signal(table)
    np.testing.assert_array_equal(
        [ours[:, a:b] for _, a, b in stretches(table)], epochs.get_data("eeg")
    )
    assert [int(label) for label, _, _ in stretches(table)] == events[:, 2].tolist()
