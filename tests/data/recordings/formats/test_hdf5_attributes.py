"""HDF5's attributes are applied as they are stated, or refused."""

import numpy as np
import pytest

from lightning_atlas.data import SequenceDataModule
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
