"""Deciding which columns are features, which are labels, and which only tell the time."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_atlas.data.names import find_column, folded, is_key, is_subject, listed
from lightning_atlas.data.recordings.formats.cells import Column, as_numbers, has_text
from lightning_atlas.data.recordings.formats.clocks import CLOCK_WORD, FEWEST_ROWS, is_sure_clock
from lightning_atlas.data.recordings.formats.long_tables import Cut, usual_columns
from lightning_atlas.data.recordings.formats.options import ReadOptions, as_list
from lightning_atlas.data.recordings.formats.table import Role, Table
from lightning_atlas.errors import InputError


class Channels(NamedTuple):
    names: list[str]
    num_unnamed: int
    """Columns without names are matched by position, so each file must have equally many."""


class Columns:
    """The roles that the user or a trained model gives. `judge_others` adds the rest.

    Args:
        need_labels: Without it no label is read, and only the features have to be there.
    """

    def __init__(
        self, table: Table, options: ReadOptions, trained: Channels | None, need_labels: bool
    ) -> None:
        def named(argument: str) -> list[str]:
            names = filter(None, as_list(getattr(options, argument)))
            wanted = (name for name in names if need_labels or find_column(name, table.names))
            return [table.require(name, argument) for name in wanted]

        self.need_labels, self.times = need_labels, named("time_column")
        self.clocks = None if options.time_column is None else list(self.times)
        self.labels = {n: find_column(n, table.names) for n in as_list(options.label_columns)}
        taken = [*filter(None, self.labels.values()), *self.times]
        self.features = _trained_features(table, trained) if trained else []
        patterns = as_list(options.feature_columns)  # A bare * takes no clock, subject or text.
        may_match_more = trained and not need_labels and "*" in str(patterns)  # In new data.
        if patterns and patterns != ["*"] and not may_match_more:
            asked = _matching(table, patterns, taken)
            if trained and set(asked) != set(self.features):
                raise InputError(
                    f"feature_columns differs from the checkpoint's: {listed(trained.names)}. "
                    "Leave it out, or train again."
                )
            self.features = self.features or asked
        self.are_guessed = not (self.features or patterns)
        taken += self.features
        for name in (name for name in taken if taken.count(name) > 1):
            raise InputError(
                f"The column {name!r} is named twice among the features, label_columns and "
                "time_column. Give it one role."
            )
        cutting = [find_column(name, table.names) for name in as_list(options.group_by)]
        cutting += named("recording_columns")
        if (keys := options.recording_columns) is None or as_list(keys):
            subjects = [name for name in self.labels.values() if is_subject(name)]
            usual = (c for c in usual_columns(table) if keys is None or is_key(c))
            cutting += [c for c in usual if c in subjects or c not in taken]
        self.cutting = list(dict.fromkeys(filter(None, cutting)))
        self.unused = [name for name in table.names if name not in taken]
        table.require_distinct(taken + self.cutting)

    @np.errstate(all="ignore")
    def judge_others(self, table: Table, cut: Cut, earlier: Channels | None) -> Channels:
        """Find the clocks, and the features unless they are named. Those must be as `earlier`."""
        others = [name for name in dict.fromkeys(self.unused) if name not in self.cutting]
        judged = [name for name in others if name not in table.roles]
        stop = table.rows_at_once if table.signal.names else None  # It may not fit in memory.
        sample = table.columns(judged, cut.rows[:stop])
        roles = table.roles | {n: _role(n, own, cut.numbers[:stop]) for n, own in sample.items()}
        self.times += [name for name in others if roles[name] == "time"]
        if not self.features:
            if unsure := [name for name in others if roles[name] is None and self.are_guessed]:
                raise InputError(
                    f"{table.source}: {listed(unsure)} could be a clock or a row index as well as "
                    "a signal. Name it in time_column, or name the signals in feature_columns."
                )
            self.features = [name for name in others if roles[name] not in ("time", "other")]
            table.require_distinct(self.features + self.times)
        if not self.features:
            raise InputError(
                f"{table.source} has no column of numbers besides time and labels. "
                "Name the columns to learn from in feature_columns."
            )
        channels = earlier or Channels(self.features, count_unnamed(table.names))
        differing = set(map(folded, channels.names)) ^ set(map(folded, self.features))
        if odd := [name for name in channels.names + self.features if folded(name) in differing]:
            raise InputError(
                f"{table.source} and the recordings before it differ in the feature columns "
                f"{listed(odd)}. Name the columns that all files share in feature_columns."
            )
        self.features = [table.require(name, "a feature") for name in channels.names]
        self.unused = [n for n in self.unused if n not in self.features + self.times]
        return channels


def count_unnamed(names: Collection[str]) -> int:
    return sum(re.fullmatch(r"column_\d+", name) is not None for name in names)


def _matching(table: Table, patterns: list[str], taken: list[str]) -> list[str]:
    """A wildcard passes over the columns in `taken`, and what the file says is no signal."""
    features = []
    for pattern in patterns:
        matches = [c for c in table.names if "*" in pattern and fnmatchcase(c, pattern)]
        matches = [column for column in matches if column not in taken]
        matches = [column for column in matches if table.roles.get(column) != "other"] or matches
        features += matches or [table.require(pattern, "feature_columns")]
    return list(dict.fromkeys(features))


def _trained_features(table: Table, trained: Channels) -> list[str]:
    if missing := [name for name in trained.names if not find_column(name, table.names)]:
        raise InputError(
            f"{table.source} lacks {listed(missing)}, which the checkpoint was trained on. "
            f"Its columns are {listed(table.names)}. Rename them, or use another recording."
        )
    count, has_features_alone = count_unnamed(table.names), table.signal.names == trained.names
    is_array_of_features = has_features_alone and not table.is_file
    if count_unnamed(trained.names) and count != trained.num_unnamed and not is_array_of_features:
        raise InputError(
            f"{table.source} has {count} unnamed columns, and the training data had "
            f"{trained.num_unnamed}. Give the same columns in the same order."
        )
    return [table.require(name, "a feature") for name in trained.names]


def _role(name: str, column: Column, recording: np.ndarray) -> Role | None:
    """By its name and values. None if it could as well be a clock as a signal."""
    if is_sure_clock(name, column):
        return "time" if pd.notna(column).any() else "other"
    values = as_numbers(column)
    known = np.isfinite(values)
    if has_text(column) and 10 * known.sum() <= column.count():
        # A damaged channel stays a feature, so that it is reported and not dropped.
        is_damaged = column.str.match(r"\W*\d", na=False).mean() > 0.5
        return "feature" if is_damaged else "other"
    if not known.all():
        values, recording = values[known], recording[known]
    steps = (values[1:] - values[:-1])[recording[1:] == recording[:-1]]
    rises, falls = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    if CLOCK_WORD.search(folded(name)) and abs(rises - falls) > 0.8 * (rises + falls):
        return "time"
    if len(steps) < FEWEST_ROWS:
        return "feature" if len(values) else "other"
    if max(rises, falls) < 0.99 * len(steps):
        spans_a_count = np.ptp(values) == len(values) - 1
        return None if spans_a_count and (np.diff(np.sort(values)) == 1).all() else "feature"
    usual = np.median(steps)
    # Rounding makes a clock's steps uneven, but keeps it within a step of a straight line.
    is_straight = np.abs(np.cumsum(steps - steps.mean())).max() <= usual
    return "time" if is_straight or (np.abs(steps - usual) <= usual / 4).mean() >= 0.99 else None
