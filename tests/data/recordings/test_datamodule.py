import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_atlas.contracts import LabelledData, PairData, Variable
from lightning_atlas.data.recordings.datamodule import SequenceDataModule
from lightning_atlas.errors import AtlasWarning, InputError

SPLITS = ("train", "val", "test")
NOISE = np.random.default_rng(0).normal(size=(400, 2))


def write_csv(path, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))
    return path


@pytest.fixture
def recording(tmp_path):
    rows = np.arange(400)
    return write_csv(
        tmp_path / "a.csv", time_s=rows / 10, x=NOISE[:, 0], y=NOISE[:, 1], phase=rows % 4
    )


def unscaled(data, windows):
    state = data.state_dict()
    return (windows[:, 0] * state["scales"][0] + state["centres"][0]).round().long()


def all_inputs(data):
    return torch.cat([batch[0] for batch in data.prediction_batches()])


@given(
    lengths=st.lists(st.integers(200, 300), min_size=1, max_size=5),
    window=st.integers(1, 6),
    lag=st.integers(1, 8),
    gap=st.integers(0, 9),
    by_time=st.booleans(),
)
def test_pairs_are_a_lag_apart_and_cross_no_boundary(lengths, window, lag, gap, by_time):
    # Each value is its own row number, and recordings are 1,000 apart.
    arrays = [1000 * index + np.arange(length) for index, length in enumerate(lengths)]
    options = {"window": window, "lag": lag, "gap": gap, "clip": 1e9}
    data = SequenceDataModule.from_arrays(arrays, split_by="time" if by_time else None, **options)
    used = {}
    for split in SPLITS:
        views = zip(*data.pair_batches(split, 10_000), strict=True)
        anchor, positive = (unscaled(data, torch.cat(view)) for view in views)
        assert torch.equal(anchor, anchor[:, :1] + torch.arange(window))
        assert torch.equal(positive, anchor + lag)
        used[split] = torch.cat([anchor, positive]).unique()
    by_recording = len(lengths) >= 3 and not by_time
    for one, other in (("train", "val"), ("val", "test"), ("train", "test")):
        assert (used[one][:, None] - used[other]).abs().min() > (600 if by_recording else gap)
    if lag <= window:
        left_out = 0 if by_recording else 2 * gap * len(lengths)
        assert sum(map(len, used.values())) == sum(lengths) - left_out


def test_scaling_comes_from_the_training_rows_alone_and_keeps_small_digits():
    shifted = NOISE + 1e9
    shifted[300:] += 1e6
    clean, other = (SequenceDataModule.from_arrays(a, window=4) for a in (NOISE, shifted))
    train = NOISE[: clean.budget()["train_rows"]]
    assert clean.state_dict()["centres"] == pytest.approx(np.median(train, axis=0))
    torch.testing.assert_close(all_inputs(other)[:250], all_inputs(clean)[:250])
    compressed = 20 + np.log(1e6 / np.array(other.state_dict()["scales"]))
    assert np.allclose(all_inputs(other)[300:], compressed[:, None], atol=1e-3)


def test_a_window_has_the_labels_of_its_middle_row():
    rows = np.arange(400)
    labels = {"parity": np.where(rows % 2, "odd", "even"), "half": rows / 2}
    data = SequenceDataModule.from_arrays(
        rows, labels, feature_columns="column_0", window=6, max_probe_windows=100
    )
    assert isinstance(data, LabelledData)
    assert data.label_variables() == [Variable("parity"), Variable("half", task="regression")]
    ((windows, targets),) = data.labelled_batches("train")
    middles = unscaled(data, windows)[:, 3]
    assert windows.shape == (100, 1, 6)
    assert torch.equal(targets, torch.stack([middles % 2, middles / 2], 1).double())
    assert middles.max() < data.budget()["train_rows"]


def test_every_format_gives_the_same_batches(recording, tmp_path):
    np.save(tmp_path / "a.npy", NOISE)
    np.savez(tmp_path / "a.npz", signal=NOISE)
    options = {"window": 5, "batch_size": 8}
    modules = [
        SequenceDataModule(recording, ["phase"], **options),
        SequenceDataModule(tmp_path / "a.npy", **options),
        SequenceDataModule(tmp_path / "a.npz", **options),
        SequenceDataModule.from_arrays(torch.tensor(NOISE), **options),
    ]
    first, *others = (torch.stack(next(iter(data.train_dataloader()))) for data in modules)
    assert (first.shape, first.dtype) == ((2, 8, 2, 5), torch.float32)
    assert all(torch.equal(first, other) for other in others)
    assert isinstance(modules[0], PairData)
    assert not modules[0].symmetric_pairs


def test_the_columns_are_printed_once_and_recorded(recording, capsys):
    data = SequenceDataModule(recording, ["phase"], window=5)
    data.setup("fit")
    data.setup("test")
    printed = capsys.readouterr().out
    for line in ("features: x, y\n", "label: phase (4 classes)\n", "time, left out: time_s\n"):
        assert printed.count(line) == 1
    assert json.loads(json.dumps(data.budget()))["feature_columns"] == ["x", "y"]


def test_a_folder_is_matched_by_column_name_and_predicted_in_order(tmp_path):
    x, y = NOISE.T
    write_csv(tmp_path / "a.csv", x=x, y=y)
    write_csv(tmp_path / "b.csv", Y=y, X=x)
    write_csv(tmp_path / "short.csv", x=x[:3], y=y[:3])
    data = SequenceDataModule(tmp_path, window=4, stride=2)
    with pytest.warns(AtlasWarning, match=r"fewer than 8 rows: short\.csv"):
        data.setup("fit")
    inputs, names, rows = zip(*data.predict_dataloader(), strict=True)
    assert torch.equal(*torch.cat(inputs).chunk(2))
    assert np.concatenate(names).tolist() == ["a.csv"] * 199 + ["b.csv"] * 199
    assert np.concatenate(rows).tolist() == list(range(2, 399, 2)) * 2
    write_csv(tmp_path / "c.csv", x=x, y=y, z=x)
    with pytest.raises(InputError, match=r"c\.csv and .* differ in the feature columns z"):
        SequenceDataModule(tmp_path).setup("fit")


@pytest.mark.parametrize("set_up_first", [False, True])
def test_a_new_recording_gets_the_columns_and_scaling_of_training(
    recording, tmp_path, set_up_first
):
    trained = SequenceDataModule(recording, ["phase"], window=5)
    stored = io.BytesIO()
    torch.save(trained.state_dict(), stored)
    state = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
    x, y = NOISE[50:60].T
    new = SequenceDataModule(write_csv(tmp_path / "b.csv", extra=x, y=y, x=x), ["phase"], window=5)
    if set_up_first:  # As Lightning does.
        new.setup("predict")
    new.load_state_dict(state)
    new.setup("predict")
    assert torch.equal(all_inputs(new), all_inputs(trained)[50:56])


def test_data_that_differs_from_training_is_refused(recording, tmp_path):
    def load(data, state):
        data.load_state_dict(state)
        data.setup("predict")

    state = SequenceDataModule(recording, ["phase"], window=5).state_dict()
    with pytest.raises(InputError, match="lacks y, which the checkpoint was trained on"):
        load(SequenceDataModule(write_csv(tmp_path / "b.csv", x=NOISE[:, 0]), window=5), state)
    with pytest.raises(InputError, match="window = 5, not 6"):
        load(SequenceDataModule(recording, window=6), state)
    with pytest.raises(InputError, match="feature_columns differs"):
        load(SequenceDataModule(recording, window=5, feature_columns=["x"]), state)
    with pytest.raises(InputError, match="format 3"):
        load(SequenceDataModule(recording, window=5), state | {"format": 3})
    state = SequenceDataModule.from_arrays(NOISE, window=5).state_dict()
    with pytest.raises(InputError, match="4 channels, and the model was trained on 2"):
        load(SequenceDataModule.from_arrays(np.tile(NOISE, 2), window=5), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": None}, "--data.path"),
        ({"window": 0}, "window must be at least 1"),
        ({"window": 100}, "too short for a pair, which covers 200"),
        ({"split_by": "recording"}, "needs 3 different recordings"),
        ({"val_fraction": 0.5, "test_fraction": 0.5}, "no training data"),
        ({"time_column": "clock"}, "no column 'clock'"),
        ({"label_columns": ["x", "y", "phase"]}, "no column of numbers"),
        ({"label_columns": ["phase"], "label_tasks": {"fase": "regression"}}, "mean 'phase'"),
    ],
)
def test_bad_arguments_are_refused(recording, options, message):
    usual = {"path": recording, "label_columns": ["phase"], "window": 5}
    with pytest.raises(InputError, match=message):
        SequenceDataModule(**usual | options).setup("fit")


def test_labels_of_the_wrong_length_are_refused():
    with pytest.raises(InputError, match=r"400 time steps, and its label 'y' has shape \[399\]"):
        SequenceDataModule.from_arrays(NOISE, {"y": np.zeros(399)})


def test_the_ecg_reads_as_numpy_reads_it(real_data):
    path = real_data / "ecg_mitbih_100.csv"
    data = SequenceDataModule(path, ["beat_phase"], window=1, clip=1e9)
    state, expected = data.state_dict(), np.loadtxt(path, delimiter=",", skiprows=1)
    assert (state["features"], data.budget()["time_columns"]) == (["MLII", "V5"], ["time_s"])
    restored = all_inputs(data)[:, :, 0].numpy() * state["scales"] + state["centres"]
    np.testing.assert_allclose(restored, expected[:, 1:3], atol=1e-6)
