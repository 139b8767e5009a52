"""Play by the protocol of AtariARI (Anand et al., 2019).

Run as a script, this file is a collection worker. It imports nothing that would load torch.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any

import numpy as np

from lightning_atlas.playing.steps import Step, packed, serve
from lightning_atlas.playing.user_code import UserCode, action_number, start_episode

SCREEN_WIDTH = 160
RAM_SIZE = 128
FRAMES_PER_STEP = 4
MAX_NOOPS = 30
MAX_FRAMES_PER_GAME = 400_000

_LUMA = np.array([9798, 19235, 3735])  # OpenCV's weights of red, green and blue, times 2**15.


def rom_names() -> dict[str, str]:
    """The ROM of every game that the emulator has, such as `{"mspacman": "ms_pacman"}`."""
    from ale_py import roms

    return {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}


class Emulator:
    """One console, on which an episode is one life."""

    def __init__(self, game: str, rng: np.random.Generator) -> None:
        from ale_py import Action, ALEInterface, LoggerMode, roms

        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setInt("random_seed", 0)  # Only `rng` is random.
        self.ale.setFloat("repeat_action_probability", 0.0)
        self.ale.setInt("max_num_frames_per_episode", MAX_FRAMES_PER_GAME)
        self.ale.loadROM(str(roms.get_rom_path(rom_names()[game])))
        self.actions = self.ale.getMinimalActionSet()
        self._opening_moves = (1, 2) if Action.FIRE in self.actions else ()
        self._rng = rng
        self._lives = 0
        self._game_over = True
        self._colours = np.zeros((2, *self.ale.getScreenDims()), np.uint8)
        self._rgb = np.zeros((*self._colours.shape, 3), np.uint8)

    def start_episode(self) -> None:
        self._start_life()
        for action in self._opening_moves:
            if not self.step(action):
                self._start_life()

    def step(self, action: int) -> bool:
        """Hold an action of the minimal set for one step. False if that ended the episode."""
        for frames_left in reversed(range(FRAMES_PER_STEP)):
            self.ale.act(self.actions[action])
            if frames_left < 2:
                self._grab_screen(frames_left)
        self._game_over = self.ale.game_over()
        lives_before, self._lives = self._lives, self.ale.lives()
        # Some games show no lives for a few frames before they are over.
        return not (self._game_over or 0 < self._lives < lives_before)

    def frame(self) -> np.ndarray:
        """`[height, 160]`: the maximum of the last two screens, taken in colour, as grey."""
        frame = self.ale.getScreenGrayscale()
        changed = np.flatnonzero(self._colours[0] != self._colours[1])
        later, earlier = self._rgb.reshape(2, -1, 3).take(changed, axis=1)
        frame.put(changed, (np.maximum(earlier, later) @ _LUMA + 2**14) >> 15)
        return frame

    def _start_life(self) -> None:
        if not self._game_over:
            self.step(0)
            return
        self.ale.reset_game()
        for _ in range(self._rng.integers(1, MAX_NOOPS + 1)):
            self.ale.act(self.actions[0])
            if self.ale.game_over():
                self.ale.reset_game()
        self._game_over, self._lives = False, self.ale.lives()
        self._grab_screen(0)
        self._grab_screen(1)

    def _grab_screen(self, age: int) -> None:
        self.ale.getScreen(self._colours[age])
        self.ale.getScreenRGB(self._rgb[age])


def played_frames(
    game: str, key: Sequence[int], policy: Callable[..., Any] | None = None
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Endless `(episode, frame, RAM)`. No policy means uniform actions other than NOOP."""
    rng = np.random.default_rng(key)
    emulator = Emulator(game, rng)
    actions = range(len(emulator.actions))
    for episode in count():
        emulator.start_episode()
        start_episode(policy)
        alive = True
        while alive:
            frame = emulator.frame()
            yield episode, frame, emulator.ale.getRAM()
            if policy is None:
                alive = emulator.step(int(rng.integers(1, len(actions))))
            else:
                alive = emulator.step(action_number(policy(frame), actions))


def play(
    game: str, key: Sequence[int], steps: int, policy: UserCode | None = None
) -> Iterator[Step]:
    """The first `steps` frames of the rollout that `key` decides."""
    frames = played_frames(game, key, policy.for_rollout(key) if policy else None)
    return packed((episode, frame, ram.tobytes()) for episode, frame, ram in islice(frames, steps))


if __name__ == "__main__":
    serve(play)
