"""Arguments and files that each work alone also work together."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_atlas.data import SequenceDataModule, TrajectoryDataModule
from lightning_atlas.errors import InputError

NOISE = np.random.default_rng(0).normal(size=(3, 900))


@pytest.mark.parametrize("centres", [(70, 70, 70), (0, 70, 70)])
def test_raw_inputs_are_cut_at_a_mark_that_the_first_recording_lacks(centres):
    tables = [
        pd.DataFrame({"pulse": centre + noise, "stage": np.arange(900) // 20 % 3})
        for centre, noise in zip(centres, NOISE, strict=True)
    ]
    tables[1].loc[100:149, "pulse"] = 0
    data = SequenceDataModule.from_arrays(tables, label_columns="stage", missing_values=[0])
    as_in_training = torch.cat([windows for windows, _, _ in data.prediction_batches()])
    assert torch.cat(list(data.raw_batches(tables))).equal(as_in_training)


def test_splits_names_all_episodes_of_a_file(tmp_path):
    for noise, name, length in zip(
        NOISE, ("a", "held_one", "held_many"), (90, 900, 300), strict=True
    ):
        ends = np.arange(900) % length == length - 1
        np.savez(tmp_path / f"{name}.npz", observations=noise[:, None], terminals=ends)
    data = TrajectoryDataModule(path=tmp_path, splits={"test": ["held_*.npz"]})
    assert data.budget()["test_episodes"] == 4


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_recording_of_a_few_rows_does_not_hide_the_rate_of_the_others():
    table = pd.DataFrame({"time_s": np.arange(900) / 100, "x": NOISE[0]})
    assert SequenceDataModule.from_arrays([table, table[:10]]).samples_per_second() == 100


def test_episode_ends_may_list_a_single_episode(tmp_path):
    np.savez(tmp_path / "a.npz", observations=NOISE.T, episode_ends=[900])
    assert TrajectoryDataModule(path=tmp_path / "a.npz").budget()["frames"] == 900


@pytest.mark.parametrize("marks", [["?"], {"a": ["?"], "b": ["?"]}])
def test_a_first_row_of_missing_marks_counts_as_a_row(tmp_path, marks):
    rows = ["a,b", "?,?", *(f"{a},{b}" for a, b in NOISE[:2].T)]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    data = SequenceDataModule(tmp_path / "a.csv", missing_values=marks)
    assert data.source.positions[0] == 1


@pytest.mark.parametrize("name", ["feature_columns", "label_columns", "recording_columns"])
def test_columns_that_are_given_as_numbers_are_refused(name):
    with pytest.raises(InputError, match=f"{name} must be text"):
        SequenceDataModule.from_arrays(NOISE.T, **{name: [0]})


@pytest.mark.parametrize("mark", [-999, "-999,0", "−999"])
def test_a_mark_that_a_label_holds_cuts_a_signal_however_it_is_spelled(mark):
    table = pd.DataFrame({"pulse": NOISE[0], "stage": np.arange(900) // 20 % 3})
    table.loc[100:149] = -999
    data = SequenceDataModule.from_arrays(table, label_columns="stage", missing_values=[mark])
    assert data.source.lengths.tolist() == [100, 750]
