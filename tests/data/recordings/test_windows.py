"""Seconds, scaling by recording, rows without labels, signals on disk, and raw inputs."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.data import SequenceDataModule
from lightning_atlas.data.source import Starts
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.probing.labels import has_label
from lightning_atlas.runs.resume import Origin
from tests.data.history.test_held_out import fit
from tests.data.recordings.test_subjects import SPLITS, numbers, paired_rows, recording, write

pytestmark = pytest.mark.filterwarnings("error::lightning_atlas.errors.AtlasWarning")
NOISE = np.random.default_rng(0).normal(size=(600, 3))
CHANNELS = dict(zip("abc", NOISE.T, strict=True))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def predicted(data):
    return torch.cat([batch[0] for batch in data.prediction_batches()])


def restored(trained, *arguments, **options):
    data = SequenceDataModule(*arguments, **options)
    data.load_state_dict(trained.state_dict())
    return data


def eeg(rate=100.0, onsets=(), names=(), values=NOISE):
    mne = pytest.importorskip("mne")
    raw = mne.io.RawArray(values.T.copy(), mne.create_info(list("abc"), rate, "eeg"), verbose=False)
    return raw.set_annotations(mne.Annotations(list(onsets), 0.5, list(names)), verbose=False)


@given(st.lists(st.integers(0, 40), min_size=1), st.integers(1, 9), st.integers(1, 9))
def test_starts_are_those_of_a_plain_loop(lengths, span, stride):
    blocks = [range(50 * index, 50 * index + length) for index, length in enumerate(lengths)]
    expected = [row for rows in blocks for row in rows[::stride] if row + span <= rows.stop]
    table = pd.DataFrame([(rows.start, rows.stop) for rows in blocks], columns=["start", "stop"])
    assert Starts(table, span, stride)[:].tolist() == expected


# Seconds


@pytest.mark.parametrize(
    ("clock", "options"),
    [
        ({}, {"sampling_rate": 360}),
        ({"time_s": (np.arange(600) / 360).round(3)}, {}),
        ({"Time (ms)": np.arange(600) / 0.36}, {}),
        ({"date": np.datetime64("2024-01-01", "us") + np.arange(600) * 10**6 // 360}, {}),
    ],
)
def test_seconds_give_the_batches_of_as_many_rows(clock, options):
    write("a.csv", **clock, **CHANNELS)
    times = {"window": "25ms", "lag": "0.05s", "stride": "5.5 ms", "gap": "0s"}
    timed = SequenceDataModule("a.csv", **times, **options)
    assert (timed.samples_per_second(), timed.channel_names) == (360, ["a", "b", "c"])
    counted = SequenceDataModule("a.csv", window=9, lag=18, stride=2, gap=0)
    for split in SPLITS:
        assert torch.equal(*(torch.cat(own.pair_batches(split, 99)[0]) for own in (timed, counted)))
    assert timed.budget()["sampling_rate"] == 360


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "2s"}, "Set sampling_rate"),
        ({"window": "2"}, "or a time such as '2s'"),
        ({"lag": 0.5}, "whole number of rows"),
        ({"window": "1ms", "sampling_rate": 100}, "less than one row at 100 Hz"),
    ],
)
def test_a_time_that_cannot_be_counted_in_rows_is_refused(options, message):
    write("a.csv", time=np.arange(600), **CHANNELS)  # These could be milliseconds.
    with pytest.raises(InputError, match=message):
        SequenceDataModule("a.csv", **options).setup("fit")


def test_rates_that_differ_are_refused():
    with pytest.raises(InputError, match=r"100 Hz \(recording_0\) and 128 Hz \(recording_1\)"):
        SequenceDataModule.from_arrays([eeg(), eeg(128)]).setup("fit")
    with pytest.raises(InputError, match=r"50 Hz \(sampling_rate\) and 100 Hz"):
        SequenceDataModule.from_arrays(eeg(), sampling_rate=50).setup("fit")
    with pytest.raises(InputError, match=r"100 Hz \(the checkpoint\) and 128 Hz"):
        restored(SequenceDataModule.from_arrays(eeg(), window=4), window=4).raw_batches(eeg(128))
    for rate in (10, 20):
        write(f"data/{rate}.csv", time_s=np.arange(600) / rate, **CHANNELS)
    with pytest.raises(InputError, match="rates differ"):
        SequenceDataModule("data", window=4).setup("fit")


# Scaling


def by_quartiles(values):
    low, centre, high = np.quantile(values, [0.25, 0.5, 0.75], axis=0)
    return torch.tensor((values - centre) / (high - low) * 1.349).float()


def test_each_recording_is_scaled_by_itself_also_when_it_is_new():
    arrays = [NOISE, 1e-6 * NOISE[::-1] ** 3, 500 + 30 * NOISE[:200]]
    options = {"window": 1, "clip": 1e9}
    data = SequenceDataModule.from_arrays(arrays, scale_by="recording", **options)
    torch.testing.assert_close(predicted(data)[..., 0], torch.cat(list(map(by_quartiles, arrays))))
    np.save("new.npy", 7 * NOISE[:50] - 3)
    new = restored(data, "new.npy", **options)
    torch.testing.assert_close(predicted(new)[..., 0], by_quartiles(NOISE[:50]))
    pooled = SequenceDataModule.from_arrays(arrays, **options)
    with pytest.raises(InputError, match="one scaling for all recordings"):
        restored(pooled, scale_by="recording", **options)


def test_a_lone_window_that_would_be_scaled_by_itself_gets_a_warning():
    data = SequenceDataModule.from_arrays(NOISE, window=20, scale_by="recording")
    windows = NOISE.reshape(30, 20, 3).swapaxes(1, 2)
    for piece in (NOISE[:20], windows[:1], list(windows.swapaxes(1, 2))):
        with pytest.warns(AtlasWarning, match="other outputs than it would within its recording"):
            copy.deepcopy(data).raw_batches(piece)
    assert len(data.raw_batches(windows)[0]) == 30


def test_the_epochs_of_one_array_are_scaled_together():
    values = NOISE * np.arange(1, 13).repeat(50)[:, None]
    epochs = values.reshape(12, 50, 3).swapaxes(1, 2)
    groups = np.arange(12) % 3
    options = {"window": 10, "stride": 10, "scale_by": "recording"}
    data = SequenceDataModule.from_arrays(epochs, {"y": groups}, groups, **options)
    torch.testing.assert_close(predicted(data).mT.flatten(0, 1), by_quartiles(values))
    assert torch.equal(torch.cat(list(data.raw_batches(epochs))), predicted(data))
    for split in SPLITS:
        ((_, labels),) = data.labelled_batches(split)
        assert list(map(str, labels[:, 0].tolist())) == data.label_groups(split)
        assert len(labels.unique()) == 1


def test_data_from_a_checkpoint_has_the_checkpoints_scaling():
    write("a.csv", **CHANNELS)
    write("b.csv", **{name: values + 3 for name, values in CHANNELS.items()})
    checkpoint = fit(trained := SequenceDataModule("a.csv", window=4, batch_size=4))
    with pytest.warns(AtlasWarning, match="does not hold the settings"):
        data = SequenceDataModule.load_from_checkpoint(checkpoint, path="b.csv", window=4)
    assert data.state_dict()["centres"] == trained.state_dict()["centres"]
    assert predicted(data).mean() > 2


# Rows without labels


def test_events_are_the_label_and_the_rows_between_them_only_train(capsys):
    rows = np.c_[np.arange(600), NOISE[:, 1:]]
    events = [(["left", "right"], 0), (["right", "rest"], 1000), (["rest", "left"], 2000)]
    raws = [eeg(100, [1, 3], names, rows + first) for names, first in events]
    raws += [eeg(values=rows + first) for first in (3000, 4000, 5000)]
    data = SequenceDataModule.from_arrays(raws, window=10, clip=1e9)
    data.setup("fit")
    printed = capsys.readouterr().out
    assert "label: event (3 classes)" in printed
    assert "no event in 3,300 rows" in printed
    assert len(data.pair_source("train")) == 4 * (600 - 19)
    found = {}
    for split in SPLITS:
        ((windows, labels),) = data.labelled_batches(split)
        found |= zip(numbers(data, windows)[:, 5].tolist(), labels[:, 0].tolist(), strict=True)
    assert found == {
        first + onset + row: ["left", "rest", "right"].index(name)
        for names, first in events
        for name, onset in zip(names, (100, 300), strict=True)
        for row in range(50)
    }


def test_a_split_without_labels_is_refused_if_they_were_asked_for():
    with pytest.raises(InputError, match="No window of the val split has a label"):
        SequenceDataModule.from_arrays(eeg(100, [1], "a"), label_columns="event", window=4).setup(
            "fit"
        )
    data = SequenceDataModule.from_arrays(eeg(100, [1], "a"), window=4)
    with pytest.warns(AtlasWarning, match="no probe can be fitted"):
        data.setup("fit")
    assert data.label_variables() == []


def test_a_row_may_lack_some_of_its_labels():
    columns = recording(0, 0, 600)
    n = columns["n"]
    write("a.csv", **columns, y=np.where(n % 3, "", n % 2), z=np.where(n % 5, "", -n / 5))
    options = {"feature_columns": ["n"], "window": 1, "missing_values": []}
    data = SequenceDataModule("a.csv", ["y", "z"], **options)
    ((windows, labels),) = data.labelled_batches("train")
    rows = numbers(data, windows)[:, 0]
    present = torch.stack([rows % 3 == 0, rows % 5 == 0], 1)
    assert rows.tolist() == [r for r in range(data.budget()["train_rows"]) if not (r % 3 and r % 5)]
    assert torch.equal(has_label(labels, None), present)
    assert torch.equal(labels[present], torch.stack([rows % 2, -rows / 5], 1).double()[present])


# Memory


def test_a_signal_on_disk_gives_the_same_batches(monkeypatch, tmp_path):
    in_memory = SequenceDataModule.from_arrays([NOISE, -NOISE[:333]], window=7, clip=2)
    expected = predicted(in_memory), in_memory.pair_batches("train", 99)[0]
    monkeypatch.setattr("lightning_atlas.data.recordings.values.MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    data = SequenceDataModule.from_arrays([NOISE, -NOISE[:333]], window=7, clip=2)
    assert torch.equal(predicted(data), expected[0])
    assert torch.equal(torch.cat(data.pair_batches("train", 99)[0]), torch.cat(expected[1]))
    assert torch.equal(predicted(copy.deepcopy(data)), expected[0])
    rows = np.array([5, 6, 7, 900, 2, 3])
    on_disk, held = (own.source.facts["signal"].rows(rows) for own in (data, in_memory))
    assert torch.equal(on_disk, held)
    assert (tmp_path / "lightning-atlas").is_dir()


# Raw inputs


@pytest.mark.parametrize("scale_by", [None, "recording"])
def test_raw_inputs_of_every_kind_give_the_windows_of_predict(scale_by):
    write("a.csv", time_s=np.arange(600) / 100, **CHANNELS, y=np.arange(600) % 2)
    options = {"label_columns": "y", "window": "50ms", "stride": 2, "scale_by": scale_by}
    trained = SequenceDataModule("a.csv", **options)
    new = 2 * NOISE[:90] + 1
    frame = pd.DataFrame(new, columns=list("abc"))[list("cab")].assign(note="x")
    write("new.csv", **frame)
    (expected := restored(trained, "new.csv", **options)).setup("predict")
    data = restored(trained, "gone", **options)
    kinds = [new, torch.tensor(new), new.tolist(), frame, eeg(values=new), "new.csv"]
    for raw in kinds:
        assert torch.equal(torch.cat(list(data.raw_batches(raw))), predicted(expected))
    assert torch.equal(
        torch.cat(list(data.raw_batches(kinds))), predicted(expected).repeat(6, 1, 1)
    )
    windows = new.reshape(18, 5, 3).swapaxes(1, 2)
    assert torch.equal(data.raw_batches(windows)[0][::2], predicted(expected)[::5])
    with pytest.raises(InputError, match="90 channels, and the model was trained on 3: a, b, c"):
        data.raw_batches(new.T)
    with pytest.warns(AtlasWarning, match="fewer than 5 rows: recording_1"):
        data.raw_batches([new, new[:2]])


def test_a_raw_array_may_have_the_training_files_columns_or_only_the_features():
    np.save("a.npy", np.c_[np.arange(600) / 10, NOISE])
    data = SequenceDataModule("a.npy", window=4, time_column="column_0")
    for raw in (np.load("a.npy"), NOISE):
        assert torch.equal(torch.cat(list(data.raw_batches(raw))), predicted(data))


def test_bfloat16_is_read_and_objects_in_the_wrong_argument_are_refused():
    rounded, data = torch.tensor(NOISE).bfloat16(), SequenceDataModule.from_arrays(NOISE, window=4)
    assert torch.equal(data.raw_batches(rounded)[0], data.raw_batches(rounded.double())[0])
    with pytest.raises(InputError, match="from_arrays"):
        SequenceDataModule(NOISE)
    with pytest.raises(InputError, match="labels by name"):
        SequenceDataModule.from_arrays(NOISE, np.arange(600) % 2)


def test_raw_inputs_follow_time_axis_whatever_their_shape():
    data = SequenceDataModule.from_arrays(NOISE.T, window=2, time_axis=1)
    for rows in (3, 50):  # Three rows of three channels look the same either way.
        assert torch.equal(data.raw_batches(NOISE[:rows].T)[0], predicted(data)[: rows - 1])


def test_a_recording_with_a_gap_is_split_by_time_as_one_and_no_pair_crosses_it():
    columns = recording(0, 0, 600)
    write("a.csv", time_s=(columns["n"] + 50 * (columns["n"] // 100)) / 10, **columns)
    data = SequenceDataModule("a.csv", feature_columns=["n", "x"], window=2, gap=0)
    rows = {s: paired_rows(data, data.pair_batches(s, 999)) for s in SPLITS}
    assert all((own // 100 == own[:, :1] // 100).all() for own in rows.values())
    assert [(own.min(), own.max()) for own in rows.values()] == [(0, 419), (420, 479), (480, 599)]
    assert data.budget()["held_out"] == "time"


def test_values_far_above_a_quiet_rest_keep_their_order_unless_they_were_clipped_in_training():
    rows = np.random.default_rng(0).normal(0, 0.001, (2000, 1))
    rows[100:104, 0] = 1, 2, -2, 1e300

    def far(data):
        return data.input_reader(data.source)(np.arange(100, 104)).flatten().tolist()

    data, later = (SequenceDataModule.from_arrays(rows, window=1) for _ in range(2))
    state = data.state_dict()
    sizes = np.abs(rows[100:104, 0] - state["centres"][0]) / state["scales"][0]
    assert far(data) == pytest.approx((20 + np.log(sizes - 19)) * [1, 1, -1, 1])
    later.load_state_dict({name: value for name, value in state.items() if name != "clip"})
    assert far(later) == [20, 20, -20, 20]


def test_a_clip_that_follows_the_checkpoint_is_no_change_of_data(tmp_path):
    def config(clip):
        return {"data": {"init_args": {"clip": clip}}}

    torch.save({"state_dict": {}, "pytorch-lightning_version": "2"}, path := tmp_path / "a.ckpt")
    origin = Origin(path)
    origin.settings = config(20.0)
    assert not origin.changes(config(None))
    assert [change.key for change in origin.changes(config(5.0))] == ["data.clip"]
