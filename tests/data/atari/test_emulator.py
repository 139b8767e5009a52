from itertools import islice

import ale_py
import gymnasium
import numpy as np
import pytest

from lightning_atlas.data.atari import AtariARIWrapper
from lightning_atlas.data.atari.emulator import played_frames
from lightning_atlas.errors import InputError

gymnasium.register_envs(ale_py)


def plain_play(env, rng):
    """The protocol spelled out on gymnasium's colour frames: `(episode, grey frame, RAM)`."""
    ale, meanings = env.unwrapped.ale, env.unwrapped.get_action_meanings()

    def step(action):
        screens = [env.step(action)[0] for _ in range(4)]
        return np.maximum(screens[2], screens[3])

    episode = 0
    while True:
        if episode == 0 or ale.game_over():
            env.reset()
            for _ in range(rng.integers(1, 31)):
                screen = env.step(0)[0]
        else:
            screen = step(0)
        if "FIRE" in meanings:
            step(1)
            screen = step(2)
        lives = ale.lives()
        while not ale.game_over() and ale.lives() in (0, lives):
            yield episode, screen @ [0.299, 0.587, 0.114], ale.getRAM()
            screen = step(rng.integers(1, len(meanings)))
        episode += 1


@pytest.mark.parametrize(
    ("game", "steps", "min_episodes"), [("Breakout", 350, 7), ("MsPacman", 300, 2)]
)
def test_frames_and_ram_match_a_plain_gymnasium_loop(game, steps, min_episodes):
    plain = plain_play(gymnasium.make(f"{game}NoFrameskip-v4"), np.random.default_rng([5]))
    both = zip(played_frames(game.lower(), [5]), plain, strict=True)
    for (episode, frame, ram), (plain_episode, plain_frame, plain_ram) in islice(both, steps):
        assert episode == plain_episode
        assert np.array_equal(ram, plain_ram)
        assert np.abs(frame - plain_frame).max() < 0.52  # Rounding alone.
    assert episode + 1 >= min_episodes  # Lives were lost, and in Breakout a whole game.


def test_wrapper_labels_every_reset_and_step():
    env = AtariARIWrapper(gymnasium.make("ALE/MsPacman-v5", obs_type="ram"))
    ram, info = env.reset()
    assert len(info["labels"]) == 17
    assert info["labels"]["player_x"] == ram[10]
    own = AtariARIWrapper(env.env, annotations={f"byte_{i}": i for i in range(128)})
    later_ram, *_, info = own.step(1)
    assert list(info["labels"].values()) == later_ram.tolist() != ram.tolist()
    ram, *_, info = env.step(1)
    assert info["labels"]["player_y"] == ram[16]
    assert "lives" in info


def test_wrapper_refuses_other_environments():
    with pytest.raises(InputError, match="Atari environment"):
        AtariARIWrapper(gymnasium.make("CartPole-v1"))
