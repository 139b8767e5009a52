import numpy as np
import pandas as pd
import pytest

from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import lengths, read

NOISE = np.random.default_rng(0).normal(size=(60, 2))


@pytest.fixture(params=["DataFrame", "Parquet"])
def load(request, tmp_path):
    def load(frame, **options):
        if request.param == "DataFrame":
            return read(frame, **options)
        frame.to_parquet(tmp_path / "a.parquet", row_group_size=25)
        return read(tmp_path / "a.parquet", **options)

    return load


def test_typed_columns_keep_their_values_and_get_their_roles(load):
    frame = pd.DataFrame(
        {
            "x": NOISE[:, 0],
            "count": pd.array([1, 7, None] * 20, "Int64"),
            "stage": pd.Categorical(["wake", "sleep"] * 30),
            "remark": ["ok", None] * 30,
        },
        pd.date_range("2024-01-01", periods=60, freq="10ms", tz="Europe/Paris", name="when"),
    )
    frame.attrs["sfreq"] = 100
    found = load(frame, label_columns=["stage", "count"])
    assert (found.time_columns, found.unused_columns, found.rate) == (["when"], ["remark"], 100)
    np.testing.assert_array_equal(found.signal, [frame["x"]])
    assert found.labels.stage.tolist() == frame["stage"].tolist()
    np.testing.assert_array_equal(found.labels["count"][:3], [1, 7, np.nan])
    with pytest.raises(InputError, match="index 2, column 'count': the value is missing"):
        load(frame)


def test_a_shuffled_index_is_no_feature_and_numbered_columns_are_unnamed(load):
    frame = pd.DataFrame(NOISE, np.random.default_rng(0).permutation(60))
    assert load(frame).channels.names == ["column_0", "column_1"]


def test_rows_that_were_dropped_from_a_frame_leave_a_break(load):
    assert lengths(load(pd.DataFrame(NOISE).drop(range(20, 25)))) == [20, 35]


def test_an_empty_table_is_refused(load):
    with pytest.raises(InputError, match="holds no recording"):
        load(pd.DataFrame({"x": []}))


def test_a_parquet_page_that_fails_its_checksum_is_refused(tmp_path):
    frame = pd.DataFrame(NOISE, columns=["a", "b"])
    frame.to_parquet(path := tmp_path / "a.parquet", write_page_checksum=True, compression=None)
    path.write_bytes(path.read_bytes().replace(NOISE[7, 0].tobytes(), bytes(8), 1))
    with pytest.raises(InputError, match="checksum"):
        read(path)


@pytest.mark.parametrize("length", [30, 128])
def test_frames_that_were_joined_with_their_indexes_leave_a_break(load, length):
    frames = [pd.DataFrame(np.resize(NOISE, (length, 2)))] * 2
    assert lengths(load(pd.concat(frames))) == [length, length]
    assert lengths(load(pd.concat(frames, ignore_index=True))) == [2 * length]


def test_the_dates_of_a_series_give_its_breaks_and_its_rate():
    found = read(pd.Series(NOISE[:, 0], pd.to_datetime(np.r_[:20, 50:90], unit="s")))
    assert (lengths(found), found.rate, found.channels.names) == ([20, 40], 1, ["column_0"])
