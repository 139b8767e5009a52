"""What is compared: a score, its control or a paired difference, with its mean in each row."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from statistics import fmean, stdev
from typing import NamedTuple

from lightning_atlas.errors import AtlasWarning, InputError, nearest
from lightning_atlas.probing.intervals import Interval, mean_interval
from lightning_atlas.reporting.compare.groups import Group, natural_order
from lightning_atlas.reporting.compare.runs import Run, grouped
from lightning_atlas.reporting.scores import control_name
from lightning_atlas.results import BASELINE, CONTROL


class Sample(NamedTuple):
    """A column's values in one row."""

    group: Group
    """The row, with only those runs that have a value."""
    by_task: list[list[float]]
    by_seed: list[float]
    """Each seed's mean over the tasks. Empty unless every seed has every task."""

    @property
    def mean(self) -> float:
        return fmean(map(fmean, self.by_task))

    @property
    def std(self) -> float | None:
        return stdev(self.by_seed) if len(self.by_seed) > 1 else None

    @property
    def interval(self) -> Interval | None:
        return mean_interval(self.by_task)


@dataclass(frozen=True)
class Column:
    metric: str
    heading: str
    values: dict[Run, float]
    remarks: dict[Run, str]
    """What must stand beside a value, such as "refitted"."""
    against: str = ""
    """For a difference, what was subtracted: `CONTROL`, `BASELINE` or a row's label."""
    is_own: bool = False
    """Whether that is of the same run."""

    def remarks_on(self, group: Group) -> list[str]:
        return sorted({self.remarks.get(run, "") for run in group.runs} - {""})

    def sample(self, group: Group) -> Sample | None:
        runs = tuple(run for run in group.runs if run in self.values)
        tasks, seeds = grouped(runs, lambda run: run.data), grouped(runs, lambda run: run.seed)
        if len(tasks) < (2 if group.is_pooled else 1):
            return None
        by_task = [[self.values[run] for run in own] for own in tasks]
        by_seed = [fmean(self.values[run] for run in own) for own in seeds]
        is_complete = len(runs) == len(tasks) * len(seeds)
        return Sample(replace(group, runs=runs), by_task, by_seed if is_complete else [])


def score_columns(metric: str, runs: Sequence[Run]) -> list[Column]:
    """The score, its control and its baseline, each if any of the runs has it."""
    scores = {run: score for run in runs if (score := run.scores.get(metric))}
    controls = {run: score.control for run, score in scores.items() if score.control is not None}
    baselines = {run: s.baseline for run, s in scores.items() if s.baseline is not None}
    values = {run: score.value for run, score in scores.items()}
    kinds = {run: control_name(run.record) for run in controls}
    heading = control_name(*(run.record for run in controls))
    columns = [
        Column(metric, metric, values, {run: score.origin for run, score in scores.items()}),
        Column(
            f"{CONTROL}/{metric}", heading, controls, {} if heading in kinds.values() else kinds
        ),
        Column(f"{BASELINE}/{metric}", BASELINE, baselines, {}),
    ]
    return [column for column in columns if column.values]


def minus_rival(score: Column, rival: Column) -> Column:
    """Each run less its own control or baseline."""
    values = {run: score.values[run] - value for run, value in rival.values.items()}
    heading, against = f"{score.metric} minus {rival.heading}", rival.metric.partition("/")[0]
    return replace(score, heading=heading, values=values, against=against, is_own=True)


def minus_row(score: Column, groups: Sequence[Group], label: str) -> Column:
    """Runs pair up by task and seed."""
    scored = [(g, run) for g in groups if not g.is_pooled for run in g.runs if run in score.values]
    theirs = {(run.data, run.seed): run for group, run in scored if group.label == label}
    others = [(group, run) for group, run in scored if group.label != label]
    paired = [(run, own) for _, run in others if (own := theirs.get((run.data, run.seed)))]
    values = {run: score.values[run] - score.values[own] for run, own in paired}
    if alone := {f"{g.label} on {g.data}" for g, _ in others if not values.keys() & g.runs}:
        rows = ", ".join(sorted(alone))
        message = f"No run of {label} has {score.metric} with the data and seed of: {rows}."
        warnings.warn(message, AtlasWarning, stacklevel=2)
    remarks = dict(score.remarks)
    for run, own in paired:  # They may be other data, or the same rows in another form.
        if len({run.record.scored_on.arrays, own.record.scored_on.arrays} - {None}) > 1:
            remarks[run] = ", ".join(filter(None, [remarks[run], "on other arrays"]))
    return Column(score.metric, f"{score.metric} minus {label}", values, remarks, label)


def known_metrics(runs: Sequence[Run]) -> list[str]:
    return sorted({name for run in runs for name in run.scores}, key=natural_order)


def matching_metrics(patterns: Sequence[str], runs: Sequence[Run]) -> list[str]:
    """The scores that `patterns` name. A control stands for its score, which brings it along."""
    known, splits = known_metrics(runs), {run.record.split for run in runs}
    chosen: list[str] = []
    for typed in patterns:
        split, _, rest = typed.partition("/")
        pattern = (rest if splits == {split} else typed).removeprefix(f"{CONTROL}/")
        pattern = pattern if pattern in known else pattern.removeprefix(f"{BASELINE}/")
        found = [pattern] if pattern in known else [n for n in known if fnmatchcase(n, pattern)]
        if not found:
            cure = nearest(pattern, known) or "--list-metrics shows those that they have."
            raise InputError(f"No run has the metric {typed!r}. {cure}")
        chosen += found
    return list(dict.fromkeys(chosen))
