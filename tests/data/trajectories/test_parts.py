"""A dict's parts reach a model in one order, whether they are played, stored or flattened."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, flatten

from lightning_atlas.data import TrajectoryDataModule
from lightning_atlas.errors import InputError
from tests.data.trajectories.test_stored import VECTORS, write_minari

WIDTHS = {"velocity": 2, "goal": 1, "position": 3}
STEPS = 10


def observed(step):
    """Each column has values of its own, and every episode the same."""
    columns = np.split(np.sin(np.arange(1, 7) * (1 + step), dtype=np.float32), [2, 3])
    return dict(zip(WIDTHS, columns, strict=True))


class Parts(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, names=tuple(WIDTHS)):
        self.observation_space = Dict([(n, Box(-1, 1, (WIDTHS.get(n, 1),))) for n in names])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = int(self.np_random.integers(10**4)) * STEPS
        return self.observed(), {"time": self.time}

    def observed(self):
        return observed(self.time) | {"aim": observed(self.time)["goal"]}

    def step(self, action):
        self.time += 1
        return self.observed(), 0.0, False, self.time % STEPS == STEPS - 1, {"time": self.time}


def played(tmp_path, *names):
    options = {"observation": "vectors", "steps": 320, "num_workers": 0, "data_dir": tmp_path}
    return TrajectoryDataModule(lambda: Parts(names or tuple(WIDTHS)), **options)


def forms(tmp_path):
    """The same episodes in four forms."""
    times = np.concatenate([own.notes["info/time"] for own in played(tmp_path)._episodes()[1]])
    rows = list(map(observed, times.tolist()))
    arrays = {f"observations/{name}": [row[name] for row in rows] for name in WIDTHS}
    np.savez(tmp_path / "steps.npz", **arrays, terminals=times % STEPS == STEPS - 1)
    flat = np.array([flatten(Parts().observation_space, row) for row in rows])
    return flat, {
        "played": lambda: played(tmp_path),
        "played in another order": lambda: played(tmp_path, "position", "velocity", "goal"),
        "stored": lambda: TrajectoryDataModule(path=tmp_path / "steps.npz"),
        "flattened": lambda: TrajectoryDataModule.from_episodes(np.split(flat, 32)),
    }


def first_inputs(data, state):
    data.load_state_dict(state)
    return data.prediction_batches()[0][0]


def test_every_form_gives_a_model_of_the_environment_the_same_inputs(tmp_path):
    flat, makers = forms(tmp_path)
    state = (trained := played(tmp_path)).state_dict()
    expected = trained.raw_batches(flat)[0]
    for name, make in makers.items():
        assert first_inputs(make(), state).equal(expected), name


def test_a_model_of_flattened_vectors_gets_an_environments_in_that_order(tmp_path):
    flat, makers = forms(tmp_path)
    state = (trained := makers["flattened"]()).state_dict()
    assert first_inputs(played(tmp_path), state).equal(trained.raw_batches(flat)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_data_set_is_flattened_for_such_a_model_but_not_for_an_older_state(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = Dict(position=Box(-9, 9, (2,)), goal=Box(-9, 9, (1,)))
    episodes = [{"position": own[:, :2], "goal": own[:, 2:]} for own in VECTORS]
    space = write_minari(episodes, space).observation_space  # Before 0.6, Minari sorts it.
    flat = [np.hstack([own[name] for name in space]) for own in episodes]
    state = (trained := TrajectoryDataModule.from_episodes(flat)).state_dict()
    stored = TrajectoryDataModule(path="toy/own-v0")
    own_state, own_inputs = stored.state_dict(), stored.prediction_batches()[0][0]
    assert first_inputs(stored, state).equal(trained.prediction_batches()[0][0])
    assert first_inputs(stored, without_parts(own_state)).equal(own_inputs)


def without_parts(state):
    return {name: state[name] for name in state if name not in ("parts", "raw_columns")}


def test_an_older_state_keeps_an_environments_own_order(tmp_path):
    flat, makers = forms(tmp_path)
    state = without_parts((trained := makers["flattened"]()).state_dict())
    assert first_inputs(played(tmp_path), state).equal(trained.raw_batches(flat)[0])


def test_an_environment_with_other_parts_is_refused(tmp_path):
    with pytest.raises(InputError, match="different parts"):
        first_inputs(played(tmp_path, "velocity", "aim", "position"), played(tmp_path).state_dict())
