"""Deciding which columns are features, which are labels, and which only tell the time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from lightning_atlas.data.recordings.clocks import has_clock_name, tells_time
from lightning_atlas.data.recordings.table import Kind, Table, is_missing
from lightning_atlas.data.recordings.times import looks_like_time, sample
from lightning_atlas.errors import InputError

_STARTS_LIKE_A_NUMBER = re.compile(r"\W*\d")


@dataclass
class Roles:
    """The columns of one table, by what they are used for."""

    features: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    time: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def assign_roles(
    table: Table, labels: Sequence[str], time: str | None, features: Sequence[str] | None
) -> Roles:
    """Give each column one role. Without `features`, all other columns of numbers are features."""
    roles = Roles(labels=[table.require(name, "label_columns") for name in labels])
    if time is not None:
        roles.time.append(table.require(time, "time_column"))
    for name in features or ():
        matches = [c for c in table.columns if "*" in name and fnmatchcase(c, name)] or [
            c for former, c in table.former_names.items() if fnmatchcase(former, name)
        ]
        if "*" in name:  # A wildcard passes over events, and what the file says is no signal.
            matches = [c for c in matches if c not in table.sparse_labels]
            matches = [c for c in matches if table.kinds.get(c) != "other"] or matches
        roles.features += matches or [table.require(name, "feature_columns")]
    named = [*roles.labels, *roles.time, *roles.features]
    if len(set(named)) < len(named):
        repeated = next(name for name in named if named.count(name) > 1)
        raise InputError(
            f"The column {repeated!r} is named twice in feature_columns, label_columns and "
            "time_column. Give it one role."
        )
    if events := table.sparse_labels.intersection(roles.features):
        raise InputError(
            f"The column {min(events)!r} holds events, so it cannot be in feature_columns. "
            "Name it in label_columns."
        )
    for name in (name for name in table.columns if name not in named):
        if name in table.sparse_labels:
            roles.unused.append(name)
            continue
        kind = table.kinds.get(name) or _kind(name, table.columns[name])
        if kind == "time":
            roles.time.append(name)
        else:
            (roles.features if kind == "feature" and not features else roles.unused).append(name)
    if not roles.features:
        raise InputError(
            f"{table.source} has no column of numbers besides time and labels. "
            "Name the columns to learn from in feature_columns."
        )
    for name in roles.features + roles.labels:
        if name in table.faults:
            raise InputError(table.faults[name])
    return roles


def _kind(name: str, column: np.ndarray) -> Kind:
    if column.dtype.kind in "mM":
        return "time"
    if column.dtype != object:
        return "time" if tells_time(name, column) else "feature"
    cells = [cell for cell in column if not is_missing(cell)]
    if not cells:
        return "other"
    if np.mean([looks_like_time(cell) for cell in sample(cells)]) >= 0.9:
        return "time"
    if 10 * sum(isinstance(cell, float) for cell in cells) > len(cells):
        # A damaged channel stays a feature, so that it is reported and not dropped.
        return "time" if tells_time(name, column) else "feature"
    if 2 * sum(bool(_STARTS_LIKE_A_NUMBER.match(str(cell))) for cell in cells) > len(cells):
        return "time" if has_clock_name(name) else "feature"
    return "other"
