import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.data.recordings.files import find_recordings, read_recording
from lightning_atlas.data.recordings.formats.arrays import table_of
from lightning_atlas.errors import InputError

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
        table = read_recording(path, **options)
        return {name: column.tolist() for name, column in table.columns.items()}

    return read


def test_arrays_become_named_columns(read):
    left, right = SIGNAL.T.tolist()
    assert read(saved(np.save, SIGNAL.astype(">i2"))) == {"column_0": left, "column_1": right}
    assert read(saved(np.save, SIGNAL.T), time_axis=1) == {"column_0": left, "column_1": right}
    assert read(saved(np.save, np.rec.fromarrays(SIGNAL.T, names="a,b"))) == {"a": left, "b": right}
    archive = saved(np.savez, eeg=SIGNAL, stage=list("aabbcc"), rate=120, leads=["I", "II"])
    assert read(archive) == {"eeg_0": left, "eeg_1": right, "stage": list("aabbcc")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty, cut off"),
        (saved(np.save, SIGNAL)[:-5], "cut off"),
        (saved(np.save, np.array([{}], dtype=object)), "pickled"),
        (saved(np.save, SIGNAL.T), "Set time_axis"),
        (saved(np.save, np.zeros((9, 2, 2, 2))), r"shape is \[9, 2, 2, 2\]"),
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
    table = table_of({"": np.ma.masked_equal(SIGNAL, 25)}, "mine")
    with pytest.raises(InputError, match="mine, index 2, column 'column_1': the value is missing"):
        table.numbers("column_1")


@settings(max_examples=100)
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
