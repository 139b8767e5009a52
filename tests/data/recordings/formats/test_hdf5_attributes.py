"""HDF5's attributes are applied as they are stated, or refused."""

import numpy as np
import pytest

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.recordings.formats.array_files import as_stated
from lightning_atlas.errors import InputError

h5py = pytest.importorskip("h5py")


def counts(folder, **attributes):
    with h5py.File(folder / "a.h5", "w") as file:
        file["counts"] = np.random.default_rng(0).integers(5, size=(300, 2))
        file["counts"].attrs.update(attributes)
    return SequenceDataModule(folder / "a.h5", window=3).source


def test_a_fill_value_of_nan_leaves_the_zeros_of_integers(tmp_path):
    assert counts(tmp_path, _FillValue=np.float32("nan")).num_rows == 300


@pytest.mark.parametrize("name", ["scale_factor", "add_offset"])
def test_a_scale_for_each_channel_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="several scales"):
        counts(tmp_path, **{name: [1, 2]})


@pytest.mark.parametrize("word", ["true", np.bytes_("true")])
@pytest.mark.parametrize("kind", ["i1", ">i2"])
def test_signed_storage_that_is_stated_to_be_unsigned(tmp_path, word, kind):
    meant = np.array([0, 100, 200, 256 ** np.dtype(kind).itemsize - 2, 255])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = stored = meant.astype(kind)
        file["x"].attrs.update(_Unsigned=word, _FillValue=stored[-1])
        np.testing.assert_array_equal(np.asarray(as_stated(file["x"])), [*meant[:-1], np.nan])


@pytest.mark.parametrize("fill", [None, 255])
@pytest.mark.parametrize("layout", ["matrix", "vectors", "fields"])
def test_an_enum_is_text_with_the_names_that_it_states(tmp_path, layout, fill):
    noise = np.random.default_rng(0).normal(size=(900, 2))
    stages = np.tile([0, 7], 30).repeat(15).astype(h5py.enum_dtype({"wake": 0, "rem": 7}))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if layout == "fields":
            file["rows"] = np.rec.fromarrays([*noise.T, stages], names="x,y,stage")
        else:
            file.update({"x": noise} if layout == "matrix" else {"x": noise.T[0], "y": noise.T[1]})
            file.create_dataset("stage", data=stages, fillvalue=fill)
    assert len(SequenceDataModule(tmp_path / "a.h5", window=3).channel_names) == 2
    data = SequenceDataModule(tmp_path / "a.h5", "stage", window=3)
    assert data.label_variables()[0].classes == ("rem", "wake")
    assert data.label_table.values[[0, 15], 0].tolist() == [1, 0]
