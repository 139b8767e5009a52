"""Turning what was noted at each frame into the probe's variables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_atlas.contracts import Variable
from lightning_atlas.errors import InputError, did_you_mean, require_choice

Task = Literal["classification", "regression"]
Notes = Mapping[str, Any]
"""For each name, such as "reward" or "info/speed", a value for every frame of an episode."""

_MOST_NUMBERED_CLASSES = 32
_SPELLINGS = {"states": "state", "actions": "action", "rewards": "reward", "infos": "info"}


class Labels(NamedTuple):
    variables: list[Variable]
    values: np.ndarray
    """float64 `[frames, variables]`, NaN where a frame has no value."""
    unused: list[str]
    """What else could be a label."""
    constant: list[str]
    """The variables that were left out because they never change."""


def flattened(nested: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, under names such as "info/speed"."""
    if isinstance(nested, Mapping):
        for key, value in nested.items():
            yield from flattened(value, f"{name}/{key}" if name else usual_name(str(key)))
    elif nested is not None:
        yield name, nested


def usual_name(name: str) -> str:
    first, slash, rest = name.partition("/")
    return _SPELLINGS.get(first, first) + slash + rest


def within(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


def read_labels(
    episodes: Sequence[tuple[str, int, Notes]],
    asked: Sequence[str] | None,
    defaults: Sequence[str],
    tasks: Mapping[str, Task],
) -> Labels:
    """The labels `asked` for, or else those of `defaults` that exist.

    `episodes` has each one's name, length and notes.
    """
    names = list(dict.fromkeys(name for *_, notes in episodes for name in notes))
    if asked is None:
        chosen = [name for group in defaults for name in names if within(name, group)]
    else:
        chosen = [name for wish in asked for name in _find(wish, names)]
    variables, columns, constant = [], [], []
    taken: set[str] = set()
    for source in dict.fromkeys(chosen):
        table, classes = _table(source, episodes)
        for number, column in enumerate(table.T):
            name = _variable_name(source, number if table.shape[1] > 1 else None, taken)
            distinct = np.unique(column[~np.isnan(column)])
            if len(distinct) < 2:
                constant.append(name)
                continue
            is_whole = bool((distinct == distinct.round()).all())
            are_classes = classes or (is_whole and len(distinct) <= _MOST_NUMBERED_CLASSES)
            task = tasks.get(name, "classification" if are_classes else "regression")
            # With a category of its own, a variable's score is a metric too.
            variables.append(Variable(name, (name,), task, classes))
            columns.append(column)
    for name in tasks:
        require_choice("A key of label_tasks", name, sorted(taken))
    values = np.stack(columns, 1) if columns else np.empty((sum(e[1] for e in episodes), 0))
    return Labels(variables, values, [name for name in names if name not in chosen], constant)


def _find(wish: str, names: Sequence[str]) -> list[str]:
    wish = usual_name(wish)
    for group in (wish, f"info/{wish}", f"state/{wish}"):
        if found := [name for name in names if within(name, group)]:
            return found
    hint = did_you_mean(wish, names) if names else "They have none, so leave labels out."
    raise InputError(f"The episodes have no label {wish!r}. {hint}")


def _variable_name(source: str, number: int | None, taken: set[str]) -> str:
    """A name of letters, digits and underscores, without "state/" or "info/" if that is free."""
    whole = source if number is None else f"{source}_{number}"
    name, longer = (
        re.sub(r"\W+", "_", text) for text in (re.sub("^(state|info)/", "", whole), whole)
    )
    while name in taken:
        name, longer = longer, f"{longer}_"
    taken.add(name)
    return name


def _table(
    source: str, episodes: Sequence[tuple[str, int, Notes]]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """float64 `[frames, columns]`, and for a text the classes that they number."""
    parts, places, start = [], [], 0
    for episode, length, notes in episodes:
        values = notes.get(source, ())
        # No action follows an episode's last observation.
        may_be_short = within(source, "action") or within(source, "reward")
        if source in notes and len(values) not in (length, length - may_be_short):
            raise InputError(
                f"{source} has {len(values):,} values in {episode}, which has {length:,} frames. "
                "Give one for each frame."
            )
        rows = np.arange(len(values))
        if not isinstance(values, np.ndarray) or values.dtype == object:
            rows = np.flatnonzero([value is not None for value in values])
            values = [values[row] for row in rows]
        if len(rows):
            parts.append(values)
            places.append(start + rows)
        start += length
    try:
        known = np.concatenate([np.reshape(part, (len(part), -1)) for part in parts])
        classes: tuple[str, ...] = ()
        if known.dtype.kind in "SU":
            texts, numbers = np.unique(known, return_inverse=True)
            classes, known = tuple(texts.astype(str).tolist()), numbers.reshape(known.shape)
        table = np.full((start, known.shape[1]), np.nan)
        table[np.concatenate(places)] = known
    except (TypeError, ValueError):
        raise InputError(
            f"The label {source} must be text, or numbers of one shape, at every frame. "
            "Mend it, or choose other labels."
        ) from None
    table[np.isinf(table)] = np.nan
    return table, classes
