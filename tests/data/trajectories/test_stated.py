"""What stored episodes state about their ends, their subjects and their pixels."""

import h5py
import numpy as np
import pandas as pd
import pytest
import torch

from lightning_atlas.data import TrajectoryDataModule
from lightning_atlas.errors import InputError
from lightning_atlas.probing.labels import refuse_unlabelled_marks

STEP = np.arange(200)
EPISODE, IS_FIRST, IS_LAST = STEP // 20, STEP % 20 == 0, STEP % 20 == 19
VECTORS = np.random.default_rng(0).normal(size=(200, 3))
FRAMES = np.random.default_rng(0).integers(100, 600, size=(200, 16, 16), dtype=np.uint16)


@pytest.fixture
def stored(tmp_path):
    def open_with(observations=VECTORS, table=None, **arrays):
        np.savez(tmp_path / "a.npz", observations=observations, **arrays)
        if table:
            pd.DataFrame({"frame": STEP} | table).to_csv(tmp_path / "a.csv", index=False)
        data = TrajectoryDataModule(path=tmp_path / "a.npz")
        data.setup("fit")
        return data

    return open_with


@pytest.mark.parametrize(
    "arrays",
    [
        {"terminal": IS_LAST},
        {"terminateds": IS_LAST},
        {"is_done": IS_LAST},
        {"Done": IS_LAST},
        {"next.done": IS_LAST},
        {"dones_float": IS_LAST * 1.0},
        {"first": IS_FIRST},
        {"eps_id": EPISODE},
        {"traj_lengths": np.full(10, 20)},
        {"episode_ends": np.arange(20, 201, 20)},
        {"timeout": IS_LAST},
        {"episode_start": IS_FIRST},
        {"step_type": np.where(IS_FIRST, 0, 1 + IS_LAST)},
        {"trial": EPISODE},
        {"traj_id": EPISODE},
        {"step": STEP % 20},
        {"timesteps": 4 * (STEP[:, None] % 20)},
        {"timestamp": 0.05 * STEP + 60 * EPISODE},
        {"timestamp": 0.05 * (STEP % 20)},
        {"timestamps": 0.05 * STEP + 60 * EPISODE},
        {"infos/episode_id": EPISODE},
        {"infos/terminated": IS_LAST, "infos/timeout": 0.5 * STEP},
        {"table": {"done": IS_LAST}},
        {"table": {"time_s": 0.05 * STEP + 60 * EPISODE}},
    ],
)
def test_each_way_to_mark_an_end_cuts_there(stored, arrays):
    assert stored(**arrays).source.lengths.tolist() == [20] * 10


def test_a_gap_in_time_is_a_break_within_its_episode_and_jitter_is_none(stored):
    times = 0.05 * (STEP % 20 + 3 * (STEP >= 25) * (STEP < 40) + 0.1 * VECTORS[:, 0].clip(-2, 2))
    source = stored(terminals=IS_LAST, timestamp=times, trajectory=VECTORS[:, 1]).source
    assert source.lengths.tolist() == [20, 5, 15, *[20] * 8]
    assert source.units["name"].nunique() == 10


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"timestamp": VECTORS[:, 0]}, "often steps back"),
        ({"episode_ends": np.arange(19, 200, 20)}, "true or false for each"),
        ({"observations": FRAMES[:10], "rewards": np.ones((10, 16))}, "episodes of 16 steps"),
        ({"observations": VECTORS.reshape(10, 20, 3)}, "episodes of 20 steps"),
        ({"observations": VECTORS.reshape(20, 10, 3), "actions": np.ones((20, 10, 2))}, "of 10"),
        ({"observations": np.stack([FRAMES, FRAMES] * 2, axis=3)}, "single frames, not stacks"),
    ],
)
def test_what_would_be_misread_is_refused(stored, arrays, message):
    with pytest.raises(InputError, match=message):
        stored(**arrays)


@pytest.mark.parametrize(
    "arrays",
    [
        {"subject": EPISODE[:, None] % 4},
        {"subject": np.arange(10) % 4},
        {"table": {"subject": np.where(IS_FIRST, EPISODE % 4, np.nan)}},
    ],
)
def test_a_subject_is_held_out_however_it_is_noted(stored, arrays):
    data = stored(terminals=IS_LAST, **arrays)
    trained, tested = ({*(data.blocks(split)["unit"] % 4)} for split in ("train", "test"))
    assert data.budget()["held_out"] == "people"
    assert tested
    assert not trained & tested


@pytest.mark.parametrize("value", [65535, -9999])
def test_one_wild_pixel_does_not_flatten_all_frames_in_silence(stored, value):
    frames = FRAMES.astype(np.float32)
    assert stored(frames).preparation["range"] == [100, 599]
    frames[5, 3, 3] = value
    with pytest.raises(InputError, match="under 16 levels"):
        next(iter(stored(frames).train_dataloader()))


def test_a_small_table_at_each_step_is_one_observation(stored):
    assert stored(VECTORS.reshape(100, 2, 3)).source.lengths.tolist() == [100]


def test_a_reward_of_minus_one_is_real_and_so_is_a_signed_action(stored):
    def check(**arrays):
        data = stored(terminals=IS_LAST, **arrays)
        labels = {"train": torch.cat([own for _, own in data.labelled_batches("train")])}
        refuse_unlabelled_marks(labels, data.label_variables(), None)

    check(rewards=np.where(IS_LAST, 10, -1), actions=STEP % 3 - 1)
    with pytest.raises(InputError, match="-1 of action"):
        check(actions=np.where(IS_LAST, -1, STEP % 4))


def test_dropped_frames_leave_one_episode_that_is_split_by_time(stored):
    data = stored(timestamp=(STEP + (STEP >= 8) + (STEP >= 190)) / 30)
    assert data.source.lengths.tolist() == [8, 182, 10]
    assert data.budget()["held_out"] == "time"
    assert data.blocks("train")["stop"].max() > 120


def test_pauses_end_episodes_where_each_stretch_has_its_subject(stored):
    data = stored(timestamp=STEP / 30 + 60 * EPISODE, subject=np.arange(10) // 2)
    assert data.budget()["test_groups"] == ["4"]


def test_a_demonstration_without_actions_is_an_episode_too(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        file["data/stats/obs/position"] = VECTORS[:2]
        for number in range(10):
            file[f"data/demo_{number}/obs/position"] = VECTORS[20 * number : 20 * (number + 1)]
            if number < 4:
                file[f"data/demo_{number}/actions"] = VECTORS[:20, :2]
    assert TrajectoryDataModule(path=path).source.lengths.tolist() == [20] * 10


def test_each_demonstration_of_a_robomimic_file_is_an_episode(tmp_path):
    with h5py.File(path := tmp_path / "a.hdf5", "w") as file:
        for number in range(12):
            demo = file.create_group(f"data/demo_{number}")
            demo["obs/position"] = VECTORS[16 * number : 16 * (number + 1)]
            demo["obs/camera"], demo["actions"] = FRAMES[:16], VECTORS[:16, :2] + number
            demo.attrs["subject"] = f"operator{number % 4}"
        file["mask/train"] = [b"demo_0"]
    data = TrajectoryDataModule(path=path, observation_key="obs/position")
    assert data.source.lengths.tolist() == [16] * 12
    np.testing.assert_allclose(data.source.read(np.arange(192)), VECTORS[:192], rtol=1e-6)
    assert [variable.name for variable in data.label_variables()] == ["action_0", "action_1"]
    assert data.budget()["test_groups"] == ["operator3"]
    with pytest.raises(InputError, match="named 'data', and has"):
        TrajectoryDataModule(path=path, observation_key="data").setup("fit")


@pytest.mark.parametrize("key", ["data/obs", "data/obs/position", "data/state"])
def test_what_lies_beside_nested_observations_describes_them(tmp_path, key):
    name = key if key == "data/state" else "data/obs/position"
    arrays = {name: VECTORS, "data/terminals": IS_LAST, "data/actions": STEP % 3}
    np.savez(path := tmp_path / "a.npz", **arrays)
    data = TrajectoryDataModule(path=path, observation_key=key)
    assert data.source.lengths.tolist() == [20] * 10
    assert [variable.name for variable in data.label_variables()] == ["action"]


def test_observations_of_other_parts_are_refused(tmp_path):
    for name in ("velocity", "acceleration"):
        np.savez(tmp_path / f"{name}.npz", **{"obs/position": VECTORS, f"obs/{name}": -VECTORS})
    trained = TrajectoryDataModule(path=tmp_path / "velocity.npz").state_dict()
    (other := TrajectoryDataModule(path=tmp_path / "acceleration.npz")).load_state_dict(trained)
    for data in (other, TrajectoryDataModule(path=tmp_path)):
        with pytest.raises(InputError, match=r"different parts.*acceleration.*velocity"):
            data.setup("test")


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ([["walk", "groom"], [""], ["walk"]], ("groom", "walk")),
        ([["1", "2"], ["1", ""], ["2", "x"]], ("1", "2", "x")),
    ],
)
def test_files_whose_tables_differ_in_type_share_their_classes(tmp_path, cells, classes):
    for number, own in enumerate(cells):
        np.savez(tmp_path / f"{number}.npz", observations=VECTORS + number)
        table = pd.DataFrame({"frame": STEP, "kind": np.resize(own, 200)})
        table.to_csv(tmp_path / f"{number}.csv", index=False)
    assert TrajectoryDataModule(path=tmp_path).label_variables()[0].classes == classes


@pytest.mark.parametrize("name", ["infos/subgoal/done", "other_agent/done", "infos/animal"])
def test_the_flags_of_other_things_end_nothing(stored, name):
    assert stored(terminals=IS_LAST, **{name: STEP % 7 == 0}).source.lengths.tolist() == [20] * 10


def test_an_array_that_adds_up_by_chance_ends_nothing(stored):
    assert stored(resolution=np.array([100, 100])).source.lengths.tolist() == [200]


def test_the_index_of_a_table_numbers_the_frames(stored, tmp_path):
    table = pd.DataFrame({"speed": VECTORS[:, 0]})
    table.to_csv(tmp_path / "a.csv")
    assert [variable.name for variable in stored().label_variables()] == ["speed"]
    table.sort_values("speed").to_csv(tmp_path / "a.csv")
    with pytest.raises(InputError, match="a row for each frame, in the order"):
        stored()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("index", STEP),
        ("Frame #", STEP + 1),
        ("time_s", (STEP / 30).round(3)),
        ("time", np.random.default_rng(0).uniform(0.7, 1.2, 200).cumsum()),
        ("timestamp", pd.date_range("2020-01-01", periods=200, freq="40ms")),
        ("file", [f"cam1_{step}.png" for step in STEP]),
    ],
)
def test_a_table_that_was_sorted_by_its_label_is_refused(stored, tmp_path, name, values):
    table = pd.DataFrame({name: values, "act": np.array(["rest", "groom"])[EPISODE % 2]})
    table.to_csv(tmp_path / "a.csv", index=False)
    assert "act" in [variable.name for variable in stored().label_variables()]
    table.sort_values("act", kind="stable").to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match=f"in the order of {name}"):
        stored()


@pytest.mark.parametrize(
    "values", [200 - STEP, STEP % 20, 0.1 * STEP % 6.283, VECTORS[:, 0], STEP % 2 == 0]
)
def test_a_label_need_not_rise(stored, tmp_path, values):
    pd.DataFrame({"level": values}).to_csv(tmp_path / "a.csv", index=False)
    assert [variable.name for variable in stored().label_variables()] == ["level"]


@pytest.mark.parametrize("length", [20, 100])
def test_a_jittering_clock_may_start_again(stored, tmp_path, length):
    ticks = np.random.default_rng(0).uniform(0.7, 1.2, (200 // length, length))
    pd.DataFrame({"time": ticks.cumsum(1).ravel()}).to_csv(tmp_path / "a.csv", index=False)
    assert set(stored().source.lengths) == {length}


def test_numbered_frames_may_have_a_label_that_looks_like_a_shuffled_count(stored):
    assert stored(table={"angle": 7 * STEP % 200}).label_variables()[0].name == "angle"


def test_a_table_that_lists_the_files_groups_them(tmp_path):
    for n in range(10):
        np.savez(tmp_path / f"{n}.npz", observations=VECTORS[n == EPISODE])
    listing = {"file": [f"{n}.npz" for n in range(10)], "animal": list("abcde") * 2}
    pd.DataFrame(listing).to_csv(tmp_path / "listing.csv", index=False)
    data = TrajectoryDataModule(path=tmp_path / "*.npz")
    data.setup("fit")
    first, second = data.source.units["name"][data.blocks("test")["unit"]]
    assert abs(int(first[0]) - int(second[0])) == 5


def test_first_may_name_something_else(stored):
    assert len(stored(terminals=IS_LAST, first=VECTORS[0]).source.lengths) == 10
    assert len(stored(terminals=IS_LAST, table={"first": STEP % 2}).source.lengths) == 10


def test_the_index_of_a_table_may_skip_numbers(stored, tmp_path):
    pd.DataFrame({"speed": VECTORS[:, 0]}, 2 * STEP).to_csv(tmp_path / "a.csv")
    assert [variable.name for variable in stored().label_variables()] == ["speed"]


@pytest.mark.parametrize("is_marked", [IS_FIRST, IS_LAST])
@pytest.mark.parametrize("name", ["not_done", "masks", "reset", "infos/resets"])
def test_a_flag_on_either_side_of_a_reset_is_a_break(stored, name, is_marked):
    flags = is_marked if "reset" in name else 1.0 - is_marked
    data = stored(np.c_[STEP, VECTORS], **{name: flags})
    assert data.budget()["held_out"] == "time"  # The flag may mean something else.
    assert set(range(20, 200, 20)) <= set(data.source.lengths.cumsum())


def test_masks_cut_nothing_beside_other_flags_or_if_they_are_no_flags(stored):
    assert stored(terminals=IS_LAST, masks=STEP % 7 > 0).source.lengths.tolist() == [20] * 10
    for masks in (VECTORS > 0, VECTORS[:, 0], np.ones(200)):
        assert stored(masks=masks).source.lengths.tolist() == [200]


def test_an_hdf5_enum_names_the_classes_and_can_still_be_a_flag(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["observations"] = VECTORS
        file["actions"] = (STEP % 2 * 5).astype(h5py.enum_dtype({"right": 0, "left": 5}))
        file["done"] = IS_LAST.astype(h5py.enum_dtype({"no": 0, "yes": 1}))
    data = TrajectoryDataModule(path=tmp_path / "a.h5")
    assert data.label_variables()[0].classes == ("left", "right")
    assert data.label_table.values[:2, 0].tolist() == [1, 0]
    assert data.source.lengths.tolist() == [20] * 10


@pytest.mark.parametrize("flags", [{"not_done": STEP < 199}, {"reset": STEP == 0}])
def test_a_flag_at_the_edge_of_a_file_starts_no_episode_of_one_row(tmp_path, flags):
    for number in range(3):
        np.savez(tmp_path / f"{number}.npz", observations=VECTORS + number, **flags)
    data = TrajectoryDataModule(path=tmp_path, batch_size=8)
    data.setup("fit")
    assert data.source.lengths.tolist() == [200] * 3
