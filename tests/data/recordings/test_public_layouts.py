"""Replicas of the layouts of public data sets."""

import numpy as np
import pandas as pd
import pytest

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError


def noise(rows, seed=0, **columns):
    values = np.random.default_rng(seed).normal(size=(rows, 4))
    return pd.DataFrame(columns).join(pd.DataFrame(values, columns=list("wxyz")), how="right")


def fitted(path, **options):
    data = SequenceDataModule(path, batch_size=8, **options)
    data.setup("fit")
    return data


@pytest.mark.parametrize(("person", "options"), [("SubjectID", {}), ("unit", {"group_by": "unit"})])
def test_a_star_keeps_subjects_and_clocks_out_of_the_features(tmp_path, person, options):
    rows = np.arange(1000)
    columns = {person: rows // 200, "time": rows + 50 * (rows >= 100), "gear": rows // 30 % 3}
    noise(1000, **columns, note=["ok"] * 1000).to_csv(tmp_path / "a.csv", index=False)
    data = fitted(tmp_path, feature_columns="*", **options)
    assert data.channel_names == ["gear", *"wxyz"]
    assert data.source.lengths.tolist() == [100, 100, 200, 200, 200, 200]
    assert len(data.budget()["test_groups"]) == 1


def test_a_pattern_that_takes_whole_names_settles_no_groups(tmp_path):
    for i in range(10):
        noise(200, i).to_csv(tmp_path / f"S0{i // 2}R0{i % 2}.csv", index=False)
    with pytest.raises(InputError, match="suggest groups"):
        fitted(tmp_path, group_by="^[^_]+")
    assert len(fitted(tmp_path, group_by=r"S\d+").budget()["test_recordings"]) == 2


@pytest.mark.parametrize("name", ["ID", "series_id", "sequence_id"])
def test_an_id_cuts_a_long_table(tmp_path, name):
    ids = [f"v{row // 128}p" for row in range(1280)]
    noise(1280, **{name: ids}).to_csv(tmp_path / "a.csv", index=False)
    assert fitted(tmp_path).source.lengths.tolist() == [128] * 10


def test_an_old_checkpoints_table_is_not_cut_into_recordings_that_it_trained_on(tmp_path):
    noise(1280, ID=[f"v{row // 128}" for row in range(1280)]).to_csv(
        tmp_path / "a.csv", index=False
    )
    (trained := fitted(tmp_path, recording_columns=[])).record_training()
    state = trained.state_dict() | {"recording_columns": None}
    for entry in state["data_history"]:
        del entry["hashes"]  # As in release 0.1.0.

    def tested(**options):
        data = SequenceDataModule(tmp_path, batch_size=8, **options)
        data.load_state_dict(state)
        data.setup("test")
        return data.budget()["test_recordings"]

    with pytest.raises(InputError, match="recording_columns"):
        tested()
    assert tested(recording_columns=[]) == ["a.csv"]


def test_a_sequence_number_of_packets_cuts_nothing(tmp_path):
    noise(1300, sequence_number=np.arange(1300) % 256).to_csv(tmp_path / "a.csv", index=False)
    assert fitted(tmp_path).source.lengths.tolist() == [1300]


@pytest.mark.parametrize("has_row_index", [False, True])
@pytest.mark.parametrize("length", [500, 256])
def test_a_counter_of_each_epochs_rows_marks_breaks(tmp_path, length, has_row_index):
    table = noise(3 * length, sample=np.arange(3 * length) % length)
    table.to_csv(tmp_path / "a.csv", index=has_row_index)
    assert fitted(tmp_path).source.lengths.tolist() == [length] * 3


def test_the_index_of_a_pandas_hdf5_file_is_a_clock(tmp_path):
    times = np.delete(np.arange(1050), range(400, 450)) * 300 * 10**9
    with pytest.importorskip("h5py").File(tmp_path / "a.h5", "w") as file:
        file["df/axis1"], file["df/block0_values"] = times, noise(1000).to_numpy()
    assert fitted(tmp_path).source.lengths.tolist() == [400, 600]


@pytest.mark.parametrize(("suffix", "separator"), [("dat", " "), ("log", "\t"), ("psv", "|")])
def test_text_under_another_suffix_is_read_if_named(tmp_path, suffix, separator):
    noise(1000).to_csv(tmp_path / f"a.{suffix}", sep=separator, index=False)
    assert fitted(tmp_path / f"*.{suffix}").channel_names == list("wxyz")
