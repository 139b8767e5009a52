"""Played frames, ready to be stored, and the pipe through which a worker sends them."""

import hashlib
import os
import pickle
import struct
import sys
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np
import zstandard

from lightning_atlas.errors import InputError

BAD_INPUT = 3
"""The exit code of a worker whose last line of output is the message of an `InputError`."""

_HEADER = struct.Struct("<I16sII")


class Step(NamedTuple):
    """One frame, ready to be stored."""

    episode: int
    fingerprint: bytes
    notes: bytes
    """What labels are made from, such as a console's RAM."""
    packed_frame: bytes


class FramePacker:
    """Compresses each frame on its own, losslessly, so that any one can be read alone."""

    def __init__(self) -> None:
        self._compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)

    def __call__(self, frame: np.ndarray) -> tuple[bytes, bytes]:
        """`(fingerprint, compressed bytes)`. Equal frames have equal fingerprints."""
        content = frame.tobytes()
        return hashlib.sha256(content).digest()[:16], self._compressor.compress(content)


def receive_step(pipe: IO[bytes]) -> Step:
    """The next step that a worker sent. Raises EOFError if the worker is gone."""

    def read(size: int) -> bytes:
        if len(content := pipe.read(size)) < size:
            raise EOFError
        return content

    episode, fingerprint, notes_size, frame_size = _HEADER.unpack(read(_HEADER.size))
    return Step(episode, fingerprint, read(notes_size), read(frame_size))


def serve(play: Callable[..., Iterator[Step]]) -> None:
    """Play a rollout for each tuple of arguments that the parent sends.

    A worker touches no file and cannot outlive its parent: both of its pipes close with it.
    """
    with os.fdopen(os.dup(1), "wb", buffering=2**16) as pipe:
        os.dup2(2, 1)  # Whatever the environment prints must stay out of the frames.
        try:
            while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
                for episode, fingerprint, notes, frame in play(*pickle.load(sys.stdin.buffer)):
                    pipe.write(_HEADER.pack(episode, fingerprint, len(notes), len(frame)))
                    pipe.write(notes + frame)
                pipe.flush()
        except Exception as error:
            is_ours = isinstance(error, InputError)
            last_words = str(error) if is_ours else f"{type(error).__name__}: {error}"
            sys.stdout.flush()
            print("\n" + " ".join(last_words.split()), file=sys.stderr, flush=True)
            os._exit(BAD_INPUT if is_ours else 1)  # Destructors would print after the message.
