"""Hashes of content: one for each unit, and one for each short run of rows."""

from hashlib import sha256
from typing import NamedTuple

import numpy as np

_CHANGES_A_RUN = 32  # Enough that unrelated signals share no run, even if they mostly rest.
_FEWEST_ROWS = 3
_ROWS_AT_ONCE = 2**20
_BASE = 0x9E3779B97F4A7C15


class Runs(NamedTuple):
    """Stretches of rows `[start, stop)`. Equal content has an equal hash, wherever it lies."""

    hashes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def content_key(*parts: bytes | np.ndarray) -> int:
    """A fingerprint of 63 bits."""
    digest = sha256()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.tobytes())
    return int.from_bytes(digest.digest()[:8]) >> 1


def fingerprint(*parts: bytes | np.ndarray) -> str:
    return f"{content_key(*parts):016x}"[-12:]


def mixed(values: np.ndarray) -> np.ndarray:
    """uint64 values whose every bit depends on all bits of `values`."""
    values = (values ^ (values >> np.uint64(32))) * np.uint64(_BASE)
    return values ^ (values >> np.uint64(29))


def find_runs(hashes: np.ndarray | None, changes: np.ndarray | None, lengths: np.ndarray) -> Runs:
    """A run starts before every change, and goes on within its unit until enough has changed."""
    row_type = np.int32 if lengths.sum() < 2**31 else np.int64
    found = [Runs(np.empty(0, np.uint64), np.empty(0, row_type), np.empty(0, row_type))]
    if hashes is None:
        return found[0]
    if changes is None:
        changes = np.append(False, hashes[1:] != hashes[:-1])
    ends = lengths.cumsum()
    for first in range(0, len(hashes), _ROWS_AT_ONCE):
        part = slice(first, first + _ROWS_AT_ONCE)
        total = changes[part].cumsum(dtype=np.int64)
        starts = np.flatnonzero(changes[part][1:])
        stops = np.maximum(
            total.searchsorted(total[starts] + _CHANGES_A_RUN) + 1, starts + _FEWEST_ROWS
        )
        limits = ends[ends.searchsorted(first + starts, "right")] - first
        fits = stops <= limits.clip(max=len(total))
        starts, stops = starts[fits].astype(row_type), stops[fits].astype(row_type)
        found.append(Runs(_rolling(hashes[part], starts, stops), first + starts, first + stops))
    return Runs(*map(np.concatenate, zip(*found, strict=True)))


def _rolling(hashes: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """A polynomial in the rows' hashes, modulo 2⁶⁴, from one cumulative sum."""
    powers, inverses = (
        np.full(len(hashes), base, np.uint64).cumprod() for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    sums = np.append(np.uint64(0), (hashes * powers).cumsum())
    return mixed((sums[stops] - sums[starts]) * inverses[starts])
