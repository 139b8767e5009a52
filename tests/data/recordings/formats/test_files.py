import pickle
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_atlas.data.recordings.files import find_recordings
from lightning_atlas.errors import AtlasWarning, InputError
from tests.data.recordings.formats.reading import read, signal, stretches

SIGNAL = np.random.default_rng(0).normal(size=(700, 3))
LONG_TABLE = "x\n" + "1\n" * 200
EXTRAS = [
    ("a.edf", "mne", "eeg"),
    ("a.nwb", "pynwb", "nwb"),
    ("a.h5", "h5py", "hdf5"),
    ("a.mat", "pymatreader", "mat"),
    ("a.parquet", "pyarrow", "parquet"),
]


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(exist_ok=True, parents=True)
        (path / name).write_text(content)
    return path


@pytest.mark.parametrize(("name", "module", "extra"), EXTRAS)
def test_a_missing_library_names_the_install_command(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'lightning-atlas\[{extra}\]'"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", [name for name, _, _ in EXTRAS] + ["a.fif", "a.vhdr", "a.set"])
@pytest.mark.parametrize("content", ["", "not what its name says " * 30], ids=["empty", "text"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        read(folder_of(tmp_path, {name: content}) / name)


def test_text_recordings_come_before_other_formats_unless_a_pattern_chooses(tmp_path):
    files = {"a.csv": LONG_TABLE, "derivatives/b_events.tsv": "x\n1\n", "raw/a[1].edf": ""}
    with pytest.warns(AtlasWarning, match=r"Not read: raw/a\[1\].edf.*\*\*/\*.edf"):
        assert list(find_recordings(folder_of(tmp_path, files))) == list(files)[:2]
    assert list(find_recordings(tmp_path / "**/*.edf")) == ["raw/a[1].edf"]
    assert list(find_recordings(tmp_path / "raw/a[1]*")) == ["a[1].edf"]
    with pytest.raises(InputError, match="No recording matches"):
        find_recordings(tmp_path / "*.bdf")


def test_a_list_of_subjects_and_a_recordings_own_folder_are_not_searched(tmp_path):
    files = {"subjects.csv": "id,age\n1,30\n", "a.edf": "", "b.ds/hz.ds/x.csv": LONG_TABLE}
    with pytest.warns(AtlasWarning, match="Not read: subjects.csv"):
        assert list(find_recordings(folder_of(tmp_path, files))) == ["a.edf", "b.ds"]


def test_events_beside_any_recording_with_a_rate(tmp_path):
    np.save(tmp_path / "a.npy", SIGNAL)
    folder_of(tmp_path, {"a_events.tsv": "onset\tduration\tvalue\n1\t2\t5\n"})
    assert list(find_recordings(tmp_path)) == ["a.npy"]
    assert stretches(read(tmp_path / "a.npy", sampling_rate=50)[0]) == [("5", 50, 150)]
    assert "sampling_rate" in read(tmp_path / "a.npy")[0].notes[0]


@pytest.mark.parametrize("span", [(4, 2), 3, (1, 2, 3), ("a", "b")])
def test_a_bad_span_is_refused(tmp_path, span):
    with pytest.raises(InputError, match="event_span must be"):
        read(tmp_path / "a.edf", event_span=span)


def test_many_files_take_neither_memory_nor_descriptors(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros((20_000, 2)))
    read(path)
    descriptors = psutil.Process().num_fds()
    tracemalloc.start()
    tables = [read(path) for _ in range(10)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < path.stat().st_size * len(tables) / 10
    assert psutil.Process().num_fds() <= descriptors + 1


def test_a_table_on_disk_can_be_pickled(tmp_path):
    np.save(tmp_path / "a.npy", SIGNAL)
    copy = pickle.loads(pickle.dumps(read(tmp_path / "a.npy")[0].rows(slice(5, 90))))
    np.testing.assert_array_equal(signal(copy), SIGNAL[5:90].T)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from(["a.npy", "a.csv"]))
def test_cuts_of_cuts_keep_their_values_and_their_places(tmp_path, data, name):
    np.save(tmp_path / "a.npy", SIGNAL)
    np.savetxt(tmp_path / "a.csv", SIGNAL, delimiter=",")
    (whole,) = read(tmp_path / name)
    part, rows = whole, np.arange(len(SIGNAL))
    for _ in range(2):
        indices = st.lists(st.integers(-len(rows), len(rows) - 1), min_size=1).map(np.array)
        selection = data.draw(st.slices(len(rows)).filter(lambda s, r=rows: len(r[s])) | indices)
        part, rows = part.rows(selection), rows[selection]
    np.testing.assert_array_equal(part.numbers("column_1"), SIGNAL[rows, 1])
    np.testing.assert_array_equal(part.positions(np.arange(len(part))), rows)
    assert part.place(len(part) - 1, "x") == whole.place(rows[-1], "x")
