import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.data.recordings.formats.columns import Channels
from lightning_atlas.data.recordings.formats.files import find_recordings
from lightning_atlas.errors import InputError
from tests.data.recordings.formats import reading

SIGNAL = np.arange(12.0).reshape(6, 2) ** 2


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "recording.NPZ"

    def read(content, **options):
        path.write_bytes(content)
        found = reading.read(path, **options)
        columns = dict(zip(found.channels.names, found.signal.tolist(), strict=True))
        return columns | found.labels.to_dict("list")

    return read


def test_arrays_become_named_columns(read):
    left, right = SIGNAL.T.tolist()
    assert read(saved(np.save, SIGNAL.astype(">i2"))) == {"column_0": left, "column_1": right}
    assert read(saved(np.save, SIGNAL.T), time_axis=1) == {"column_0": left, "column_1": right}
    assert read(saved(np.save, np.rec.fromarrays(SIGNAL.T, names="a,b"))) == {"a": left, "b": right}
    archive = saved(np.savez, eeg=SIGNAL, stage=list("aabbcc"), rate=120, leads=["I", "II"])
    expected = {"eeg_0": left, "eeg_1": right, "stage": list("aabbcc")}
    assert read(archive, label_columns="stage") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Cannot read"),
        (saved(np.save, SIGNAL)[:-5], "Cannot read"),
        (saved(np.save, np.array([{}], dtype=object)), "Python objects"),
        (saved(np.save, SIGNAL.T), "Set time_axis"),
        (saved(np.save, np.zeros((9, 2, 2, 2))), r"shape \[9, 2, 2, 2\]"),
        (saved(np.save, np.zeros((0, 2))), "holds no recording"),
        (saved(np.save, SIGNAL * 1j), "complex"),
        (saved(np.savez, a=SIGNAL, b=SIGNAL[:4]), "'b' has 4 time steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_array_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_masked_value_is_missing():
    with pytest.raises(InputError, match="index 2, column 'column_1': the value is missing"):
        reading.read(np.ma.masked_equal(SIGNAL, 25))


def test_rows_of_nan_are_a_break():
    assert reading.lengths(reading.read(np.insert(SIGNAL, 2, np.nan, axis=0))) == [2, 4]


@pytest.mark.parametrize("time_axis", [0, 1])
def test_a_trained_model_reads_a_square_array_by_its_time_axis(time_axis):
    found = reading.read(SIGNAL[:2], trained=Channels(["a", "b"], 0), time_axis=time_axis)
    assert found.channels.names == ["a", "b"]
    np.testing.assert_array_equal(found.signal, SIGNAL[:2] if time_axis else SIGNAL[:2].T)


@settings(max_examples=50)
@given(st.integers(0, 10_000), st.binary(min_size=1, max_size=4))
def test_a_damaged_archive_is_refused_or_its_values_are_right(read, position, junk):
    content = saved(np.savez, eeg=SIGNAL)
    position %= len(content)
    try:
        columns = read(content[:position] + junk + content[position + len(junk) :])
    except InputError:
        return
    assert list(columns.values()) == SIGNAL.T.tolist()


def test_a_folder_gives_its_recordings_in_order_without_stray_files(tmp_path):
    (tmp_path / "day2").mkdir()
    for name in ("b.CSV", "a.npy", "day2/a.tsv", "._a.npy", "~$b.csv", ".DS_Store", "README.txt"):
        (tmp_path / name).touch()
    assert list(find_recordings(tmp_path)) == ["a.npy", "b.CSV", "day2/a.tsv"]
    with pytest.raises(InputError, match=r"Did you mean 'a\.npy'"):
        find_recordings(tmp_path / "a.npi")
