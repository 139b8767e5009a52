"""Runs that differ only in their seed, taken together."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple, TypeVar

from lightning_atlas.errors import AtlasWarning, InputError, nearest
from lightning_atlas.reporting.result_tables import main_metrics
from lightning_atlas.reporting.summary import last_split, split_scores

Item = TypeVar("Item")
PUBLISHED = "published/st_dim_f1"


@dataclass(frozen=True)
class Run:
    folder: Path
    summary: dict[str, Any]
    settings: dict[str, str]
    """Everything in its config that can change the result, except the seed and `data`."""
    overrides: str
    data: str
    """The game, the user's path, or the data set's name with MNIST's k."""
    data_seed: int | None
    finished: float

    @cached_property
    def split(self) -> str:
        return last_split(self.summary)

    @cached_property
    def scores(self) -> dict[str, float]:
        scores = split_scores(self.summary)
        if published := self.summary["data"].get("published_f1"):
            scores[PUBLISHED] = published["st_dim"]
        return scores

    @property
    def seed(self) -> Any:
        """The run's seed, or `run/data` if the data has a different seed."""
        seed = self.summary["seed"]
        return seed if self.data_seed in (None, seed) else f"{seed}/{self.data_seed}"

    @property
    def steps(self) -> int | None:
        return self.summary["budget"]["steps"]

    @property
    def experiment(self) -> Hashable:
        return self.split, frozenset(self.settings.items())


class Spread(NamedTuple):
    mean: float
    std: float | None
    """The sample standard deviation over seeds. One seed has none."""
    runs: int
    """How many of the runs have the metric. They lack it when it was not finite."""


@dataclass(frozen=True)
class Group:
    """One experiment's runs on one game or data set, or, if `is_pooled`, on several games."""

    recipe: str
    overrides: str
    data: str
    runs: tuple[Run, ...]
    is_pooled: bool = False

    @property
    def label(self) -> str:
        return f"{self.recipe} {self.overrides}".strip()

    @property
    def seeds(self) -> list[Any]:
        return sorted({run.seed for run in self.runs}, key=natural_order)

    def by_seed(self, metric: str) -> list[float]:
        """A value for each seed: its mean over the games, if every seed has every game."""
        scored = [run for run in self.runs if metric in run.scores]
        seeds = grouped(scored, lambda run: run.seed)
        if len(scored) != len(seeds) * len({run.data for run in scored}):
            return []
        return [fmean(run.scores[metric] for run in runs) for runs in seeds]

    def spread(self, metric: str) -> Spread | None:
        scored = [run for run in self.runs if metric in run.scores]
        if not scored:
            return None
        games = grouped(scored, lambda run: run.data)
        mean = fmean(fmean(run.scores[metric] for run in runs) for runs in games)
        values = self.by_seed(metric)
        varies = len(values) > 1 and metric != PUBLISHED
        return Spread(mean, stdev(values) if varies else None, len(scored))


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """A group for each experiment and game, and one for the mean where there are several games."""
    experiments = grouped(_without_repeats(runs), lambda run: run.experiment)
    groups = []
    for whole in _told_apart([_named(repeats) for repeats in experiments]):
        parts = grouped(whole.runs, lambda run: run.data)
        groups += [replace(whole, data=part[0].data, runs=tuple(part)) for part in parts]
        if len(parts) > 1 and whole.runs[0].summary["data"].get("game"):
            groups.append(replace(whole, data=f"mean of {len(parts)} games", is_pooled=True))
    return sorted(
        groups, key=lambda g: (g.is_pooled, natural_order(g.data), natural_order(g.label))
    )


def default_metrics(runs: Sequence[Run]) -> list[str]:
    known = known_metrics(runs)
    is_atari = any(run.summary["data"].get("game") for run in runs)
    references = [name for name in ("majority/f1", PUBLISHED) if is_atari and name in known]
    return main_metrics(known, is_atari) + references


def known_metrics(runs: Sequence[Run]) -> list[str]:
    return sorted({name for run in runs for name in run.scores}, key=natural_order)


def matching_metrics(patterns: Sequence[str], runs: Sequence[Run]) -> list[str]:
    """The metrics that `patterns` name. A `*` skips controls, which `with_controls` adds later."""
    known, splits = known_metrics(runs), {run.split for run in runs}
    results = [name for name in known if not name.startswith("untrained/")]
    chosen: list[str] = []
    for typed in patterns:
        split, _, rest = typed.partition("/")
        if split in ("train", "val", "test") and splits != {split}:
            raise InputError(
                f"Runs are compared on the split that they scored last, so write {rest!r} for "
                f"{typed!r}."
            )
        pattern = rest if split in splits else typed
        found = [pattern] if pattern in known else [n for n in results if fnmatchcase(n, pattern)]
        if not found:
            cure = nearest(pattern, results) or "--list-metrics shows those that they have."
            raise InputError(f"No run has the metric {typed!r}. {cure}")
        chosen += found
    return list(dict.fromkeys(chosen))


def with_controls(metrics: Iterable[str], runs: Sequence[Run]) -> list[str]:
    """Those of `metrics` that the runs have, each followed by its untrained control."""
    known = set(known_metrics(runs))
    both = (name for metric in metrics for name in (metric, f"untrained/{metric}"))
    return list(dict.fromkeys(name for name in both if name in known))


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def natural_order(value: object) -> list[tuple[str, int]]:
    """A sort key that puts 512 before 2048."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)([0-9]*)", str(value))]


def _without_repeats(runs: Sequence[Run]) -> list[Run]:
    """Keep one run for each seed, since counting a seed twice would understate the deviation."""
    kept = []
    for repeats in grouped(runs, lambda run: (run.experiment, run.data, run.seed)):
        kept.append(max(repeats, key=lambda run: (run.steps or 0, run.finished)))
        if others := ", ".join(str(run.folder) for run in repeats if run is not kept[-1]):
            message = (
                f"Left out of the means, for repeating {kept[-1].folder} and its seed: {others}."
            )
            warnings.warn(message, AtlasWarning, stacklevel=2)
    return kept


def _named(runs: list[Run]) -> Group:
    plainest = min(runs, key=lambda run: (run.summary["recipe"] == "config", len(run.overrides)))
    return Group(plainest.summary["recipe"], plainest.overrides, "", tuple(runs))


def _told_apart(groups: list[Group]) -> Iterable[Group]:
    """Where groups have the same label, as after editing a recipe, add the settings that differ."""
    for alike in grouped(groups, lambda group: (group.label, group.runs[0].split)):
        configs = [group.runs[0].settings for group in alike]
        keys = {key for config in configs for key in config}
        differing = sorted(key for key in keys if len({config.get(key) for config in configs}) > 1)
        for group, config in zip(alike, configs, strict=True):
            extra = [f"{key}={config.get(key, 'null')}" for key in differing]
            yield replace(group, overrides=" ".join([group.overrides, *extra]).strip())
