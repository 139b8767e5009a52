"""Finding the stretches that two sets of sequences share, even after cutting or rounding.

A sequence is given as its trace: one byte for each step, which wraps around. As in the search of
gene sequences, short exact matches propose an alignment, and a longer comparison confirms it.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import maximum_filter1d, uniform_filter1d

LEVELS_PER_NOISE = 16
"""A trace should be scaled so that its typical second difference is about this."""

_TOLERANCE = 4
_SEED_LENGTHS = (16, 64, 256)  # A signal that mostly rests needs a long seed to be distinctive.
_SEED_SPACING, _MOST_COPIES = 4, 8
_EVENTS, _FEWEST_EVENTS, _MOST_MISSES = 64, 24, 6
_REACH = 1024
_MIX = np.uint64(0x9E3779B97F4A7C15)


def carry_over(
    marks: np.ndarray,
    old: np.ndarray,
    old_lengths: Sequence[int] | np.ndarray,
    new: np.ndarray,
    new_lengths: Sequence[int] | np.ndarray,
) -> np.ndarray:
    """For each step of `new`, the bits in `marks` of the steps of `old` that it repeats."""
    old_edges, new_edges = (np.append(0, np.cumsum(n)) for n in (old_lengths, new_lengths))
    old_owners, new_owners = (np.arange(len(n)).repeat(n) for n in (old_lengths, new_lengths))
    starts, shifts = _seeds(old, old_owners, new)
    sources, targets = old_owners[starts], new_owners[starts + shifts]
    lows = np.maximum(old_edges[sources], new_edges[targets] - shifts)
    highs = np.minimum(old_edges[sources + 1], new_edges[targets + 1] - shifts)
    seeds = np.flatnonzero(_confirmed(old, new, starts, shifts, highs))
    seeds = seeds[np.lexsort((lows[seeds], shifts[seeds]))]
    breaks = np.flatnonzero(np.diff(shifts[seeds]) | np.diff(lows[seeds])) + 1

    carried, source_of = np.zeros(len(new), np.uint8), np.full(len(new), -1)
    for aligned in sorted(filter(len, np.split(seeds, breaks)), key=len, reverse=True):
        first, shift = aligned[0], shifts[aligned[0]]
        if (source_of[starts[aligned] + shift] == sources[first]).all():
            continue
        low = max(lows[first], starts[aligned].min() - _REACH)
        steps = np.arange(low, min(highs[first], starts[aligned].max() + _REACH))
        share = uniform_filter1d(_close(old[steps], new[steps + shift]).astype(float), 17)
        steps = steps[maximum_filter1d(share > 0.75, 11)]
        carried[steps + shift] |= marks[steps]
        source_of[steps + shift] = sources[first]
    return carried


def _close(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left - right + np.uint8(_TOLERANCE) <= 2 * _TOLERANCE


def _seeds(old: np.ndarray, owners: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts in `old` of coarse patterns that `new` has too, and how much later it has them."""
    old_hashes, new_hashes = ((t // LEVELS_PER_NOISE).astype(np.uint64) for t in (old, new))
    length, starts, shifts = 1, [], []
    while length < max(_SEED_LENGTHS):
        old_hashes, new_hashes = (_doubled(h, length) for h in (old_hashes, new_hashes))
        length *= 2
        if length not in _SEED_LENGTHS:
            continue
        # A pattern that recurs in its own sequence says nothing about where it came from.
        owned = old_hashes + owners[: len(old_hashes)].astype(np.uint64)
        _, firsts, counts = np.unique(owned, return_index=True, return_counts=True)
        chosen = firsts[(counts == 1) & (firsts % _SEED_SPACING == 0)]
        chosen = chosen[old_hashes[chosen].argsort()]
        table, steps = old_hashes[chosen], new_hashes.argsort()
        left, right = (np.searchsorted(table, new_hashes[steps], s) for s in ("left", "right"))
        for copy in range(_MOST_COPIES):
            hits = left + copy < right
            starts.append(chosen[left[hits] + copy])
            shifts.append(steps[hits] - starts[-1])
    return np.concatenate(starts), np.concatenate(shifts)


def _doubled(hashes: np.ndarray, length: int) -> np.ndarray:
    mixed = (hashes[:-length] + np.uint64(length)) * _MIX
    return ((mixed ^ (mixed >> np.uint64(29))) + hashes[length:]) * _MIX


def _confirmed(
    old: np.ndarray, new: np.ndarray, starts: np.ndarray, shifts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Whether the traces go on to agree at the steps where something happens."""
    events = np.flatnonzero(~_close(np.diff(old, 2), np.zeros(1, np.uint8))) + 1
    firsts = np.searchsorted(events, starts)
    counts = np.minimum(np.searchsorted(events, stops) - firsts, _EVENTS)
    spare = np.where(counts >= _FEWEST_EVENTS, _MOST_MISSES * counts // _EVENTS, -1)
    alive = np.arange(len(starts))
    for number in range(_EVENTS):
        alive = alive[(spare[alive] >= 0) & (number < counts[alive])]
        steps = events[firsts[alive] + number]
        spare[alive] -= ~_close(old[steps], new[steps + shifts[alive]])
    return spare >= 0
