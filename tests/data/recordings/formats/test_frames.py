import numpy as np
import pandas as pd
import pytest

from lightning_atlas.data.recordings.arrays import tables_of_arrays
from lightning_atlas.data.recordings.columns import assign_roles
from lightning_atlas.data.recordings.formats.options import ReadOptions
from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import features, read

NOISE = np.random.default_rng(0).normal(size=(60, 2))


@pytest.fixture(params=["DataFrame", "Parquet"])
def table_of(request, tmp_path):
    def table_of(frame):
        if request.param == "DataFrame":
            return tables_of_arrays(frame, {}, ReadOptions())["recording_0"]
        frame.to_parquet(tmp_path / "a.parquet", row_group_size=25)
        return read(tmp_path / "a.parquet")[0]

    return table_of


def test_typed_columns_keep_their_values_and_get_their_roles(table_of):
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
    table = table_of(frame)
    roles = assign_roles(table, ["stage"], None, None)
    assert (roles.features, roles.time, roles.unused) == (["x", "count"], ["when"], ["remark"])
    assert table.sampling_rate == 100
    np.testing.assert_array_equal(table.numbers("x"), frame["x"])
    assert table.columns["stage"].tolist() == frame["stage"].tolist()
    assert table.columns["remark"][:2].tolist() == ["ok", ""]
    with pytest.raises(InputError, match="index 2, column 'count': the value is missing"):
        table.numbers("count")


def test_a_shuffled_index_is_no_feature_and_numbered_columns_are_unnamed(table_of):
    frame = pd.DataFrame(NOISE, np.random.default_rng(0).permutation(60))
    assert features(table_of(frame)) == ["column_0", "column_1"]


def test_an_empty_table_is_refused(table_of):
    with pytest.raises(InputError, match="holds no recording"):
        table_of(pd.DataFrame({"x": []}))
