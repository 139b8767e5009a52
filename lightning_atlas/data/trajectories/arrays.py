"""Cutting arrays with a row for each step, as D4RL stores them, into episodes."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from pathlib import PurePosixPath
from posixpath import basename, dirname
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.episodes.collection import INDEX_BYTES_PER_STEP
from lightning_atlas.data.names import is_key, is_subject, natural_order
from lightning_atlas.data.recordings.formats.breaks import are_gaps
from lightning_atlas.data.recordings.formats.cells import typed
from lightning_atlas.data.recordings.formats.clocks import is_clock_array, read_clock
from lightning_atlas.data.trajectories.labels import Notes, usual_name, within
from lightning_atlas.errors import InputError
from lightning_atlas.limits import require_memory
from lightning_atlas.playing.observations import looks_like_image
from lightning_atlas.playing.true_state import MOST_LABEL_VALUES

_OBSERVATIONS = ("observations", "observation", "obs", "pixels", "images", "image", "frames")
_END = re.compile(
    r"(?i)(is_|next[._])?(terminal|(terminat|truncat)(ion|ed)|done|timeout|episode_end)s?(_float)?"
    r"|is_last|episode_terminals"
)
_FLAG = re.compile(rf"{_END.pattern}|episode_starts?|is_first")
_NEAR_A_RESET = re.compile(r"(?i)not_?dones?|masks|resets?")
_EPISODE = "episode|trial|session|(eps?|traj|trajectory)(?= ?i)"  # Alone, those may be values.
_OF_EPISODES = re.compile("(?i)(len|length|end)s?$")
_COUNTER = "t|step|frame|episode step|time ?steps?"
_NOTED_IN = re.compile("^(table|info)/")
_ROWS_AT_ONCE = 256


class Episode(NamedTuple):
    name: str
    images: Mapping[str, Iterable[Any]]
    """Each camera's frames. They can be read only until the next episode is asked for."""
    vectors: Mapping[str, Any]
    """The other observations."""
    notes: Notes
    breaks: list[int]
    """The frames that do not follow on from the one before."""
    file: str | None = None
    origin: str | None = None
    """The file, with the path to the episode within it."""
    rates: Sequence[float] = ()
    """A video's frames a second, once they are read."""
    space: Sequence[str] = ()
    """The names of the observations in the order of their gymnasium space, if it is known."""


def by_group(arrays: Mapping[str, Any], key: str | None) -> dict[str, dict[str, Any]]:
    """The groups that have their own observations and actions, as robomimic's do, if several."""
    holders = {dirname(name) for name in arrays if usual_name(basename(name)) == "action"}
    stems = {re.sub(r"\d+", "0", group) for group in holders}  # demo_7 may lack demo_0's actions.
    groups = {str(group) for name in arrays for group in PurePosixPath(name).parents[:-1]}
    holders |= {group for group in groups if re.sub(r"\d+", "0", group) in stems}
    found: dict[str, dict[str, Any]] = {group: {} for group in sorted(holders, key=natural_order)}
    for name, array in arrays.items():
        for group in holders.intersection(map(str, PurePosixPath(name).parents)):
            found[group][usual_name(name.removeprefix(f"{group}/"))] = array
    found = {group: own for group, own in found.items() if _observed(own, _OBSERVATIONS)}
    is_chosen = key and any(within(key, group) for group in found)
    return found if len(found) > 1 and not is_chosen else {}


def episodes_of(source: str, arrays: Mapping[str, Any], key: str | None) -> Iterator[Episode]:
    """`key` names the observations. Images are read only when they are needed."""
    arrays, key = _unwrapped(arrays, key)
    arrays = {n: np.atleast_1d(a) if is_subject(n) else a for n, a in arrays.items()}
    arrays = {name: array for name, array in arrays.items() if getattr(array, "shape", None)}
    if "step_type" in arrays:  # As dm_env and TF-Agents store it.
        arrays.setdefault("is_first", np.asarray(arrays["step_type"]) == 0)
    if "first" in arrays and arrays["first"].dtype == bool:  # As gym3 and Procgen do.
        arrays.setdefault("is_first", arrays.pop("first"))
    groups = [usual_name(key)] if key else _OBSERVATIONS
    observed = _observed(arrays, groups)
    if len(lengths := {array.shape[0] for array in observed.values()}) != 1:
        raise InputError(
            f"{source} needs arrays of one length named {groups[0]!r}, and has: "
            f"{', '.join(list(arrays)[:12])}. Name the observations with observation_key."
        )
    (length,) = lengths
    is_small = {n: prod(a.shape[1:]) <= MOST_LABEL_VALUES for n, a in arrays.items()}
    is_image = {name: looks_like_image(array.shape[1:]) for name, array in arrays.items()}
    loaded = (a for n, a in arrays.items() if not is_image[n] and (is_small[n] or n in observed))
    size = length * INDEX_BYTES_PER_STEP + sum(8 * prod(array.shape) for array in loaded)
    require_memory(size, f"Reading the {length:,} steps of {source}", "Give a part of them.")

    images = {name: array for name, array in observed.items() if is_image[name]}
    noted = [arrays[name].shape[:2] for name in ("action", "reward") if name in arrays]
    for name, shape in ((n, a.shape) for n, a in observed.items() if len(a.shape) == 3):
        if shape[:2] in noted or not (noted or is_image[name] or length >= shape[1]):
            raise InputError(
                f"{source} has observations of shape {list(shape)}, which could be episodes of "
                f"{shape[1]:,} steps. Store them as [steps, values], one episode after another."
            )
    numeric = {n: a for n, a in observed.items() if n not in images and a.dtype.kind in "buif"}
    vectors = {name: array[:] for name, array in numeric.items()}
    notes = {
        name: array[:]
        for name, array in arrays.items()
        if is_small[name]
        and not (is_image[name] or name in observed or _FLAG.fullmatch(name))
        and not name.startswith(("next_", "metadata/"))
    }
    ends, breaks = _flagged_ends(source, arrays, length)
    ends |= _unflagged_ends(arrays, vectors or images, groups, length)
    restarts, gaps = _time_gaps(source, arrays, ends[:-1])
    breaks[:-1] |= restarts
    gaps |= _possible_resets(arrays, ends | breaks)
    num_stretches = (breaks[:-1] | gaps).sum() + 1
    if any(len(notes[name]) == num_stretches for name in filter(is_subject, notes)):
        breaks[:-1] |= gaps  # The file names a subject for each, so they are episodes.
    edges = [0, *(np.flatnonzero((ends if ends.any() else breaks)[:-1]) + 1).tolist(), length]
    breaks[:-1] |= gaps  # Otherwise a dropped frame starts no episode.
    for name in filter(is_subject, notes):
        if len(notes[name]) == len(edges) - 1:  # One for each episode.
            notes[name] = notes[name].repeat(np.diff(edges), axis=0)
    for number, (start, stop) in enumerate(pairwise(edges)):
        yield Episode(
            source if len(edges) == 2 else f"{source} episode {number}",
            {name: _rows(array, start, stop) for name, array in images.items()},
            {name: array[start:stop] for name, array in vectors.items()},
            # An array of another length stays whole, so that it is refused if it is asked for.
            {n: a[start:stop] if len(a) == length else a for n, a in notes.items()},
            (np.flatnonzero(breaks[start : stop - 1]) + 1).tolist(),
        )


def stated_breaks(source: str, arrays: Mapping[str, Any], length: int) -> list[int]:
    """The rows that do not follow on from the one before, by the flags, ids and clocks."""
    ends, breaks = _flagged_ends(source, arrays, length)
    is_cut = (ends | breaks)[:-1] | _time_gaps(source, arrays, ends[:-1]).any(0)
    return (np.flatnonzero(is_cut | _possible_resets(arrays, ends | breaks)) + 1).tolist()


def _unwrapped(arrays: Mapping[str, Any], key: str | None) -> tuple[Mapping[str, Any], str | None]:
    """With a key such as `data/obs`, all that lies in `data/` describes those observations."""
    parts = usual_name(key or "").split("/")
    depth = next((i for i, part in enumerate(parts) if part in _OBSERVATIONS), len(parts) - 1)
    if not (key and (wrapper := "/".join(parts[:depth]))):
        return arrays, key
    inner = {usual_name(n[len(wrapper) + 1 :]): a for n, a in arrays.items() if within(n, wrapper)}
    others = {name: array for name, array in arrays.items() if not within(name, usual_name(key))}
    return (others | inner, "/".join(parts[depth:])) if len(others) < len(arrays) else (arrays, key)


def _time_gaps(source: str, arrays: Mapping[str, Any], is_end: np.ndarray) -> np.ndarray:
    """For each step from a row to the next, whether a clock steps back, and whether it leaps."""
    found = np.zeros((2, len(is_end)), bool)
    for path, array in arrays.items():
        name = path.removeprefix("table/")
        is_clock = "/" not in name and (is_clock_array(name) or is_key(name, _COUNTER))
        if is_clock and _is_column(array, len(is_end) + 1):
            steps = np.diff(read_clock(name, pd.Series(typed(np.ravel(array))))[0])
            is_back, is_tick = (steps < 0) & ~is_end, (steps > 0) & ~is_end
            if 8 * is_back.sum() > len(steps):
                raise InputError(
                    f"{name} in {source} often steps back. Sort the rows, or rename it."
                )
            found[0] |= is_back
            found[1, is_tick] |= are_gaps(steps[is_tick], 0) if is_tick.any() else False
    return found


def _is_column(array: Any, length: int) -> bool:
    return array.shape in ((length,), (length, 1))


def _observed(arrays: Mapping[str, Any], groups: Sequence[str]) -> dict[str, Any]:
    return {n: a for n, a in arrays.items() if any(within(n, group) for group in groups)}


def _id_changes(arrays: Mapping[str, Any], length: int) -> np.ndarray:
    """For each step from a row to the next, whether the episode or the subject is another."""
    changes = np.zeros(length, bool)[:-1]
    for path, array in arrays.items():
        is_id = is_subject(path.removeprefix("table/")) or is_key(_NOTED_IN.sub("", path), _EPISODE)
        if is_id and _is_column(array, length):
            codes = pd.factorize(pd.Series(np.ravel(array).tolist()).ffill())[0]
            changes |= np.diff(codes) != 0
    return changes


def _listed_stops(array: Any, length: int) -> np.ndarray:
    """Where the episodes stop, if the array has their lengths or their ends. Else it is empty."""
    if len(array.shape) == 1 and array.dtype.kind in "iu" and 0 < array.shape[0] <= length / 2:
        for stops in (values := np.asarray(array).astype(np.int64), values.cumsum()):
            if stops[-1] == length and (np.diff(stops, prepend=0) > 0).all():
                return stops
    return np.empty(0, int)


def _flagged_ends(source: str, arrays: Mapping[str, Any], length: int) -> np.ndarray:
    """Two flags for each row: its episode ends there, and it ends a run of a held flag.

    A flag that stays true, as at a maze's goal, may drop again within one episode.
    """
    marks = np.zeros((2, length), bool)
    marks[0, :-1] = _id_changes(arrays, length)
    for path, array in arrays.items():
        if _OF_EPISODES.search(path) and len(stops := _listed_stops(array, length)):
            marks[0, stops - 1] = True
            continue
        if not _FLAG.fullmatch(name := _NOTED_IN.sub("", path)):
            continue
        flags = np.asarray(array)
        if name != path and flags.dtype == object:  # A table spells them out.
            flags = np.char.lower(flags.astype(str)) == "true"
        is_flat = flags.size == len(flags) and np.isin(flags, (0, 1)).all()
        if name != path and not (is_flat and len(flags) == length):
            continue  # In a group or a table, the name may mean something else.
        if is_flat and len(flags) == length - 1 and not flags[:-1].any():
            continue  # One episode, with its last observation.
        if not is_flat or len(flags) != length:
            raise InputError(
                f"{name} in {source} must be true or false for each of the {length:,} "
                f"observations, and it has shape {list(flags.shape)} of {flags.dtype}. Store the "
                "episodes one after another, with one row for each step."
            )
        flags = flags.ravel().astype(bool)
        following, is_end = np.append(flags[1:], False), bool(_END.fullmatch(name))
        is_held = is_end and (flags & following).any()
        marks[int(is_held)] |= flags & ~following if is_end else following
    marks[:, -1:] = False
    return marks


def _possible_resets(arrays: Mapping[str, Any], ends: np.ndarray) -> np.ndarray:
    """Where a flag such as `masks` changes from a row to the next, in a file that has no `ends`.

    It may mark an episode's last row, its first, or something else. So both sides are breaks, and
    neither starts an episode.
    """
    changes = np.zeros_like(ends[:-1])
    if ends.any():
        return changes
    for path, array in arrays.items():
        is_flag = _NEAR_A_RESET.fullmatch(_NOTED_IN.sub("", path)) and _is_column(array, len(ends))
        if is_flag and np.isin(flags := np.ravel(array), (0, 1)).all():
            changes |= flags[1:] != flags[:-1]
    return changes & changes[1:-1].any()  # A flag on the file's first or last row cuts nothing.


def _unflagged_ends(
    arrays: Mapping[str, Any], observed: Mapping[str, Any], groups: Iterable[str], length: int
) -> np.ndarray:
    """The rows whose stored next observation is not the observation of the next row."""
    ends = np.zeros(length, bool)
    for name, array in observed.items():
        root = next(group for group in groups if within(name, group))
        names = (f"next_{group}{s}{name[len(root) :]}" for group in groups for s in ("", "s"))
        following = next((arrays[found] for found in names if found in arrays), None)
        if following is None or following.shape != array.shape:
            continue
        step = max(2**22 // prod(array.shape[1:]), 1)
        for start in range(0, length - 1, step):
            rows = slice(start, min(start + step, length - 1))
            is_same = np.isclose(following[rows], array[start + 1 : rows.stop + 1], 1e-4, 1e-6)
            ends[rows] |= ~is_same.reshape(len(is_same), -1).all(1)
    return ends


def _rows(array: Any, start: int, stop: int) -> Iterator[np.ndarray]:
    for first in range(start, stop, _ROWS_AT_ONCE):
        yield from array[first : min(first + _ROWS_AT_ONCE, stop)]
