import edfio
import mne
import numpy as np
import pandas as pd
import pytest
import scipy.io

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.recordings.formats.files import find_recordings
from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import lengths, read, read_all, stretches, trials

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


@pytest.mark.parametrize("name", ["a.edf", "a.bdf", "a.vhdr", "a.fif", "a[1]_raw.fif.gz"])
def test_a_file_gives_what_mne_reads(tmp_path, name):
    raw, path = annotated(make_raw(), (1, 2, "rest"), (5, 1.5, "move")), tmp_path / name
    raw.save(path) if ".fif" in name else raw.export(path)
    assert list(find_recordings(tmp_path)) == [name]
    found = read(path)
    assert (found.channels.names, found.rate, found.warnings) == (NAMES, 100, [])
    np.testing.assert_array_equal(found.signal, mne.io.read_raw(path, preload=True).get_data())
    runs = [(label.removeprefix("Comment/"), a, b) for label, a, b in stretches(found)]
    assert runs == [("rest", 100, 300), ("move", 500, 650)]


@pytest.mark.parametrize("order", ["MULTIPLEXED", "VECTORIZED"])
def test_brainvision_with_fewer_rows_than_its_header_states_is_refused(tmp_path, order):
    make_raw().export(header := tmp_path / "a.vhdr")
    stated = f"DataOrientation={order}\nDataPoints=2000"
    text = header.read_text("utf-8").replace("DataOrientation=MULTIPLEXED", stated)
    header.write_text(text, "utf-8")
    assert lengths(read(header)) == [2000]
    (data := tmp_path / "a.eeg").write_bytes(data.read_bytes()[: 1500 * 3 * 4])
    with pytest.raises(InputError, match="cut off: it has 1,500 of 2,000 rows"):
        read(header)


@pytest.mark.parametrize(("size", "marked"), [(1500 * 12 + 4, 1), (1500 * 12, 18)])
def test_brainvision_that_ends_within_a_row_or_before_a_marker_is_refused(tmp_path, size, marked):
    annotated(make_raw(), (marked, 0, "go")).export(header := tmp_path / "a.vhdr")
    (data := tmp_path / "a.eeg").write_bytes(data.read_bytes()[:size])
    with pytest.raises(InputError, match="cut off"):
        read(header)


def test_brainvision_as_text_has_rows_of_any_size(tmp_path):
    make_raw().export(header := tmp_path / "a.vhdr")
    text = header.read_text("utf-8").replace("DataFormat=BINARY", "DataFormat=ASCII")
    stated = "[ASCII Infos]\nDecimalSymbol=.\nSkipLines=0\nSkipColumns=0\n[Binary Infos]"
    header.write_text(text.replace("[Binary Infos]", stated), "utf-8")
    np.savetxt(tmp_path / "a.eeg", make_raw().get_data().T)
    assert lengths(read(header)) == [2000]


@pytest.mark.parametrize("has_table", [False, True])
def test_a_pause_in_a_biosemi_recording_is_a_break(tmp_path, has_table):
    status = PULSES + 2**20
    status[:100] += 2**16
    status[1200:1300] += 2**16
    whole = {"physical_range": (-(2**23), 2**23 - 1)}
    signals = {"Cz": 1e3 * np.sin(np.arange(2000)), "Status": status.astype(float)}
    edfio.Bdf([edfio.BdfSignal(own, 100, label=n, **whole) for n, own in signals.items()]).write(
        path := tmp_path / "a.bdf"
    )
    if has_table:
        (tmp_path / "a_events.tsv").write_text("onset\tduration\ttrial_type\n1\t2\tgo\n")
    assert lengths(read(path)) == lengths(read(mne.io.read_raw(path))) == [1200, 800]


def test_triggers_that_an_export_has_stretched_over_all_bits_are_no_pauses(tmp_path):
    raw = make_raw(triggers={100: 1, 700: 2, 900: 3}).rename_channels({"STI 014": "Status"})
    raw.export(tmp_path / "a.bdf")
    assert lengths(read(tmp_path / "a.bdf")) == [2000]


@pytest.mark.parametrize("join", ["boundary", "-99"])
def test_an_eeglab_epoch_with_a_join_in_it_is_left_out(tmp_path, join):
    data = np.random.default_rng(0).normal(size=(3, 100, 3))
    kinds, epochs = ["go", "go", join, "stop"], np.empty(3, [("eventtype", object)])
    epochs["eventtype"] = ["go", np.array(["go", join], object), "stop"]
    events = np.rec.fromarrays([kinds, [1.0, 101, 150.5, 201]], names="type,latency")
    eeg = {"data": data, "nbchan": 3, "pnts": 100, "trials": 3, "srate": 100.0, "epoch": epochs}
    eeg |= {"chanlocs": np.rec.fromarrays([NAMES], names="labels"), "event": events}
    scipy.io.savemat(tmp_path / "a.set", eeg | {"xmin": 0.0, "xmax": 0.99}, appendmat=False)
    found = read(tmp_path / "a.set")
    assert stretches(found) == [("go", 0, 100), ("stop", 0, 100)]
    np.testing.assert_allclose(trials(found), 1e-6 * data.transpose(2, 0, 1)[::2])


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
    found = read(tmp_path / "a.set")
    np.testing.assert_allclose(found.signal, data * 1e-6, rtol=1e-6)
    assert stretches(found) == [("go", 100, 300), ("stop", 300, 500)]
    with pytest.raises(InputError, match="is no recording"):
        find_recordings(tmp_path / "a.fdt")
    np.vstack([data, data[0]]).T.tofile(tmp_path / "a.fdt")  # From before a channel was removed.
    with pytest.raises(InputError, match="not of the size"):
        read(tmp_path / "a.set")
    scipy.io.savemat(tmp_path / "a.set", {"EEG": eeg | {"trials": 9, "pnts": 100}}, appendmat=False)
    with pytest.raises(InputError) as refusal:
        read(tmp_path / "a.set")
    assert "read_epochs_eeglab" not in str(refusal.value)


def test_an_edf_with_mixed_rates_has_no_seams_and_finds_its_hypnogram(tmp_path):
    noise = np.random.default_rng(0).normal
    signals = [
        edfio.EdfSignal(noise(size=20 * rate), rate, label=f"at {rate}") for rate in (100, 4)
    ]
    edfio.Edf(signals).write(path := tmp_path / "SC4001E0-PSG.edf")
    stages = [edfio.EdfAnnotation(0, 12, "W"), edfio.EdfAnnotation(12, 30, "N1")]
    edfio.Edf([], annotations=stages).write(tmp_path / "SC4001EC-Hypnogram.edf")
    assert list(find_recordings(tmp_path).values()) == [path]
    found = read(path)
    np.testing.assert_array_equal(found.signal, mne.io.read_raw(path, preload=True).get_data())
    assert stretches(found) == [("W", 0, 1200), ("N1", 1200, 2000)]


def test_a_split_fif_is_one_recording_and_a_numbered_one_is_its_own(tmp_path):
    raw = make_raw(length=20_000)
    raw.save(tmp_path / "a_raw.fif", split_size=1_150_000)
    raw.save(tmp_path / "sub-01_meg.fif", split_size=1_150_000, split_naming="bids")
    for name in ("run.fif", "run-1.fif"):
        make_raw().save(tmp_path / name)
    assert (tmp_path / "a_raw-1.fif").exists()
    assert {found.file: lengths(found) for found in read_all(tmp_path)} == {
        "a_raw.fif": [20_000],
        "run-1.fif": [2000],
        "run.fif": [2000],
        "sub-01_split-01_meg.fif": [20_000],
    }


@pytest.mark.parametrize("date", [None, 1e9])
def test_events_count_from_the_first_sample(tmp_path, date):
    raw = annotated(make_raw(first_samp=700).set_meas_date(date), (3, 1, "rest"))
    raw.save(path := tmp_path / "x-[1.2]_raw.fif")
    assert stretches(read(path)) == stretches(read(raw)) == [("rest", 300, 400)]
    mne.write_events(tmp_path / "x-[1.2]-eve.fif", np.array([[800, 0, 7], [1700, 0, 2]]))
    assert list(find_recordings(tmp_path)) == [path.name]
    assert stretches(read(path, event_span=(2, 4))) == [("7", 300, 500), ("2", 1200, 1400)]
    with pytest.raises(InputError, match="is no recording"):
        find_recordings(tmp_path / "x-[1.2]-eve.fif")


def test_stim_and_bad_channels_are_no_features_and_triggers_are_events():
    raw = make_raw(first_samp=50, triggers={100: 1, 300: 2, 500: 1, 1500: 2})
    raw.info["bads"] = ["Cz"]
    found = read(raw)
    assert found.channels.names == read(raw, feature_columns="*").channels.names == ["Fz", "Pz"]
    assert read(raw, feature_columns="Cz").channels.names == ["Cz"]
    assert all(name in " ".join(found.notes) for name in ("STI 014", "Cz", "median gap"))
    expected = [("1", 100, 300), ("2", 300, 500), ("1", 500, 700), ("2", 1500, 1700)]
    assert stretches(found) == expected


PULSES = np.where(np.arange(2000) % 500 < 3, np.repeat([0, 1, 2, 1], 500), 0)
AFTER_PULSES = [(500, 1000), (1000, 1500), (1500, 2000)]


@pytest.mark.parametrize(
    ("line", "classes", "rows"),
    [
        (PULSES * 0.99999995, ["1", "2", "1"], AFTER_PULSES),
        (PULSES - 32768, ["-32767", "-32766", "-32767"], AFTER_PULSES),
        (np.where(PULSES == 2, -1, PULSES), ["1", "-1", "1"], AFTER_PULSES),
        (np.where(np.arange(2000) == 503, 4, PULSES), ["1", "2", "1"], AFTER_PULSES),
        (np.repeat([3, 1, 2], [1500, 200, 300]), "312", [(0, 1500), (1500, 1700), (1700, 2000)]),
    ],
    ids=["calibrated", "top bit", "negative", "bits apart", "held"],
)
def test_each_trigger_keeps_its_class(line, classes, rows):
    info = mne.create_info(["Cz", "STI"], 100.0, ["eeg", "stim"])
    found = read(mne.io.RawArray([np.sin(np.arange(2000)), line], info))
    assert stretches(found) == [(name, *own) for name, own in zip(classes, rows, strict=True)]


def test_an_analogue_stim_channel_gives_no_events():
    found = read(make_raw().apply_function(lambda x: 1e5 * x).set_channel_types({"Pz": "stim"}))
    assert (list(found.labels), found.channels.names) == ([], ["Fz", "Cz"])


def test_brain_channels_are_the_features_if_there_are_any(tmp_path):
    raw = make_raw().set_channel_types({"Cz": "eog", "Pz": "misc"})
    assert read(raw).channels.names == ["Fz"]
    assert read(raw.pick(["Cz", "Pz"])).channels.names == ["Cz"]
    raw = make_raw().rename_channels({"Fz": "EEG Fpz-Cz", "Cz": "EOG left", "Pz": "Resp nasal"})
    raw.export(tmp_path / "a.edf")
    assert read(tmp_path / "a.edf").channels.names == ["EEG Fpz-Cz"]


def test_bad_stretches_and_joins_are_breaks_and_overlaps_are_reported():
    marks = (0, 8, "block"), (2, 1, "inner"), (6, 1, "badblink"), (9, 5, "boundary")
    found = read(annotated(make_raw(), *marks))
    expected = [("block", 0, 200), ("inner", 200, 300), ("block", 300, 600), ("block", 700, 800)]
    assert (stretches(found), lengths(found)) == (expected, [600, 200, 1100])
    assert "overlap" in found.warnings[0]
    assert lengths(read(mne.concatenate_raws([make_raw(), make_raw(length=700)]))) == [2000, 700]


def test_a_pause_in_an_edf_is_a_break_and_events_keep_the_clocks_time(tmp_path):
    signal = edfio.EdfSignal(np.sin(np.arange(800)), 100, label="Cz")
    edf = edfio.Edf([signal], annotations=[edfio.EdfAnnotation(7, 1, "late")]).to_bytes()
    edf = edf.replace(b"EDF+C", b"EDF+D").replace(b"+7\x15", b"+9\x15")
    for second in (7, 6, 5):
        edf = edf.replace(b"+%d\x14\x14" % second, b"+%d\x14\x14" % (second + 2))
    (tmp_path / "a.edf").write_bytes(edf)
    found = read(tmp_path / "a.edf")
    assert (lengths(found), stretches(found)) == ([500, 300], [("late", 700, 800)])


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
    found = read(tmp_path, label_columns=["event", "hand"])
    assert (found.file, found.channels.names) == ("sub-01/eeg/sub-01_task-a_eeg.edf", ["Cz", "Pz"])
    assert stretches(found) == [("go", 100, 150), ("stop", 400, 500)]
    assert stretches(found, "hand") == [("left", 100, 150), ("right", 400, 500)]
    assert "1 of the 4 events" in found.warnings[0]


def test_a_list_of_channels_may_repeat_a_row_but_not_contradict_it(tmp_path):
    make_raw().export(path := tmp_path / "a.edf")
    rows = "name\ttype\nFz\tEOG\nFz\tEOG\n"
    (tmp_path / "a_channels.tsv").write_text(rows)
    assert read(path).channels.names == ["Cz", "Pz"]
    (tmp_path / "a_channels.tsv").write_text(rows + "Fz\tEEG\n")
    with pytest.raises(InputError, match=r"a_channels\.tsv has rows for Fz that differ"):
        read(path)


def test_a_list_of_channels_may_have_more_or_fewer_but_not_other_names(tmp_path):
    (raw := make_raw()).save(path := tmp_path / "a_eeg.fif")
    others = "".join(f"{name}\tgood\n" for name in raw.ch_names if name != "Fz")
    nameless = "\tgood\n\tbad\n"
    for rows in ("Fz\tbad\n", f"Fz\tbad\n{others}Oz\tgood\n", f"Fz\tbad\n{others}{nameless}"):
        (tmp_path / "a_channels.tsv").write_text(f"name\tstatus\n{rows}")
        assert read(path).channels.names == ["Cz", "Pz"]
    for name in ("FZ", ""):
        (tmp_path / "a_channels.tsv").write_text(f"name\tstatus\n{name}\tbad\n{others}")
        with pytest.raises(InputError, match="lacks the channels Fz, and lists others"):
            read(path)


def test_bids_tables_are_inherited_from_the_folders_above(tmp_path):
    (folder := tmp_path / "sub-01/eeg").mkdir(parents=True)
    make_raw().save(folder / "sub-01_task-a_eeg.fif")
    (folder.parent / "sub-01_channels.tsv").write_text("name\ttype\nFz\tEEG\nCz\tMISC\nPz\tEEG\n")
    (tmp_path / "task-a_events.tsv").write_text("onset\tduration\ttrial_type\n1\t2\tgo\n")
    found = read(tmp_path)
    assert (found.channels.names, stretches(found)) == (["Fz", "Pz"], [("go", 100, 300)])


def test_each_epoch_is_a_recording(tmp_path):
    events = np.array([[10, 0, 1], [300, 0, 2], [600, 0, 1], [900, 0, 2]])
    metadata = pd.DataFrame({"subject": list("abcd")})
    epochs = mne.Epochs(make_raw(), events, {"go": 1, "stop": 2}, -0.2, 1, metadata=metadata)
    from_python = read(epochs, recording_columns="subject")
    assert len(epochs.events) == 4  # The first starts too early, and only a copy drops it.
    epochs.save(tmp_path / "a-epo.fif", fmt="double")
    for found in (from_python, read(tmp_path / "a-epo.fif", recording_columns="subject")):
        np.testing.assert_allclose(trials(found), epochs.get_data(), atol=1e-18)
        assert stretches(found) == [(name, 0, 121) for name in ("stop", "go", "stop")]
        assert found.owners.subject.tolist() == list("bcd")
    assert stretches(read(epochs, event_span=(0, 0.5)))[0] == ("stop", 20, 70)
    with pytest.raises(InputError, match="Choose a span within them"):
        read(epochs, event_span=(2, 4))


def test_damage_that_the_file_itself_shows_is_refused(tmp_path):
    make_raw().export(edf := tmp_path / "a.edf")
    for name in ("a_raw.fif", "a_raw.fif.gz"):
        make_raw().save(tmp_path / name)
    for path in (edf, tmp_path / "a_raw.fif"):
        path.write_bytes(path.read_bytes()[:-3000])
    packed = (path := tmp_path / "a_raw.fif.gz").read_bytes()
    path.write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="CRC" if path.suffix == ".gz" else "cut off"):
            read(path)


def test_real_ssvep_recordings_agree_with_mnes_epochs(ssvep):
    path = next(iter(find_recordings(ssvep).values()))
    found = read(path, event_span=(2, 4))
    events = mne.read_events(str(path).replace("_raw", "-eve"))
    epochs = mne.Epochs(mne.io.read_raw(path), events, None, 2, 4 - 1 / 256, None, proj=False)
    ours = [found.signal[:, a:b] for _, a, b in stretches(found)]
    np.testing.assert_array_equal(ours, epochs.get_data("eeg"))
    assert [int(label) for label, _, _ in stretches(found)] == events[:, 2].tolist()


def test_a_twin_is_found_in_one_pass_over_the_pieces_of_a_file(tmp_path, monkeypatch):
    raw, path = annotated(make_raw(), (0, 10, "rest"), (10, 10, "move")), tmp_path / "a.edf"
    raw[2, :] = 1e-6 * (np.arange(2000) >= 1000)
    raw.export(path)
    get_data, sizes = mne.io.BaseRaw.get_data, []

    def counted(*arguments, **options):
        sizes.append((values := get_data(*arguments, **options)).shape[1])
        return values

    monkeypatch.setattr(mne.io.BaseRaw, "get_data", counted)
    monkeypatch.setattr("lightning_atlas.data.recordings.formats.table.VALUES_AT_ONCE", 900)
    with pytest.raises(InputError, match="'Pz' gives away the label 'event'"):
        read(path)
    assert len(sizes) > 5
    assert sum(sizes) == 2000


@pytest.mark.parametrize("name", ["a.edf", "a.vhdr"])
def test_a_channel_that_holds_the_label_is_refused_though_its_type_is_eeg(tmp_path, name):
    """MNE calls every channel of an EDF or BrainVision file EEG, a marker channel too."""
    raw, path = annotated(make_raw(), (0, 10, "rest"), (10, 10, "move")), tmp_path / name
    raw[2, :] = 1e-6 * (np.arange(2000) >= 1000)
    raw.rename_channels({"Pz": "Marker"})
    raw.export(path)
    with pytest.raises(InputError, match="'Marker' gives away the label 'event'"):
        read(path)
    assert read(path, feature_columns=["Fz", "Cz"]).channels.names == ["Fz", "Cz"]
    raw.save(typed := tmp_path / "a.fif")
    assert "Marker" in read(typed).channels.names


@pytest.mark.parametrize("name", ["a.edf", "a.vhdr"])
def test_a_channel_of_pulses_that_tell_the_class_is_refused(tmp_path, name):
    raw, path = annotated(make_raw(), (2, 8, "rest"), (10, 10, "move")), tmp_path / name
    raw[2, :] = 0
    raw[2, 200], raw[2, 1000] = 1e-6, 2e-6
    raw.rename_channels({"Pz": "Marker"})
    raw.export(path)
    for given in (path, mne.io.read_raw(path)):
        with pytest.raises(InputError, match="as a label does: Marker"):
            read(given)
    assert "Marker" in read(path, feature_columns="*").channels.names


def test_a_flat_channel_is_no_marker(tmp_path):
    raw = make_raw()
    raw[2, :] = 0
    raw.export(tmp_path / "a.edf")
    assert "Pz" in read(tmp_path / "a.edf").channels.names


@pytest.mark.parametrize("span", [None, (-11, 9)])
def test_no_label_runs_across_a_join(span):
    signals = np.random.default_rng(0).normal(size=(2, 3, 3000))
    runs = [mne.io.RawArray(own, mne.create_info(NAMES, 100.0, "eeg")) for own in signals]
    for run, name in zip(runs, "ab", strict=True):
        run.set_annotations(mne.Annotations([10, 20, 28], 0, name))
    found = stretches(read(mne.concatenate_raws(runs), event_span=span))
    assert max(stop for name, _, stop in found if name == "a") == 3000
    assert min(start for name, start, _ in found if name == "b") == (3000 if span else 4000)


@pytest.mark.parametrize("first_samp", [0, 137, 25_800, 1_234_567])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_trigger_on_the_first_row_after_a_join_labels_its_own_run(tmp_path, first_samp, is_saved):
    runs = [make_raw(first_samp, {0: code, 300: code}, 703) for code in range(1, 7)]
    raw = mne.concatenate_raws(runs)
    if is_saved:  # FIF stores the time of a join in single precision.
        raw.save(raw := tmp_path / "a_raw.fif")
    found = stretches(read(raw, event_span=(-0.1, 1)))
    assert [(start, stop) for _, start, stop in found[::2]] == [
        (start, start + 100) for start in range(0, 6 * 703, 703)
    ]


def test_beside_channels_labelled_eeg_an_untyped_one_is_no_feature(tmp_path):
    labels, rng = ["EEG Fpz-Cz", "EEG Pz-Oz", "Event marker"], np.random.default_rng(0)
    signals = [edfio.EdfSignal(rng.normal(size=1000), 100, label=label) for label in labels]
    edfio.Edf(signals).write(tmp_path / "a.edf")
    assert read(tmp_path / "a.edf").channels.names == labels[:2]


@pytest.mark.parametrize(("unit", "is_read"), [("mV", True), ("uv", False), ("", False)])
def test_edf_files_must_agree_in_a_unit_that_mne_does_not_convert(tmp_path, unit, is_read):
    for name, own in (("a", "uV"), ("b", unit)):
        signal = edfio.EdfSignal(np.sin(np.arange(800)), 100, label="Cz", physical_dimension=own)
        edfio.Edf([signal]).write(tmp_path / f"{name}.edf")
    if is_read:
        first, second = read_all(tmp_path)
        np.testing.assert_allclose(1000 * first.signal, second.signal)
    else:
        with pytest.raises(InputError, match=f"and in {unit or 'no unit'} in"):
            read_all(tmp_path)


def test_empty_rows_in_a_file_are_a_break(tmp_path):
    raw = make_raw()
    raw[:, 100:110] = np.nan
    raw.save(tmp_path / "a_raw.fif")
    assert lengths(read(tmp_path / "a_raw.fif")) == [100, 1890]


@pytest.mark.parametrize("code", ["-99", "32766"])
def test_the_joins_of_eeglab_and_gdf_cut_and_are_no_class(tmp_path, code):
    raw = make_raw()
    raw.set_annotations(mne.Annotations([1, 3, 5], [0, 0, 2], ["go", "stop", code]))
    raw.save(tmp_path / "a_raw.fif")
    found = read(tmp_path / "a_raw.fif")
    assert lengths(found) == [500, 1500]
    assert stretches(found) == [("go", 100, 300), ("stop", 300, 500)]


@pytest.mark.parametrize("join", ["boundary", "EDGE boundary", "-99"])
@pytest.mark.parametrize(("at", "lost"), [(10, []), (10.01, [5]), (11.99, [5])])
@pytest.mark.parametrize("first_samp", [0, 700])
def test_an_mne_epoch_with_a_join_in_it_is_left_out(tmp_path, join, at, lost, first_samp):
    epochs = mne.make_fixed_length_epochs(annotated(make_raw(first_samp), (at, 3, join)), 2)
    epochs.save(path := tmp_path / "a-epo.fif", fmt="double")
    for given in (epochs, path):
        np.testing.assert_allclose(trials(read(given)), np.delete(epochs.get_data(), lost, 0))


@pytest.mark.parametrize("marker", ["Stimulus,S  1,0,0,0", "Stimulus,S  1,2002,1,0"])
def test_a_brainvision_marker_just_outside_the_data_is_no_damage(tmp_path, marker):
    make_raw().export(header := tmp_path / "a.vhdr")
    with (tmp_path / "a.vmrk").open("a") as file:
        file.write(f"Mk9={marker}\n")
    assert lengths(read(header)) == [2000]


def write_edf(path, *others, unit="uV", notes=None):
    noise = np.random.default_rng(0).normal(size=(3, 2000))
    signals = [
        edfio.EdfSignal(own, 100, label=name, physical_dimension=unit)
        for name, own in zip(NAMES, noise, strict=True)
    ]
    edfio.Edf([*signals, *others], annotations=notes).write(path)
    return path


@pytest.mark.parametrize("rate", [1, 100])
def test_a_channel_of_codes_keeps_them_at_any_rate(tmp_path, rate):
    stages = np.arange(5.0).repeat(4 * rate)  # 16 bits hold 1, 2 and 3 only roughly.
    path = write_edf(tmp_path / "a.edf", edfio.EdfSignal(stages, rate, label="Stage"), unit="")
    with pytest.raises(InputError, match="as a label does: Stage"):
        read(path)
    found = stretches(read(path, label_columns="Stage"), "Stage")
    assert found == [(code, 400 * code, 400 * code + 400) for code in range(5)]


@pytest.mark.parametrize("unit", ["uV", "nV"])
def test_beside_voltages_a_channel_in_another_unit_is_no_feature(tmp_path, unit):
    oxygen = edfio.EdfSignal(np.sin(np.arange(2000)), 100, label="SpO2", physical_dimension="%")
    assert read(write_edf(tmp_path / "a.edf", oxygen, unit=unit)).channels.names == NAMES


def test_an_edf_whose_records_last_no_time_is_refused(tmp_path):
    content = (path := write_edf(tmp_path / "a.edf")).read_bytes()
    path.write_bytes(content[:244] + b"0".ljust(8) + content[252:])
    with pytest.raises(InputError, match="no sampling rate"):
        read(path)


def test_an_edf_that_is_not_in_volts_is_not_mixed_with_other_formats(tmp_path):
    write_edf(tmp_path / "a.edf", unit="uv")
    make_raw().export(tmp_path / "b.vhdr")
    with pytest.raises(InputError, match=r"is in uv in .*, and in V in"):
        read_all(tmp_path)


def test_a_remark_does_not_hide_the_triggers():
    raw = annotated(make_raw(triggers={500: 1, 1000: 2}), (0, 0, "Recording start"))
    assert stretches(read(raw)) == [("1", 500, 1000), ("2", 1000, 1500)]


def test_an_eeglab_epoch_has_the_class_of_its_event_at_time_zero(tmp_path):
    kinds, epochs = ["cue", "go", "go", "stop", "press"], np.empty(3, [("eventtype", object)])
    epochs["eventtype"] = [np.array(kinds[:2], object), "go", np.array(kinds[3:], object)]
    events = np.rec.fromarrays([kinds, [5.0, 21, 121, 220.6, 260]], names="type,latency")
    eeg = {"data": np.random.default_rng(0).normal(size=(3, 100, 3)), "epoch": epochs}
    eeg |= {"nbchan": 3, "pnts": 100, "trials": 3, "srate": 100.0, "xmin": -0.2, "xmax": 0.79}
    eeg |= {"chanlocs": np.rec.fromarrays([NAMES], names="labels"), "event": events}
    scipy.io.savemat(tmp_path / "a.set", eeg, appendmat=False)
    assert [name for name, _, _ in stretches(read(tmp_path / "a.set"))] == ["go", "go", "stop"]


def test_a_table_of_events_may_have_a_class_edge_and_a_constant_column_event(tmp_path):
    path, kinds = write_edf(tmp_path / "a_eeg.edf"), ["edge", "corner"] * 2
    rows = pd.DataFrame({"onset": range(4), "duration": 1, "trial_type": kinds})
    rows.to_csv(tmp_path / "a_events.tsv", sep="\t", index=False)
    assert [name for name, _, _ in stretches(read(path))] == kinds
    rows.assign(event="stimulus").to_csv(tmp_path / "a_events.tsv", sep="\t", index=False)
    with pytest.raises(InputError, match="which column holds the class"):
        read(path)


@pytest.mark.parametrize("others", [("2.0", "3"), ("2.0", "rest")])
def test_annotations_that_spell_one_fraction_differently_are_two_classes(others):
    names = ["1.1", "1.10", *others]
    raw = annotated(make_raw(), *((second, 1, names[second % 4]) for second in range(20)))
    (variable,) = SequenceDataModule.from_arrays(raw, window=4, test_fraction=0.3).label_table[0]
    assert variable.classes == ("1.1", "1.10", "2", others[1])


def test_channels_in_other_units_are_no_features_however_many(tmp_path):
    others = [
        edfio.EdfSignal(np.arange(2000.0) % period, 100, label=f"C{period}", physical_dimension="#")
        for period in (64, 100, 128, 256)
    ]
    assert SequenceDataModule(write_edf(tmp_path / "a.edf", *others)).channel_names == NAMES


def test_annotations_that_differ_by_rounding_are_one_class():
    names = ["0.3", str(0.1 * 3), "1"]
    raw = annotated(make_raw(), *((second, 1, names[second % 3]) for second in range(20)))
    (variable,) = SequenceDataModule.from_arrays(raw, window=4, test_fraction=0.3).label_table[0]
    assert variable.classes == ("0.3", "1")
