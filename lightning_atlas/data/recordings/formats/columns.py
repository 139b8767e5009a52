"""Deciding which columns are features, and which only tell the time."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.recordings.formats.cells import MOST_NUMBERED_CLASSES, as_numbers
from lightning_atlas.data.recordings.formats.clocks import CLOCK_WORD, has_clock_name, holds_dates
from lightning_atlas.data.recordings.formats.names import find_column, folded, listed
from lightning_atlas.data.recordings.formats.table import Role, Table
from lightning_atlas.errors import InputError

FEWEST_ROWS_OF_A_CLOCK = 16


class Channels(NamedTuple):
    names: list[str]
    num_unnamed: int
    """Columns without names are matched by position, so each file must have equally many."""


def count_unnamed(names: Collection[str]) -> int:
    return sum(re.fullmatch(r"column_\d+", name) is not None for name in names)


def named_features(table: Table, patterns: list[str], taken: Collection[str]) -> list[str]:
    """A wildcard passes over the columns in `taken`, and what the file says is no signal."""
    features = []
    for pattern in patterns:
        matches = [c for c in table.names if "*" in pattern and fnmatchcase(c, pattern)]
        matches = [column for column in matches if column not in taken]
        matches = [column for column in matches if table.roles.get(column) != "other"] or matches
        features += matches or [table.require(pattern, "feature_columns")]
    return list(dict.fromkeys(features))


def trained_features(table: Table, trained: Channels) -> list[str]:
    """What this table calls the features that a model was trained on."""
    found = {name: find_column(name, table.names) for name in trained.names}
    if missing := [name for name, column in found.items() if column is None]:
        raise InputError(
            f"{table.source} lacks {listed(missing)}, which the checkpoint was trained on. "
            f"Its columns are {listed(table.names)}. Rename them, or use another recording."
        )
    count = count_unnamed(table.names)
    if (
        count_unnamed(trained.names)
        and count != trained.num_unnamed
        and table.names != trained.names
    ):
        raise InputError(
            f"{table.source} has {count} unnamed columns, and the training data had "
            f"{trained.num_unnamed}. Give the same columns in the same order."
        )
    return list(filter(None, found.values()))


@np.errstate(all="ignore")
def role_of(name: str, column: pd.Series, recording: np.ndarray) -> Role | None:
    """By its name and values. None if it could as well be a clock as a signal."""
    if holds_dates(column) or (has_clock_name(name) and column.nunique() > 1):
        return "time"
    values = as_numbers(column)
    if column.dtype == "category" and 10 * np.isfinite(values).sum() <= column.count():
        # A damaged channel stays a feature, so that it is reported and not dropped.
        is_damaged = column.astype(object).str.match(r"\W*\d", na=False).mean() > 0.5
        return "feature" if is_damaged else "other"
    known = np.isfinite(values)
    values, steps = values[known], np.diff(values[known])[np.diff(recording[known]) == 0]
    if not (moves := steps[steps != 0]).size:
        return "feature" if values.size and not has_clock_name(name) else "other"
    if CLOCK_WORD.search(folded(name)) and abs(np.sign(moves).mean()) >= 0.8:
        return "time"
    if len(values) < FEWEST_ROWS_OF_A_CLOCK:
        return "feature"
    if max((steps > 0).mean(), (steps < 0).mean()) < 0.99:
        is_shuffled_count = (
            np.ptp(values) == len(values) - 1 and (np.diff(np.sort(values)) == 1).all()
        )
        return None if is_shuffled_count else "feature"
    usual = np.median(moves)
    # Rounding makes a clock's steps uneven, but keeps it within a step of a straight line.
    is_straight = np.abs(np.cumsum(steps - steps.mean())).max() <= usual
    return "time" if is_straight or (np.abs(steps - usual) <= usual / 4).mean() >= 0.99 else None


def require_no_twin(labels: pd.DataFrame, features: pd.DataFrame) -> None:
    """Refuse a feature that is a label in other terms, going by the same sample of rows of both."""
    for label, target in labels.items():
        known = target.notna().to_numpy()
        classes, ranks = (
            pd.factorize(target[known])[0],
            pd.to_numeric(target[known], errors="coerce").rank(),
        )
        for name, column in features[known].items():
            codes = pd.factorize(column)[0]
            counts = len(set(classes)), len(set(codes))
            if min(counts) < 2:
                continue
            pairs = len(set(zip(classes, codes, strict=True)))
            is_code = pairs == counts[0] or pairs == counts[1] <= MOST_NUMBERED_CLASSES
            is_rescaled = (
                ranks.nunique() > MOST_NUMBERED_CLASSES and abs(ranks.corr(column.rank())) > 0.9999
            )
            if is_rescaled or (is_code and 4 * pairs <= len(codes)):
                raise InputError(
                    f"The column {name!r} gives away the label {label!r}: one follows from the other. "
                    "Name the columns to learn from in feature_columns."
                )
