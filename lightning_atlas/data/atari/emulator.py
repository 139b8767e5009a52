"""Random play by the protocol of AtariARI (Anand et al., 2019).

Run as a script, this file is a collection worker. It imports nothing from the package, so a worker
starts without loading torch.
"""

import hashlib
import json
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import IO, NamedTuple

import numpy as np
import zstandard

SCREEN_WIDTH = 160
RAM_SIZE = 128
FRAMES_PER_STEP = 4
MAX_NOOPS = 30
MAX_FRAMES_PER_GAME = 400_000

_LUMA = np.array([9798, 19235, 3735])  # OpenCV's weights of red, green and blue, times 2**15.
_STEP_HEADER = struct.Struct(f"<I16s{RAM_SIZE}sI")


class Step(NamedTuple):
    """One frame, ready to be stored."""

    episode: int
    fingerprint: bytes
    ram: bytes
    packed_frame: bytes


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


def random_play(game: str, key: Sequence[int]) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Endless `(episode, frame, RAM)` under uniform actions other than NOOP."""
    rng = np.random.default_rng(key)
    emulator = Emulator(game, rng)
    for episode in count():
        emulator.start_episode()
        alive = True
        while alive:
            yield episode, emulator.frame(), emulator.ale.getRAM()
            alive = emulator.step(int(rng.integers(1, len(emulator.actions))))


class FramePacker:
    """Compresses each frame on its own, losslessly, so that any one can be read alone."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)

    def __call__(self, frame: np.ndarray) -> tuple[bytes, bytes]:
        """`(fingerprint, compressed bytes)`. Equal frames have equal fingerprints."""
        pixels = frame.tobytes()
        return hashlib.sha256(pixels).digest()[:16], self._compressor.compress(pixels)


def play(game: str, key: Sequence[int], steps: int) -> Iterator[Step]:
    """The first `steps` frames of the rollout that `key` decides."""
    pack = FramePacker()
    for episode, frame, ram in islice(random_play(game, key), steps):
        fingerprint, packed_frame = pack(frame)
        yield Step(episode, fingerprint, ram.tobytes(), packed_frame)


def receive_step(pipe: IO[bytes]) -> Step:
    """The next step that a worker sent. Raises EOFError if the worker is gone."""
    header = pipe.read(_STEP_HEADER.size)
    if len(header) == _STEP_HEADER.size:
        episode, fingerprint, ram, size = _STEP_HEADER.unpack(header)
        if len(packed_frame := pipe.read(size)) == size:
            return Step(episode, fingerprint, ram, packed_frame)
    raise EOFError


def _serve() -> None:
    """Play the rollout that each line of input asks for.

    A worker touches no file and cannot outlive its parent: both of its pipes close with it.
    """
    with os.fdopen(os.dup(1), "wb", buffering=2**16) as pipe:
        os.dup2(2, 1)  # Whatever the emulator prints must stay out of the frames.
        for line in sys.stdin:
            for *header, packed_frame in play(*json.loads(line)):
                pipe.write(_STEP_HEADER.pack(*header, len(packed_frame)) + packed_frame)
            pipe.flush()


if __name__ == "__main__":
    _serve()
