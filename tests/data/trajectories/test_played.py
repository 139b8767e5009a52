import os
import sys
from ctypes.util import find_library
from dataclasses import replace
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from lightning_atlas.data import AtariARIDataModule, TrajectoryDataModule
from lightning_atlas.data.episodes.collection import Collection
from lightning_atlas.errors import AtlasError, AtlasWarning, InputError
from lightning_atlas.probing.labels import NO_LABEL

WEIGHTS = {"torque": 0.0}


class Counter(gymnasium.Env):
    """Observes its episode's random name and its step. An episode has six frames."""

    observation_space = gymnasium.spaces.Box(0, 1e6, (2,))
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, names=10**6):
        self.names = names

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now = np.array([self.np_random.integers(self.names), 0], np.float32)
        return self.now, {}

    def step(self, action):
        self.now = self.now + np.float32([0, 1])
        info = {"half": self.now[1] / 2, "side": "LR"[int(self.now[1]) % 2], "fixed": 1}
        return self.now, 10 * self.now[1] + action + 0.5, self.now[1] == 5, False, info


@pytest.fixture
def make(tmp_path):
    defaults = {"observation": "vectors", "steps": 96, "num_workers": 0, "batch_size": 4}
    return partial(TrajectoryDataModule, data_dir=tmp_path, **defaults)


def labels(data, split="train"):
    table = torch.cat([rows for _, rows in data.labelled_batches(split)])
    return {v.name: column for v, column in zip(data.label_variables(), table.T, strict=True)}


def test_pendulums_pixels_show_the_labelled_angle(make):
    data = make("Pendulum-v1", observation=None, steps=32, grey=False, frame_stack=2)
    frames, state = data.labelled_batches("train")[0]
    assert list(labels(data)) == ["cos_angle", "sin_angle", "velocity"]
    red = (frames[:, 3].float() - frames[:, 4]).clamp(min=0)  # The arrow is black.
    place = torch.arange(64) - 31.5
    angle = torch.atan2(-(red * place).sum((1, 2)), -(red * place[:, None]).sum((1, 2)))
    torch.testing.assert_close(angle.cos(), state[:, 0].float(), atol=0.1, rtol=0)
    torch.testing.assert_close(angle.sin(), state[:, 1].float(), atol=0.1, rtol=0)
    assert "SDL_VIDEODRIVER" not in os.environ


def test_resizing_takes_the_mean_of_each_area():
    image = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    means = image.reshape(10, 4, 12, 5, 3).mean((1, 3)).transpose(2, 0, 1)
    for given in (image, image / 255, image.astype(float), image.astype(int)):
        data = TrajectoryDataModule.from_episodes([[given] * 40], image_size=(10, 12), grey=False)
        assert np.abs(data.prediction_batches()[0][0][0].numpy() - means).max() <= 1


def test_labels_belong_to_their_frames(make, capsys):
    data = make(Counter, labels=["state", "rewards", "action", "half", "info/side", "fixed"])
    with pytest.warns(AtlasWarning, match="never change.*fixed"):
        data.setup("fit")
    printed = capsys.readouterr().out
    assert "constant, so not probed: fixed" in printed
    assert "side (2 classes)" in printed
    assert "no half in 16 rows" in printed
    found = labels(data)
    assert found["state_1"].tolist() == [0, 1, 2, 3, 4, 5] * 11
    assert (found["half"] == NO_LABEL).equal(found["state_1"] == 0)
    assert (found["action"] == NO_LABEL).equal(found["state_1"] == 5)
    found = {name: values.view(11, 6)[:, 1:5] for name, values in found.items()}
    assert found["reward"].equal(10 * (found["state_1"] + 1) + found["action"] + 0.5)
    assert found["half"].equal(found["state_1"] / 2)
    assert found["side"].equal(found["state_1"] % 2)
    variables = {v.name: v for v in data.label_variables()}
    assert (variables["half"].task, variables["side"].classes) == ("regression", ("L", "R"))
    with pytest.raises(InputError, match="Did you mean 'info/half'"):
        make(Counter, labels="info/halve").label_variables()


def test_workers_play_the_same_frames_and_the_cache_is_used_again(make, tmp_path, monkeypatch):
    here, there = make("CartPole-v1"), make("CartPole-v1", num_workers=1, data_dir=tmp_path / "w")
    assert here.labelled_batches("val")[0][0].equal(there.labelled_batches("val")[0][0])
    heavy = [labels(make("Pendulum-v1", env_kwargs={"g": g}))["velocity"] for g in (1, 9)]
    assert not heavy[0].equal(heavy[1])
    monkeypatch.setattr(Collection, "_play", None)
    assert list(labels(make("CartPole-v1", labels="action", batch_size=2))) == ["action"]


def weighted(observation):
    return torch.tensor([WEIGHTS["torque"] + np.random.random() / 10])  # noqa: NPY002


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_changed_policy_never_gets_the_old_frames(make, monkeypatch, num_workers):
    for torque in (1.0, -1.0):
        monkeypatch.setitem(WEIGHTS, "torque", torque)
        policy = weighted if num_workers == 0 else lambda _: WEIGHTS["torque"] + np.random.rand()  # noqa: NPY002
        data = make("Pendulum-v1", policy=policy, labels="action", num_workers=num_workers)
        assert (labels(data)["action"].floor() == torque).all()


def test_a_named_policy_is_cached_under_its_name(make):
    def actions(policy, name):
        return labels(make("Pendulum-v1", policy=policy, cache_name=name, labels="action"))[
            "action"
        ]

    first = actions(weighted, "a/b")
    assert actions(lambda _: 1 / 0, "a/b").equal(first)
    assert actions(lambda o: o[:1], "a_b").ne(first).any()


WRAPPED = """
import gymnasium
from tests.data.trajectories.test_played import Counter

class Scaled(gymnasium.ObservationWrapper):
    def observation(self, values):
        return {} * values

def make():
    return Scaled(Counter())
"""


@pytest.mark.parametrize("by_factory", [True, False])
def test_an_edited_wrapper_gives_new_frames_and_other_data(make, tmp_path, monkeypatch, by_factory):
    wrappers = (gymnasium.envs.registration.WrapperSpec("Scaled", "mine:Scaled", {}),)
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", "mine:make")
    spec = spec if by_factory else replace(spec, entry_point=Counter, additional_wrappers=wrappers)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    fingerprints = []
    for scale, seed in ((1, 0), (1, 1), (0.5, 0)):
        (file := tmp_path / "mine.py").write_text(WRAPPED.format(scale))
        module = module_from_spec(found := spec_from_file_location("mine", file))
        monkeypatch.setitem(sys.modules, "mine", module)
        found.loader.exec_module(module)
        data = make(spec.id, seed=seed)
        assert data.source.read(np.array([1]))[0, 1] == scale
        fingerprints.append(data.budget()["fingerprint"])
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_code_that_was_edited_and_not_reloaded_stays_out_of_the_cache(make, tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", "mine:make")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for scale, is_reloaded, played in ((1, True, 1), (0.5, False, 1), (0.5, True, 0.5)):
        (file := tmp_path / "mine.py").write_text(WRAPPED.format(scale))
        if is_reloaded:
            module = module_from_spec(found := spec_from_file_location("mine", file))
            monkeypatch.setitem(sys.modules, "mine", module)
            found.loader.exec_module(module)
        assert make(spec.id).source.read(np.array([1]))[0, 1] == played


def test_a_named_cache_follows_the_environments_arguments(make):
    for names in (10**6, 5):
        data = make(Counter, env_kwargs={"names": names}, cache_name="v1")
        assert names / 10 < data.source.read(np.arange(96))[:, 0].max() < names


@pytest.mark.parametrize("given", [lambda n: Path(str(n)), lambda n: np.full(5000, n)])
def test_a_named_cache_follows_paths_and_large_arrays(make, given):
    def counter(names):
        return Counter(int(names.name if isinstance(names, Path) else names[0]))

    for names in (10**6, 5):
        data = make(counter, env_kwargs={"names": given(names)}, cache_name="v1")
        assert names / 10 < data.source.read(np.arange(96))[:, 0].max() < names


def test_copies_of_a_policys_generator_do_not_repeat_its_actions(make):
    rng = np.random.default_rng(0)
    data = make("Pendulum-v1", policy=lambda _: rng.random(1), labels="action", num_workers=1)
    actions = labels(data)["action"]
    assert len(actions.unique()) == len(actions)


def test_copies_of_an_episode_share_a_split(make):
    data = make(partial(Counter, names=6), labels="state", steps=192)
    names = [labels(data, split)["state_0"].unique() for split in ("train", "val", "test")]
    assert sorted(torch.cat(names).tolist()) == list(range(6))


class Fading(Counter):
    """Shows floats of `10 * step + 1`, so its first frame is nearly black."""

    def __init__(self, white):
        super().__init__()
        self.observation_space = gymnasium.spaces.Box(0, white, (16, 16))

    def reset(self, **options):
        return np.ones((16, 16), np.float32), super().reset(**options)[1]

    def step(self, action):
        now, *rest = super().step(action)
        return np.full((16, 16), 10 * now[1] + 1), *rest


def test_float_pixels_have_the_range_that_their_space_states(make):
    def first_episode(white):
        data = make(partial(Fading, white), observation="pixels")
        data.setup("predict")
        return data.prediction_batches()[0][0][:6, 0, 0, 0].tolist()

    assert first_episode(255) == [1, 11, 21, 31, 41, 51]
    assert first_episode(51) == [5, 55, 105, 155, 205, 255]
    with pytest.raises(InputError, match="observation_space's bounds"):
        first_episode(np.inf)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Pendulm-v1"}, "Did you mean: `Pendulum`"),
        ({"env": "Pendulum-v1", "env_kwargs": {"gravity": 1}}, "env_kwargs"),
        ({"env": "Pendulum-v1", "path": "a.npz"}, "not both"),
        ({}, "--data.env"),
        ({"env": Counter()}, "every worker needs its own"),
        ({"env": Counter, "observation": "pixels"}, "gives no pixels"),
        ({"env": Counter, "lag": 6}, "Lower lag"),
        ({"env": Counter, "policy": "no.such"}, "cannot be imported"),
        ({"env": Counter, "policy": lambda _: (1, None), "num_workers": 1}, "from 0 to 2"),
        ({"env": Counter, "policy": lambda _: 1 / 0, "num_workers": 1}, "ZeroDivisionError"),
    ],
)
def test_bad_input_names_its_cause(make, options, message):
    with pytest.raises(AtlasError, match=message):
        make(**options).setup("fit")


@pytest.mark.skipif(not find_library("OSMesa"), reason="needs OSMesa")
def test_mujoco_renders_without_a_display(make, monkeypatch):
    pytest.importorskip("mujoco")
    pytest.importorskip("imageio")
    monkeypatch.delenv("DISPLAY", raising=False)
    small = {"width": 64, "height": 64}
    data = make("Reacher-v5", observation=None, steps=16, env_kwargs=small, num_workers=1)
    assert data.labelled_batches("train")[0][0].float().std() > 5


def test_mujoco_without_opengl_gives_vectors_and_says_what_pixels_need(make, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.setattr("gymnasium.envs.mujoco.MujocoEnv.render", lambda _: None.glGetError)
    assert {"cos_joint0", "joint1_velocity", "target_x"} <= labels(make("Reacher-v5")).keys()
    with pytest.raises(InputError, match="apt-get install libosmesa6"):
        make("Reacher-v5", observation="pixels").setup("fit")


def test_a_mujoco_gl_that_cannot_be_imported_is_named(make, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.delitem(sys.modules, "mujoco", raising=False)
    monkeypatch.setattr(gymnasium, "make", lambda _: None.glGetError)
    with pytest.raises(InputError, match="unset MUJOCO_GL or install osmesa"):
        make("Reacher-v5").setup("fit")


def test_atari_follows_a_policy_and_takes_raw_screens(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def screens(policy):
        data = AtariARIDataModule("Boxing", tmp_path, 4, 520, 520, num_workers=0, policy=policy)
        return data, data.pair_batches("val", 8)[0].anchor

    (data, left), (_, right) = screens(lambda frame: 4), screens(lambda frame: 3)
    assert not left.equal(right)
    assert not list(tmp_path.rglob("*.rollout"))
    assert not data.benchmark().scores
    assert data.raw_batches(left)[0].equal(left)
    ale = gymnasium.make("ale_py:ALE/Boxing-v5").unwrapped.ale
    (grey,) = data.raw_batches([ale.getScreenRGB()])
    assert np.array_equal(grey[0, 0], ale.getScreenGrayscale())


class Drawn(Counter):
    """Like highway-env, it draws nothing for SDL's dummy driver. Its space is of its own kind."""

    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"
    observation_space = gymnasium.Space()

    def render(self):
        draws = os.environ.get("SDL_VIDEODRIVER") != "dummy"
        return np.full((16, 16, 3), draws * (self.now.sum() % 256), np.uint8)


def test_frames_are_drawn_without_a_display_and_blank_ones_are_refused(make, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert make(Drawn, observation="pixels").labelled_batches("train")[0][0].any()
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with pytest.raises(InputError, match="All frames of Drawn are the same"):
        make(Drawn, observation="pixels").prepare_data()


def test_a_space_that_cannot_be_flattened_is_refused(make):
    with pytest.raises(InputError, match="not vectors"):
        make(Drawn).prepare_data()
