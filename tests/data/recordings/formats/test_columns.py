import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.data.labels import encode_labels
from lightning_atlas.errors import InputError
from tests.data.recordings.formats.reading import lengths, read, read_all

NOISE = np.random.default_rng(0).normal(size=100)
COUNT = np.arange(100)
DATES = np.datetime64("2024-01-01T00:00:00") + COUNT
STAGES = COUNT // 10 % 3


def frame(**columns):
    return pd.DataFrame({"signal": NOISE, **columns})


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("aika", (COUNT / 120).round(4), "time"),
        ("aika", (COUNT / 360).round(3), "time"),
        ("timestamp", COUNT // 10, "time"),
        ("trial_time", COUNT % 50, "time"),
        ("when", DATES, "time"),
        ("when", DATES.astype(str), "time"),
        ("reaction_time", abs(NOISE), "feature"),
        ("T", 37 + NOISE, "feature"),
        ("note", ["fine"] * 100, "unused"),
        ("note", [""] * 100, "unused"),
    ],
)
def test_clocks_and_text_are_left_out_and_lookalikes_are_kept(name, values, role):
    found = read(frame(**{name: values}))
    names = {"time": found.time_columns, "unused": found.unused_columns}
    assert name in names.get(role, found.channels.names)


def test_a_second_rating_of_the_label_is_no_feature_unless_it_is_named():
    label = COUNT // 10 % 3
    mine = frame(other=NOISE[::-1], stage=label, second_rater=np.where(COUNT % 7, label, 0))
    with pytest.raises(InputError, match=r"as a label does: second_rater\. .*feature_columns"):
        read(mine, label_columns="stage")
    assert "second_rater" in read(mine, label_columns="stage", feature_columns="*").channels.names


def test_a_column_like_a_label_is_refused_before_the_next_file_is_read(tmp_path):
    frame(other=NOISE[::-1], stage=COUNT // 10 % 3).to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "b.csv").write_text("")
    with pytest.raises(InputError, match="as a label does: stage"):
        read(tmp_path)


def test_ids_under_an_unknown_name_are_no_feature_however_many():
    noise = np.random.default_rng(0).normal(size=400)
    mine = pd.DataFrame({"x": noise, "who": np.random.default_rng(0).permutation(40).repeat(10)})
    with pytest.raises(InputError, match=r"as a label does: who\. .*group_by"):
        read(mine)
    found = read(mine, group_by="who")
    assert (found.channels.names, lengths(found)) == (["x"], [10] * 40)
    counts = mine.assign(who=(100 * noise.cumsum()).round())
    assert read(counts).channels.names == ["x", "who"]


def test_a_column_with_one_value_in_each_file_is_no_feature():
    files = [frame(other=NOISE[::-1], gain=2, age=age) for age in (31.5, 47, 31.5)]
    with pytest.raises(InputError, match=r"as a label does: age\."):
        read_all(files)
    assert read_all(files[::2])[0].channels.names == ["signal", "other", "gain", "age"]
    assert read_all(files, label_columns="age")[0].channels.names == ["signal", "other", "gain"]


def test_named_columns_win_and_are_matched_loosely():
    mine = frame(eeg_0=NOISE[::-1], eeg_1=COUNT, beat_phase=COUNT % 8)
    found = read(mine, label_columns="Beat Phase", feature_columns="eeg_*")
    assert (found.channels.names, list(found.labels)) == (["eeg_0", "eeg_1"], ["Beat Phase"])
    assert found.unused_columns == ["signal"]
    with pytest.raises(InputError, match="as a label does: beat_phase"):
        read(mine)
    with pytest.raises(InputError, match="Did you mean 'beat_phase'"):
        read(mine, label_columns="beat_fase")
    with pytest.raises(InputError, match="named twice"):
        read(mine, label_columns="signal", feature_columns="signal")


@pytest.mark.parametrize("clock", [COUNT / 3, COUNT.astype("uint8"), DATES, DATES.astype(str)])
def test_a_gap_is_a_break_and_a_step_back_is_refused(clock):
    whole = frame(t=clock)
    assert lengths(read(whole)) == [100]
    assert lengths(read(whole.drop(40).reset_index(drop=True))) == [40, 59]
    with pytest.raises(InputError, match="index 100, column 't': time steps back"):
        read(pd.concat([whole, whole]))


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(10, 60), st.integers(1, 10**6)), min_size=2, max_size=5))
def test_the_units_are_the_bursts_of_a_rounded_clock(bursts):
    sizes, pauses = map(np.array, zip(*bursts, strict=True))
    times = ((np.arange(sizes.sum()) + pauses.cumsum().repeat(sizes)) / 120).round(4)
    assert lengths(
        read(pd.DataFrame({"time_s": times, "x": np.resize(NOISE, len(times))}))
    ) == list(sizes)


@pytest.mark.parametrize(
    ("label", "twin"),
    [
        (np.array(["wake", "light", "deep"])[STAGES], 0.5 * STAGES),
        (STAGES, STAGES == 1),
        (STAGES, COUNT // 10 * 7 % 10),
        (NOISE[::-1], (2.54 * NOISE[::-1]).round(4)),
    ],
    ids=["code", "one-hot", "finer code", "other unit"],
)
def test_a_labels_twin_is_a_feature_only_by_name(label, twin):
    mine = frame(y=label, twin=twin)
    for features in (None, "*"):
        with pytest.raises(InputError, match="'twin' gives away the label 'y'"):
            read(mine, label_columns="y", feature_columns=features)
    assert read(mine, label_columns="y", feature_columns="twin").channels.names == ["twin"]


def test_a_short_file_counts_in_the_search_for_a_twin():
    # The short file's first row alone has a value of its own, as a twin's would.
    rng = np.random.default_rng(0)
    long = pd.DataFrame({"gear": rng.integers(3, size=200_000), "y": 0})
    short = pd.DataFrame({"gear": [3, *rng.integers(3, size=19)], "y": 1})
    found = read_all([long, short], label_columns="y", feature_columns="*")
    assert [own.channels.names for own in found] == [["gear"], ["gear"]]


def test_a_label_that_was_left_in_its_array_is_refused():
    array = np.stack([NOISE, STAGES], axis=1)
    with pytest.raises(InputError, match="'column_1' gives away the label 'y'"):
        read(array, labels={"y": STAGES}, label_columns="y")
    mended = read(array, labels={"y": STAGES}, label_columns="y", feature_columns="column_0")
    assert mended.channels.names == ["column_0"]


def test_a_label_that_was_left_in_saved_trials_is_refused(tmp_path):
    y = np.arange(30) % 3
    epochs = np.random.default_rng(0).normal(size=(30, 2, 50))
    epochs[:, 1] = y[:, None]
    np.savez(path := tmp_path / "a.npz", X=epochs, y=y)
    with pytest.raises(InputError, match="'column_1' gives away the label 'y'"):
        read(path, label_columns="y")
    assert read(path, label_columns="y", feature_columns="column_0").channels.names == ["column_0"]


def test_long_codes_stay_distinct_classes():
    codes = pd.DataFrame({"y": 2**60 + STAGES})
    for table in (codes, read(frame(y=codes.y), label_columns="y").labels):
        np.testing.assert_array_equal(encode_labels(table, 100, {}).values[:, 0], STAGES)


def test_text_among_the_numbers_of_a_label_is_a_class_only_among_few():
    assert set(read(frame(y=["W", 2] * 50), label_columns="y").labels.y) == {"W", "2"}
    with pytest.raises(InputError, match="index 0, column 'y': 'oops' is not a plain number"):
        read(frame(y=["oops", *NOISE[1:]]), label_columns="y")


def test_an_empty_row_does_not_hide_a_column_of_codes():
    mine = pd.DataFrame({"a": NOISE, "b": NOISE[::-1], "stage": STAGES})
    mine.iloc[50] = np.nan
    with pytest.raises(InputError, match="as a label does: stage"):
        read(mine)


def test_codes_are_refused_also_if_the_first_file_has_none():
    quiet, busy = frame(other=NOISE**2, turn=0), frame(other=NOISE**3, turn=STAGES)
    with pytest.raises(InputError, match="as a label does: turn"):
        read_all([quiet, busy])


def test_one_hot_columns_are_refused_even_if_they_are_most_and_spike_counts_are_not():
    with pytest.raises(InputError, match="as a label does: is_0, is_1, is_2"):
        read(frame(**{f"is_{k}": 1 * (k == STAGES) for k in range(3)}))
    counts = np.random.default_rng(0).poisson([0.05, 0.3, 1, 4], size=(100, 4))
    assert len(read(frame(**dict(zip("abcd", counts.T, strict=True)))).channels.names) == 5


@pytest.mark.parametrize("name", ["file", "filename", "record_id", "run"])
def test_a_column_of_files_cuts_a_table_without_a_clock(name):
    assert lengths(read(frame(**{name: np.repeat(["a.wav", "b.wav"], 50)}))) == [50, 50]
    assert lengths(read(frame(**{name: ["yes", "no"] * 50}))) == [100]
