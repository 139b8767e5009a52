"""Played frames, ready to be stored, and the worker that sends them to its parent."""

import ctypes
import hashlib
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from threading import Thread
from typing import NamedTuple

import numpy as np
import zstandard

from lightning_atlas.errors import InputError

BAD_INPUT = 3
"""The exit code of a worker whose last line of output is the message of an `InputError`."""

_PR_SET_PDEATHSIG = 1


class Step(NamedTuple):
    episode: int
    fingerprint: bytes
    """Equal for equal frames."""
    notes: bytes
    """What labels are made from, such as a console's RAM."""
    packed_frame: bytes


def packed(frames: Iterable[tuple[int, np.ndarray, bytes]]) -> Iterator[Step]:
    """Compress each `(episode, frame, notes)` on its own, so that any frame can be read alone."""
    # Entropy coding takes most of the time of a vector, and saves no room there.
    of_image, of_vector = (zstandard.ZstdCompressor(n, write_checksum=True) for n in (3, -1))
    for episode, frame, notes in frames:
        content, compress = frame.tobytes(), (of_image if frame.ndim > 1 else of_vector).compress
        yield Step(episode, hashlib.sha256(content).digest()[:16], notes, compress(content))


def serve(play: Callable[..., Iterator[Step]]) -> None:
    """Play a rollout for each tuple of arguments that the parent sends. It touches no file."""
    with os.fdopen(os.dup(1), "wb", buffering=2**16) as pipe:
        os.dup2(2, 1)  # Whatever the environment prints must stay out of the frames.
        try:
            rollouts = pickle.load(sys.stdin.buffer)
            _end_with_parent()
            for arguments in rollouts:
                pipe.writelines(pickle.dumps(tuple(step)) for step in play(*arguments))
                pipe.flush()
        except Exception as error:
            is_ours = isinstance(error, InputError)
            last_words = str(error) if is_ours else f"{type(error).__name__}: {error}"
            sys.stdout.flush()
            print("\n" + " ".join(last_words.split()), file=sys.stderr, flush=True)
            os._exit(BAD_INPUT if is_ours else 1)  # Destructors would print after the message.


def _end_with_parent() -> None:
    """Even while a policy hangs. The parent holds our input open for as long as it lives."""
    parent = os.dup(0)  # On Windows, loading SciPy waits for any read of standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    Thread(target=lambda: os.read(parent, 1) or os._exit(1), daemon=True).start()
    if sys.platform == "linux":  # This also ends code that never lets another thread run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
