"""Vectors that were joined from several arrays, such as a dict's, in the order a model knows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from lightning_atlas.data.trajectories.arrays import Episode
from lightning_atlas.errors import InputError
from lightning_atlas.gpu.resident import Reader


def widths_of(space: Any, name: str = "observations") -> Iterator[tuple[str, int]]:
    """The parts of a gymnasium space in its own order, under the names that Minari gives them."""
    from gymnasium.spaces import Dict, Tuple, flatdim

    if isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from widths_of(part, f"{name}/{key}")
    else:
        yield name, flatdim(space)


def parts_of(episode: Episode) -> tuple[str, ...]:
    """Their sorted names, if there are several."""
    names = tuple(name.partition("/")[2] for name in sorted(episode.vectors))
    return names if len(names) > 1 else ()


def sorting_columns(episode: Episode, names: Sequence[str]) -> list[int]:
    """The columns that sort a vector whose parts are in the order of `names`. Empty if it is."""
    owners = [name for name in names for _ in range(episode.vectors.get(name, 0))]
    return [] if owners == sorted(owners) else np.argsort(owners, kind="stable").tolist()


def in_known_order(
    read: Reader, episodes: Sequence[Episode], preparation: Mapping[str, Any], title: str
) -> Reader:
    """Parts are sorted by name. Vectors without names are as `gymnasium.spaces.flatten` gives."""
    layouts = {tuple(preparation.get("parts", ())), *map(parts_of, episodes)} - {()}
    if len(layouts) > 1:
        raise InputError(
            f"The observations of {title}, or those of the checkpoint, are made of different "
            f"parts: {' and '.join(map(str, sorted(layouts)))}. Name them alike, or choose one "
            "with observation_key."
        )
    episode = max(episodes, key=parts_of)
    held = list(episode.vectors)
    if not parts_of(episode):
        columns = preparation.get("raw_columns", [])
    elif preparation.get("parts") or not preparation:
        columns = sorting_columns(episode, held)
    elif "parts" in preparation and held != list(episode.space):
        columns = np.argsort(sorting_columns(episode, episode.space)).tolist()
    else:  # An older state does not say. It took either kind as it came.
        columns = []
    # Vectors of another width are refused later.
    fits = columns and len(columns) == read(np.zeros(1, np.int64)).shape[1]
    return partial(_read_columns, read, columns) if fits else read


def _read_columns(read: Reader, columns: list[int], rows: np.ndarray) -> Tensor:
    return read(rows)[:, columns]
