"""Later recordings are read as those of training were, or refused."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.errors import InputError

NOISE = np.random.default_rng(0).normal(size=(2000, 2))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rate=100, units=""):
    table = pd.DataFrame(np.c_[np.arange(2000) / rate, NOISE * rate])
    with Path(name).open("w") as file:
        file.write("time,x,y\n" + units + table.to_csv(index=False, header=False))
    return name


def windows(data, raw):
    return torch.cat(list(data.raw_batches(raw)))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"rate": 250}, r"moves on by 0\.01 a row .* by 0\.004"),
        ({"units": "s,mV,mV\n"}, {"rate": 250, "units": "s,mV,mV\n"}, "100 Hz .* 250 Hz"),
        ({"units": "s,mV,mV\n"}, {"units": "s,V,V\n"}, "is in mV .* in V"),
    ],
)
def test_another_pace_or_unit_is_refused_wherever_it_comes(first, second, message):
    data, other = SequenceDataModule(write("a.csv", **first)), write("b.csv", **second)
    assert len(windows(data, "a.csv")) == 2000 - 31
    with pytest.raises(InputError, match=message):
        windows(data, other)
    with pytest.raises(InputError, match=message):
        SequenceDataModule(".").setup("fit")
    later = SequenceDataModule(other)
    later.setup("test")  # Lightning loads the state after this.
    with pytest.raises(InputError, match=message):
        later.load_state_dict(data.state_dict()) or later.test_dataloader()


def test_a_clock_that_is_switched_off_may_have_any_pace():
    data = SequenceDataModule(write("a.csv"), time_column="")
    assert len(windows(data, write("b.csv", 250))) == 2000 - 31


def test_a_mark_that_was_the_labels_does_not_cut_a_recording_without_labels():
    table = pd.DataFrame({"ecg": (30 * NOISE[:, 0]).round(), "marker": np.arange(2000) // 20 % 3})
    assert (table["ecg"] == 0).any()
    data = SequenceDataModule.from_arrays(table, label_columns="marker", missing_values=[0])
    assert windows(data, table[["ecg"]]).equal(windows(data, table))


def test_a_mark_that_only_some_labels_hold_is_not_guessed_for_the_signal():
    tables = [
        pd.DataFrame({"ecg": (30 * noise).round(), "marker": np.arange(2000) // 20 % 3 + first})
        for first, noise in enumerate(NOISE.T)
    ]
    read = partial(SequenceDataModule.from_arrays, tables, label_columns="marker")
    with pytest.raises(InputError, match="0 looks like a value in some recordings"):
        read(missing_values=[0]).setup("fit")
    assert read(missing_values={"marker": [0]}).source.lengths.tolist() == [2000, 2000]


def test_an_arrow_table_is_read_by_its_names():
    table = pd.DataFrame(NOISE * [1, 50], columns=["x", "y"])
    data = SequenceDataModule.from_arrays(table)
    swapped = pytest.importorskip("pyarrow").table(table[["y", "x"]])
    assert windows(data, swapped).equal(windows(data, table))


@pytest.mark.parametrize("group_by", [None, "folder"])
@pytest.mark.parametrize("sites", [np.arange(2000) // 250, np.arange(2000) % 8])
def test_a_stored_state_cuts_tables_by_the_column_that_grouped_them(sites, group_by):
    pd.DataFrame({"site": sites, "x": NOISE[:, 0], "y": NOISE[:, 1]}).to_csv("a.csv", index=False)
    trained = SequenceDataModule("a.csv", group_by="site", scale_by="recording")
    later = SequenceDataModule("a.csv", group_by=group_by, feature_columns=["x", "y"])
    assert len(later.source.units) == 1  # Lightning loads a state after the files are read.
    later.load_state_dict(trained.state_dict())
    assert len(later.source.units) == 8
    assert windows(later, "a.csv").equal(windows(trained, "a.csv"))
