"""Replicas of the layouts of public data sets."""

import csv

import numpy as np
import pandas as pd
import pytest

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.source import Starts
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


def scored_as_of_first_release(trained, path):
    trained.record_training()
    state = trained.state_dict() | {"recording_columns": None}
    del state["stated"]
    for entry in state["data_history"]:
        del entry["hashes"], entry["path"]
    data = SequenceDataModule(path, batch_size=8)
    data.setup("test")  # As Lightning does, before it loads the state.
    data.load_state_dict(state)
    return data


ROWS = np.arange(1280)
IDS = [f"v{row // 128}" for row in ROWS]
UNCUT = {"feature_columns": [*"wxyz"], "recording_columns": [], "time_column": ""}


@pytest.mark.filterwarnings("ignore:The model was trained or validated")
@pytest.mark.parametrize(
    "columns", [{"ID": IDS}, {"sample": ROWS % 256}, {"time": ROWS + 99 * (ROWS // 400)}]
)
def test_an_old_checkpoint_keeps_its_test_rows_in_a_table_that_is_now_cut(tmp_path, columns):
    noise(1280, **columns).to_csv(tmp_path / "a.csv", index=False)
    trained = fitted(tmp_path, **UNCUT)
    data = scored_as_of_first_release(trained, tmp_path)
    assert len(data.source.units) > 1
    assert np.array_equal(Starts(data.blocks("test"))[:], Starts(trained.blocks("test"))[:])


def test_an_old_checkpoint_refuses_a_table_that_is_now_cut_and_shorter(tmp_path):
    (table := noise(1280, ID=IDS)).to_csv(tmp_path / "a.csv", index=False)
    trained = fitted(tmp_path, **UNCUT)
    table[100:].to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="cut into other recordings"):
        scored_as_of_first_release(trained, tmp_path).blocks("test")


def test_an_old_checkpoint_scores_new_subjects_in_a_file_of_the_same_name(tmp_path):
    for site in range(2):
        (tmp_path / str(site)).mkdir()
        table = noise(1280, site, subject=np.arange(1280) // 128 + 10 * site)
        table.to_csv(tmp_path / f"{site}/data.csv", index=False)
    budget = scored_as_of_first_release(fitted(tmp_path / "0"), tmp_path / "1").budget()
    assert len(budget["test_groups"]) == 2


def test_time_along_the_rows_of_text_is_refused(tmp_path):
    noise(1000).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="rows must be time"):
        fitted(tmp_path, time_axis=1)


def listed_recordings(folder, column):
    """Twenty numbered files of five patients, each with a gap."""
    (folder / "records").mkdir()
    for n in range(20):
        values = np.random.default_rng(n).normal(size=(300, 2))
        values[150] = np.nan
        np.save(folder / f"records/{n:03}.npy", values)
    listing = {"file": [f"records/{n:03}" for n in range(20)], column: np.arange(20) % 5}
    pd.DataFrame(listing).to_csv(folder / "database.csv", index=False)
    return folder / "**/*.npy"


@pytest.mark.parametrize(("column", "group_by"), [("patient_id", None), ("ward", "ward")])
def test_a_table_that_lists_the_recordings_groups_them(tmp_path, column, group_by):
    data = fitted(listed_recordings(tmp_path, column), group_by=group_by)
    names = [data.source.units["name"][data.blocks(s)["unit"]] for s in ("train", "val", "test")]
    patients = [{int(name[-7:-4]) % 5 for name in own} for own in names]
    assert sorted(patient for own in patients for patient in own) == list(range(5))


def test_a_listed_case_suggests_groups(tmp_path):
    with pytest.raises(InputError, match="share their 'case_id'"):
        fitted(listed_recordings(tmp_path, "case_id"))


def test_a_table_that_lists_no_recording_is_passed_over(tmp_path):
    pattern = listed_recordings(tmp_path, "age")
    (tmp_path / "people.csv").write_text("subject,age\nann,30\nbob,40\n")
    assert fitted(pattern).budget()["held_out"] == "recordings"


def test_trials_that_lie_in_blocks_of_a_column_suggest_groups(tmp_path):
    trials, path = np.arange(30), tmp_path / "a.npz"
    signal = np.random.default_rng(0).normal(size=(30, 2, 70))
    np.savez(path, x=signal, side=trials % 3, who=trials // 5)
    with pytest.raises(InputError, match="share their 'who'"):
        fitted(path)
    assert len(fitted(path, group_by="who").budget()["test_groups"]) == 1
    assert fitted(path, label_columns="who").budget()["held_out"] == "epochs"


@pytest.mark.parametrize("time_column", [None, "Time"])
@pytest.mark.parametrize(
    ("day", "spelling"),
    [("%d/%m/%Y", "%H.%M.%S"), ("%m/%d/%Y", "%I:%M %p"), ("%Y%m%d", "%H:%M:%S")],
)
def test_a_date_and_a_time_of_day_are_one_clock(tmp_path, day, spelling, time_column):
    hours = pd.date_range("2004-03-10 18:00", periods=1024, freq="h").delete(range(400, 424))
    clock = {"Date": hours.strftime(day), "Time": hours.strftime(spelling)}
    noise(1000, **clock).to_csv(tmp_path / "a.csv", sep=";", index=False)
    assert fitted(tmp_path, time_column=time_column).source.lengths.tolist() == [400, 600]


@pytest.mark.parametrize("index", [False, True])
def test_numbered_columns_of_whole_numbers_keep_their_header(tmp_path, index):
    counts = np.random.default_rng(0).integers(900, 1100, (1000, 4))
    pd.DataFrame(counts).to_csv(tmp_path / "a.csv", index=index)
    data = fitted(tmp_path)
    assert (data.channel_names, data.source.num_rows) == (list("0123"), 1000)


@pytest.mark.parametrize("separator", ", ")
def test_row_names_need_no_header(tmp_path, separator):
    table = noise(1000).rename(index=str)
    table.to_csv(tmp_path / "a.csv", sep=separator, index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    data = fitted(tmp_path)
    assert data.channel_names == list("wxyz")
    np.testing.assert_array_equal(data.source.read(np.arange(1000)), table)


@pytest.mark.parametrize(
    ("name", "table", "options"),
    [
        ("{}", "subject,age\nann,9\nbob,40\n", {}),
        ("{}", "subject,trial\n" + "".join(f"{n // 12},{n % 12}\n" for n in range(36)), {}),
        ("{}", 'patient,remark\n1,fine\n2,moved, then "slept\n', {"split_by": "recording"}),
        ("take{}", 'patient,remark\n1,fine\n2,moved, then "slept\n', {}),
        ("sub-{}", "participant_id\n" + "".join(f"sub-{n}\n" for n in range(10)), {}),
    ],
    ids=["ages", "trials", "split_by", "notes", "participants"],
)
def test_other_tables_beside_the_recordings_change_nothing(tmp_path, name, table, options):
    for n in range(12):
        np.save(tmp_path / name.format(n), noise(300, n).to_numpy())
    before = fitted(tmp_path / "*.npy", **options).budget()
    (tmp_path / "other.csv").write_text(table)
    assert fitted(tmp_path / "*.npy", **options).budget() == before


@pytest.mark.parametrize("name", ["y", "labels", "condition"])
def test_trials_may_be_sorted_by_their_label(tmp_path, name):
    signal = np.random.default_rng(0).normal(size=(30, 2, 70))
    np.savez(tmp_path / "a.npz", x=signal, **{name: np.arange(30) // 10})
    assert fitted(tmp_path).budget()["held_out"] == "epochs"


@pytest.mark.parametrize("is_stopwatch", [False, True])
def test_a_date_may_name_a_night_or_lie_beside_a_stopwatch(tmp_path, is_stopwatch):
    minutes = np.r_[1200:1800, 2640:3240] if not is_stopwatch else np.arange(1200, 2400)
    hours = minutes // 60 if is_stopwatch else minutes // 60 % 24
    times = [f"{hour:02}:{minute % 60:02}:00" for hour, minute in zip(hours, minutes, strict=True)]
    dates = np.repeat(["2021-01-03", "2021-01-04"], 600)
    noise(1200, Date=dates, Time=times).to_csv(tmp_path / "a.csv", index=False)
    assert fitted(tmp_path).source.num_rows == 1200
