import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lightning_atlas.data import TrajectoryDataModule
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.probing.labels import NO_LABEL

LENGTHS = [5, 7, 4, 6]
RNG = np.random.default_rng(0)
VECTORS = [RNG.normal(size=(n, 3)).astype(np.float32) for n in LENGTHS]
IMAGES = [RNG.integers(256, size=(n, 16, 24, 3), dtype=np.uint8) for n in LENGTHS]
REWARDS = [RNG.normal(size=n) for n in LENGTHS]
OPTIONS = {"frame_stack": 2, "image_size": (16, 24), "grey": False}


def d4rl(episodes):
    marks = [np.isin(np.arange(22), rows) for rows in ([4, 15], [11])]
    return {
        "observations": np.concatenate(episodes),
        "rewards": np.concatenate(REWARDS),
        "infos/qpos": np.concatenate(VECTORS),
        "terminals": marks[0],
        "timeouts": marks[1].astype(np.float32),
    }


def everything(data):
    return torch.cat([inputs for inputs, _, _ in data.prediction_batches()])


def assert_same(data, episodes):
    expected = TrajectoryDataModule.from_episodes(episodes, **OPTIONS)
    assert everything(data).equal(everything(expected))


@settings(max_examples=20, deadline=None)
@given(st.lists(st.integers(4, 9), min_size=3, max_size=8), st.integers(1, 4), st.integers(1, 3))
def test_no_stack_or_pair_crosses_an_episode(lengths, stack, lag):
    """A frame's brightness is ten times its episode, plus its step."""
    episodes = [
        np.full((n, 16, 16), 10 * i + np.arange(n)[:, None, None]) for i, n in enumerate(lengths)
    ]
    data = TrajectoryDataModule.from_episodes(episodes, frame_stack=stack, lag=lag, image_size=2)

    def stacked(episode, step):
        return [10 * episode + max(step - back, 0) for back in reversed(range(stack))]

    found = [
        pair
        for split in ("train", "val", "test")
        for batch in data.pair_batches(split, 1000)
        for pair in zip(*(view[:, :, 0, 0].tolist() for view in batch), strict=True)
    ]
    steps = [(i, t) for i, n in enumerate(lengths) for t in range(n - lag)]
    assert sorted(found) == [(stacked(i, t), stacked(i, t + lag)) for i, t in steps]


@pytest.mark.parametrize("episodes", [VECTORS, IMAGES])
@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_terminals_and_timeouts_end_episodes(tmp_path, episodes, suffix):
    path = tmp_path / f"data{suffix}"
    if suffix == ".npz":
        np.savez(path, **d4rl(episodes))
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(d4rl(episodes) | {"metadata/algorithm": "SAC"})
    data = TrajectoryDataModule(path=path, labels=["reward", "qpos"], **OPTIONS)
    assert_same(data, episodes)
    assert [v.name for v in data.label_variables()] == ["reward", "qpos_0", "qpos_1", "qpos_2"]
    assert np.array_equal(data.labelled_batches("test")[0][1], np.c_[REWARDS[3], VECTORS[3]])
    assert data.label_episodes("test") == [3] * len(REWARDS[3])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_data_set_by_folder_or_id(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from gymnasium.spaces import Box, Dict
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffers = [
        EpisodeBuffer(
            observations={"camera": images, "joints": vectors},
            actions=vectors[1:, :1],
            rewards=list(rewards[:-1]),
            terminations=[False] * (len(rewards) - 2) + [True],
            truncations=[False] * (len(rewards) - 1),
        )
        for images, vectors, rewards in zip(IMAGES, VECTORS, REWARDS, strict=True)
    ]
    space = Dict(camera=Box(0, 255, (16, 24, 3), np.uint8), joints=Box(-9, 9, (3,)))
    minari.create_dataset_from_buffers(
        "toy/dots-v0", buffers, observation_space=space, action_space=Box(-9, 9, (1,))
    )
    assert_same(TrajectoryDataModule(path="toy/dots-v0", observation="vectors", **OPTIONS), VECTORS)
    data = TrajectoryDataModule(path=tmp_path / "toy/dots-v0", **OPTIONS)
    assert_same(data, IMAGES)
    after = np.r_[np.c_[VECTORS[3][1:, 0], REWARDS[3][:-1]], [[NO_LABEL] * 2]]
    expected = np.c_[VECTORS[3], after]
    assert np.array_equal(data.labelled_batches("test")[0][1], expected)


def write_minari(observations, space):
    minari = pytest.importorskip("minari")
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer

    buffers = [
        EpisodeBuffer(
            observations=own,
            actions=np.zeros((length - 1, 1), np.float32),
            rewards=[0.0] * (length - 1),
            terminations=[False] * (length - 2) + [True],
            truncations=[False] * (length - 1),
        )
        for own, length in zip(observations, LENGTHS, strict=True)
    ]
    minari.create_dataset_from_buffers(
        "toy/own-v0", buffers, observation_space=space, action_space=Box(-9, 9, (1,))
    )
    return minari.load_dataset("toy/own-v0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_raw_vectors_come_as_gymnasium_flattens_a_minari_space(tmp_path, monkeypatch):
    from gymnasium.spaces import Box, Dict, flatten

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = Dict(position=Box(-9, 9, (2,)), goal=Box(-9, 9, (1,)))  # Not in order of name.
    episodes = [{"position": own[:, :2], "goal": own[:, 2:]} for own in VECTORS]
    space = write_minari(episodes, space).observation_space  # Before 0.6, Minari sorts it.
    trained, later = (TrajectoryDataModule(path=path) for path in ("toy/own-v0", "gone.npz"))
    later.load_state_dict(trained.state_dict())
    raw = [flatten(space, {"position": row[:2], "goal": row[2:]}) for row in VECTORS[3]]
    assert later.raw_batches(raw)[0].equal(everything(trained)[-6:])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_folder_above_a_minari_data_set_keeps_its_jpeg_cameras(tmp_path, monkeypatch):
    from gymnasium.spaces import Box, Dict

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = Dict(camera=Box(0, 255, (32, 48, 3), np.uint8), joints=Box(-9, 9, (3,)))
    large = [images.repeat(2, 1).repeat(2, 2) for images in IMAGES]
    write_minari([{"camera": a, "joints": b} for a, b in zip(large, VECTORS, strict=True)], space)
    own, above = (TrajectoryDataModule(path=tmp_path / name) for name in ("toy/own-v0", "toy"))
    assert everything(above).equal(everything(own))


@pytest.mark.parametrize("episodes", [VECTORS, IMAGES])
def test_raw_episodes_are_prepared_as_in_training_without_its_files(episodes):
    trained = TrajectoryDataModule.from_episodes(episodes, **OPTIONS)
    later = TrajectoryDataModule(path="gone.npz", **OPTIONS)
    later.load_state_dict(trained.state_dict())
    assert later.raw_batches(episodes[3])[0].equal(everything(trained)[-6:])
    with pytest.raises(InputError, match="The model takes"):
        later.raw_batches(episodes[3][0])


def test_the_background_is_that_of_the_training_frames_and_goes_with_the_checkpoint():
    episodes, options = [IMAGES[0], IMAGES[3], IMAGES[1]], OPTIONS | {"subtract_background": True}
    data = TrajectoryDataModule.from_episodes(episodes, **options)
    assert data.budget()["train_episodes"] == 1
    ends, middle = np.quantile(episodes[0], [0.0, 1.0], axis=0), np.median(episodes[0], axis=0)
    background = abs(ends - middle).sum((1, 2)).argmin(0).choose(ends)
    assert_same(data, [abs(episode - background).astype(np.uint8) for episode in episodes])

    other = TrajectoryDataModule.from_episodes(episodes[::-1], **options)
    other.load_state_dict(data.state_dict())
    assert other.raw_batches(episodes[0])[0].equal(everything(data)[: len(episodes[0])])


def test_what_is_lighter_than_the_background_differs_from_what_is_darker_however_rare():
    episodes = np.full((5, 200, 16, 16), 128, np.uint8)
    episodes[:, 0, 0, 0], episodes[:, 1, 0, 0] = 78, 178
    episodes[:, 4, 0, 0] += np.arange(5, dtype=np.uint8)  # Copies would share a split.
    data = TrajectoryDataModule.from_episodes(episodes, image_size=16, subtract_background=True)
    assert everything(data)[:3, 0, 0, 0].tolist() == [0, 100, 50]
    assert not everything(data)[..., 1:].any()


@pytest.mark.parametrize("has_black_frames", [False, True])
def test_a_still_background_is_black_in_every_colour_despite_black_frames(has_black_frames):
    episodes = np.full((5, 40, 16, 16, 3), [30, 160, 30], np.uint8)
    for episode in episodes:
        episode[np.arange(40), RNG.integers(16, size=40)] = [220, 30, 30]
        episode[0] *= not has_black_frames
    options = {"image_size": 16, "grey": False, "subtract_background": True}
    frames = everything(TrajectoryDataModule.from_episodes(episodes, **options))[1:40]
    assert (frames.any(1).sum((1, 2)) == 16).all()


def test_vectors_are_scaled_by_the_training_split_alone():
    shifted = [*VECTORS[:2], VECTORS[2] + 5, VECTORS[3] * 9]
    first, second = (everything(TrajectoryDataModule.from_episodes(e)) for e in (VECTORS, shifted))
    assert first[:12].equal(second[:12])


def test_episodes_that_were_trained_on_stay_out_of_the_test():
    episodes = list(RNG.normal(size=(10, 5, 2)))
    (trained := TrajectoryDataModule.from_episodes(episodes, batch_size=2)).train_dataloader()
    later = TrajectoryDataModule.from_episodes(episodes[::-1])
    later.load_state_dict(trained.state_dict())
    with pytest.warns(AtlasWarning, match="keep the splits"):
        now, before = (data.pair_batches("test", 99)[0].anchor for data in (later, trained))
    assert now.unique(dim=0).equal(before.unique(dim=0))


def test_an_empty_label_leaves_the_frame_to_the_others():
    rewards = [np.where(np.arange(len(r)) == 2, np.nan, r) for r in REWARDS]
    data = TrajectoryDataModule.from_episodes(VECTORS, {"reward": rewards, "other": REWARDS})
    expected = np.c_[np.nan_to_num(rewards[3], nan=NO_LABEL), REWARDS[3]]
    assert np.array_equal(data.labelled_batches("test")[0][1], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": None}, "observation_key"),
        ({"next_observations": np.zeros((22, 3))}, "next_observations"),
        ({"terminals": np.zeros(9)}, "terminals .* 22 observations"),
        ({"rewards": np.zeros(21)}, "reward has 21 values"),
        ({"rewards": np.array([{}] * 22)}, "Cannot read .*pickle"),
        ({"observations": np.full((22, 3), np.nan)}, "NaN"),
        ({"observations": np.zeros((22, 3, 32, 32))}, "channels last"),
        ({"observations": np.full((22, 32, 32), np.nan)}, "NaN"),
        ({"observations": np.full((22, 32, 32), 256)}, "outside 0 to 255"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, change, message):
    arrays = {name: a for name, a in (d4rl(VECTORS) | change).items() if a is not None}
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=message):
        TrajectoryDataModule(path=tmp_path / "bad.npz").setup()


def test_observation_key_takes_the_name_in_the_file(tmp_path):
    arrays = d4rl(VECTORS)
    np.savez(tmp_path / "data.npz", states=arrays.pop("observations"), **arrays)
    data = TrajectoryDataModule(path=tmp_path / "data.npz", observation_key="states", **OPTIONS)
    assert_same(data, VECTORS)


def counting(**marks):
    """Twelve rollouts of 20 steps, whose labels say where each frame is from."""
    rollout, step = np.divmod(np.arange(240), 20)
    observations = np.c_[rollout, step] + RNG.random((240, 2)) / 10
    return {"observations": observations, "rollout": rollout, "step": step} | marks


def held_out(data):
    batches = (data.labelled_batches(split)[0][1] for split in ("train", "val", "test"))
    return [labels[:, 0].unique().tolist() for labels in batches]


STEP = np.arange(240) % 20


@pytest.mark.parametrize(
    ("marks", "pairs"),
    [
        ({"terminals": STEP >= 15}, 19),
        ({"terminals": np.isin(STEP, [8, 9, 17, 18, 19]), "timeouts": STEP == 19}, 18),
        ({"episode_starts": STEP == 0}, 19),
        ({"episode_id": np.arange(240) // 20}, 19),
        ({"timeouts": np.arange(240) % 40 == 39, "next_observations": None}, 19),
    ],
)
def test_each_rollout_is_one_episode_however_it_is_marked(tmp_path, marks, pairs):
    arrays = counting(**marks)
    if "next_observations" in marks:
        following = np.roll(arrays["observations"], -1, 0).astype(np.float32)
        arrays["next_observations"] = np.where(STEP[:, None] == 19, 99, following)
    np.savez(tmp_path / "maze.npz", **arrays)
    data = TrajectoryDataModule(path=tmp_path / "maze.npz", labels="rollout")
    assert held_out(data) == [list(range(8)), [8], [9, 10, 11]]
    assert data.budget()["test_episodes"] == 3
    ((anchor, positive),) = data.pair_batches("train", 999)
    assert len(anchor) == 8 * pairs
    assert (positive[:, 1] > anchor[:, 1]).all()


def test_one_episode_is_split_by_time_and_no_stack_reaches_into_another_split():
    frames = np.arange(200, dtype=np.uint8)[:, None, None].repeat(16, 1).repeat(16, 2)
    data = TrajectoryDataModule.from_episodes([frames], frame_stack=4, image_size=1)
    seen = [torch.cat(data.pair_batches(split, 999)[0]) for split in ("train", "val", "test")]
    assert seen[0].max() < seen[1].min() < seen[1].max() < seen[2].min()
    assert data.budget()["held_out"] == "time"


def test_files_that_look_related_are_refused_until_they_are_grouped(tmp_path):
    for user, take in np.ndindex(4, 2):
        arrays = {"observations": RNG.random((6, 2)), "player": np.full(6, user)}
        np.savez(tmp_path / f"user{user}_take{take}.npz", **arrays)
    with pytest.raises(InputError, match="group_by"):
        TrajectoryDataModule(path=tmp_path).setup()
    for group_by in ("^[^_]+", "player"):
        data = TrajectoryDataModule(path=tmp_path, labels="player", group_by=group_by)
        assert held_out(data) == [[0, 1], [2], [3]]
    data = TrajectoryDataModule(path=tmp_path, labels="player", split_by="episode")
    assert held_out(data) == [[0, 1, 2], [2], [3]]


def test_a_label_groups_episodes_from_python():
    dogs = [np.full(5, number % 3) for number in range(9)]
    data = TrajectoryDataModule.from_episodes(RNG.random((9, 5, 2)), {"dog": dogs}, group_by="dog")
    assert held_out(data) == [[0], [1], [2]]


@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 255), (-1, 1), (0, 3), (0, 4095)])
def test_one_range_from_training_serves_every_frame_and_raw_input(black, white):
    levels = RNG.integers(256, size=(5, 6, 16, 16))
    levels[:, 2] = 1
    episodes = black + levels / 255 * (white - black)
    data = TrajectoryDataModule.from_episodes(episodes, image_size=16)
    assert np.array_equal(everything(data), levels.reshape(30, 1, 16, 16))
    later = TrajectoryDataModule(path="gone.npz")
    later.load_state_dict(data.state_dict())
    assert later.raw_batches(episodes[0, 2:3])[0].equal(everything(data)[2:3])
    with pytest.raises(InputError, match="far outside the range"):
        later.raw_batches(255 * episodes[0])


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_frames_of_0_and_1_are_refused_by_a_model_of_bytes(dtype):
    episodes = RNG.integers(256, size=(5, 6, 16, 16), dtype=np.uint8)
    data = TrajectoryDataModule.from_episodes(episodes, image_size=16)
    data.setup()
    for unambiguous in (episodes[0].astype(dtype), episodes[0] / 255):
        assert np.array_equal(data.raw_batches(unambiguous)[0][:, 0], episodes[0])
    with pytest.raises(InputError, match="white or nearly black"):
        data.raw_batches((episodes[0] % 2).astype(dtype))


def test_hdf5_fill_values_and_sizes_are_taken_as_stated(tmp_path):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "data.h5"
    with h5py.File(path, "w") as file:
        file.update(d4rl(VECTORS))
        file["rewards"][-1] = file["rewards"].attrs["_FillValue"] = -999.0
    rewards = TrajectoryDataModule(path=path).labelled_batches("test")[0][1]
    assert np.array_equal(rewards[:, 0], REWARDS[3][:-1])
    with h5py.File(path, "a") as file:
        file["observations"][3] = file["observations"].attrs["_FillValue"] = -999.0
    with pytest.raises(InputError, match="missing"):
        TrajectoryDataModule(path=path).setup()
    with h5py.File(path, "w") as file:
        file.create_dataset("observations", (10**11, 48, 48), "u1", chunks=(8, 48, 48))
    with pytest.raises(InputError, match="of memory"):
        TrajectoryDataModule(path=path).setup()
    with pytest.raises(InputError, match="image_size=20000"):
        TrajectoryDataModule(path=path, image_size=20_000)


@pytest.mark.parametrize("episodes", [VECTORS, IMAGES])
def test_a_batch_makes_no_tensor_of_a_list_which_would_wait_for_a_gpu(episodes, monkeypatch):
    data = TrajectoryDataModule.from_episodes(episodes, subtract_background=True, batch_size=4)
    loader = data.train_dataloader()
    first = loader.batch(0)
    monkeypatch.setattr(torch, "tensor", None)
    monkeypatch.setattr(torch.Tensor, "new_tensor", None, raising=False)
    assert loader.batch(0).anchor.equal(first.anchor)


@pytest.mark.parametrize(
    ("name", "shape"), [("episode_ids", -1), ("episode_id", (-1, 1)), ("subject", -1), ("csv", -1)]
)
def test_an_episode_ends_where_its_number_or_its_subject_changes(tmp_path, name, shape):
    numbers, arrays = np.arange(4).repeat(LENGTHS), {"observations": np.concatenate(VECTORS)}
    if name == "csv":
        np.savetxt(tmp_path / "a.csv", numbers, "%d", header="episode", comments="")
    else:
        arrays[name] = numbers.reshape(shape)
    np.savez(tmp_path / "a.npz", **arrays, mouse=np.arange(22) % 2)
    assert_same(TrajectoryDataModule(path=tmp_path / "a.npz", **OPTIONS), VECTORS)


@pytest.mark.parametrize("place", ["npz", "attribute", "dataset"])
def test_a_subject_that_a_file_states_once_is_held_out_whole(tmp_path, place):
    for number in range(9):
        observations, subject = RNG.random((6, 2)), "abc"[number % 3]
        if place == "npz":
            np.savez(tmp_path / f"{number}.npz", observations=observations, subject=subject)
            continue
        with pytest.importorskip("h5py").File(tmp_path / f"{number}.h5", "w") as file:
            file["observations"] = observations
            (file.attrs if place == "attribute" else file)["subject"] = subject
    budget = TrajectoryDataModule(path=tmp_path).budget()
    assert (budget["held_out"], budget["test_groups"]) == ("people", ["c"])


def test_masked_observations_are_refused():
    with pytest.raises(InputError, match="missing"):
        TrajectoryDataModule.from_episodes([np.ma.masked_greater(own, 1) for own in VECTORS])


def test_steps_that_float32_would_merge_are_refused_but_not_large_or_resting_values():
    with pytest.raises(InputError, match=r"near 5[12]\d{5} changes by only .* Subtract one"):
        TrajectoryDataModule.from_episodes([5.2e6 + own.astype(float) / 10 for own in VECTORS])
    for sizes in ([1e7, 1, 1], [0, 1, 1], [1, 1e-9, 1]):
        episodes = [RNG.normal(size=(9, 3)) * sizes + [0.1, 0.4, 0] for _ in range(4)]
        assert len(everything(TrajectoryDataModule.from_episodes(episodes))) == 36
    constant = [np.c_[RNG.normal(size=9), np.full(9, 5200000.1)] for _ in range(4)]
    assert len(everything(TrajectoryDataModule.from_episodes(constant))) == 36


@pytest.mark.parametrize("steps", [[0.05, 1e4, 1e4, 1e4], [1e-9] * 4])
def test_a_large_value_may_rest_in_one_episode_or_up_to_its_own_rounding(steps):
    episodes = [RNG.normal(size=(9, 2)) * [step, 1] + [1e6, 0] for step in steps]
    assert len(everything(TrajectoryDataModule.from_episodes(episodes))) == 36


def test_a_link_to_nothing_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **d4rl(VECTORS))
    (tmp_path / "b.npz").symlink_to(tmp_path / "gone")
    with pytest.raises(InputError, match=r"Cannot open .*b\.npz"):
        TrajectoryDataModule(path=tmp_path).setup()


def test_grey_frames_are_pillows_to_the_last_bit():
    episodes = list(np.random.default_rng(1).integers(256, size=(4, 9, 64, 64, 3), dtype=np.uint8))
    data = TrajectoryDataModule.from_episodes(episodes, frame_stack=1, image_size=64, grey=True)
    expected = [Image.fromarray(frame).convert("L") for frame in np.concatenate(episodes)]
    np.testing.assert_array_equal(everything(data)[:, 0], np.stack(expected))


def test_the_levels_of_a_value_that_mostly_rests_stay_apart_unless_the_state_is_older():
    loads = np.tile([*[0] * 16, -10, 10, 20, 1e38], (5, 1))[..., None]
    data = TrajectoryDataModule.from_episodes(loads + 0.05 * RNG.normal(size=loads.shape))
    levels = everything(data)[16:20, 0]
    assert levels[0] < -20
    assert 20 < levels[1] < levels[2] - 0.5 < levels[3] < 120
    older = TrajectoryDataModule(path="gone.npz")
    older.load_state_dict({k: v for k, v in data.state_dict().items() if k != "clip"})
    assert older.raw_batches(loads[0])[0][16:, 0].tolist() == [-20, 20, 20, 20]


@pytest.mark.parametrize(("black", "white"), [(22, 22.4), (0.502, 0.504)])
def test_a_narrow_band_of_floats_within_a_usual_range_keeps_its_levels(black, white):
    levels = np.random.default_rng(0).integers(256, size=(5, 6, 16, 16))
    data = TrajectoryDataModule.from_episodes(black + levels / 255 * (white - black), image_size=16)
    assert np.array_equal(everything(data), levels.reshape(30, 1, 16, 16))


def test_episode_terminals_end_episodes(tmp_path):
    flags = np.arange(100) % 10 == 9
    np.savez(tmp_path / "a.npz", obs=np.arange(100.0)[:, None], episode_terminals=flags)
    assert list(TrajectoryDataModule(path=tmp_path / "a.npz").source.lengths) == [10] * 10


def test_a_flag_for_each_episode_is_not_one_for_each_step(tmp_path):
    flags = {"terminals": np.arange(100) % 10 == 9, "episode_truncated": np.zeros(10, bool)}
    np.savez(tmp_path / "a.npz", obs=np.arange(100.0)[:, None], **flags)
    assert list(TrajectoryDataModule(path=tmp_path / "a.npz").source.lengths) == [10] * 10
