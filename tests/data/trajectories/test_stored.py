import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_atlas.data import TrajectoryDataModule
from lightning_atlas.errors import AtlasWarning, InputError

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
    expected = np.c_[VECTORS[3][:-1], VECTORS[3][1:, 0], REWARDS[3][:-1]]
    assert np.array_equal(data.labelled_batches("test")[0][1], expected)


def test_a_folder_of_videos_in_natural_order(tmp_path):
    av = pytest.importorskip("av")
    for number, episode in enumerate(IMAGES, 8):
        with av.open(tmp_path / f"take{number}.avi", "w") as video:
            stream = video.add_stream("png", width=24, height=16, pix_fmt="rgb24")
            for frame in [*map(av.VideoFrame.from_ndarray, episode), None]:
                video.mux(stream.encode(frame))
    (tmp_path / "notes.txt").touch()
    with pytest.warns(AtlasWarning, match="notes.txt"):
        assert_same(TrajectoryDataModule(path=tmp_path, **OPTIONS), IMAGES)
    (tmp_path / "notes.txt").rename(tmp_path / "cut.mp4")
    with pytest.raises(InputError, match=r"Cannot read .*cut\.mp4"):
        TrajectoryDataModule(path=tmp_path).setup()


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
    background = np.median(episodes[0], axis=0)
    assert_same(data, [abs(episode - background).astype(np.uint8) for episode in episodes])

    other = TrajectoryDataModule.from_episodes(episodes[::-1], **options)
    other.load_state_dict(data.state_dict())
    assert other.raw_batches(episodes[0])[0].equal(everything(data)[: len(episodes[0])])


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


def test_a_gap_in_a_label_gets_a_warning():
    rewards = [np.where(np.arange(len(r)) == 2, np.nan, r) for r in REWARDS]
    with pytest.warns(AtlasWarning, match=r"no finite value of reward \(4\)"):
        TrajectoryDataModule.from_episodes(VECTORS, {"reward": rewards}).setup()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": None}, "observation_key"),
        ({"terminals": None, "timeouts": None}, "1 episode.*terminals"),
        ({"terminals": np.zeros(9)}, "terminals .* 22 observations"),
        ({"rewards": np.zeros(21)}, "reward has 21 values"),
        ({"rewards": np.array([{}] * 22)}, "pickles are not loaded"),
        ({"observations": np.full((22, 3), np.nan)}, "NaN"),
        ({"observations": np.zeros((22, 3, 32, 32))}, "channels last"),
        ({"observations": -np.ones((22, 32, 32))}, "from 0 to 255"),
        ({"observations": np.full((22, 32, 32), 1.05)}, "Clip them to 1"),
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


def test_predict_scales_vectors_as_fit_does(monkeypatch):
    fitted = everything(TrajectoryDataModule.from_episodes(VECTORS))
    monkeypatch.setattr(TrajectoryDataModule, "_trainer_fn", lambda _: "predict")
    assert everything(TrajectoryDataModule.from_episodes(VECTORS)).equal(fitted)
