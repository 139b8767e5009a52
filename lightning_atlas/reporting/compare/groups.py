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
from lightning_atlas.probing.intervals import Interval, mean_interval
from lightning_atlas.reporting.provenance import contents, published_f1, stages_of, training_seed
from lightning_atlas.reporting.result_tables import main_metrics
from lightning_atlas.reporting.summary import last_split, split_scores

Item = TypeVar("Item")
PUBLISHED, BY_EPISODE = "published/st_dim_f1", "probe/f1_by_episode"
# A value may hold spaces, so a new override starts only after an overlay or at a key.
_BETWEEN_OVERRIDES = re.compile(r"(?:(?<=\.yaml) (?=\S+\.yaml)| (?=[\w.+]+=))(?![^(]*\))")


@dataclass(frozen=True)
class Run:
    folder: Path
    summary: dict[str, Any]
    settings: dict[str, str]
    """Everything in its config that can change the result, except the seed and `data`."""
    overrides: str
    data: str
    """The game, the user's path, or the data set's name with MNIST's k."""
    data_seed: int | str | None
    finished: float
    is_of_first_release: bool = False

    @cached_property
    def split(self) -> str:
        return last_split(self.summary)

    @cached_property
    def scores(self) -> dict[str, float]:
        scores = split_scores(self.summary)
        if published := published_f1(self.summary):
            scores[PUBLISHED] = published["st_dim"]
        return scores

    @property
    def seed(self) -> Any:
        """The seed of its training, or `run/data` if the data had a different seed."""
        seed = training_seed(self.summary)
        return seed if str(self.data_seed) in ("None", str(seed)) else f"{seed}/{self.data_seed}"

    @property
    def weights(self) -> str | None:
        return self.summary.get("weights")

    @property
    def fingerprint(self) -> str | None:
        """Of the contents at the scored path. Atari frames differ by seed, so they have none."""
        data = self.summary["data"]
        scored = self.summary.get("scored_on", {})
        has_path = "data.path" in scored.get("settings", scored.get("arguments", {}))
        return data.get("fingerprint") if has_path and not data.get("game") else None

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
    shared: tuple[str, ...] = ()
    """The overrides that every row of its table has."""
    name: str | None = None
    """The user's name for it."""

    @property
    def section(self) -> Hashable:
        return self.runs[0].summary["data_module"], self.runs[0].split

    @property
    def words(self) -> list[str]:
        return list(filter(None, _BETWEEN_OVERRIDES.split(self.overrides)))

    @property
    def own_words(self) -> list[str]:
        return [word for word in self.words if word not in self.shared]

    @property
    def full_label(self) -> str:
        return f"{self.recipe} {self.overrides}".strip()

    @property
    def short_label(self) -> str:
        return " ".join([self.recipe, *self.own_words])

    @property
    def label_parts(self) -> tuple[str, str]:
        """The recipe and its overrides, as they are shown."""
        return (self.name, "") if self.name else (self.recipe, " ".join(self.own_words))

    @property
    def label(self) -> str:
        return self.name or self.short_label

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

    def interval(self, metric: str) -> Interval | None:
        games = grouped((run for run in self.runs if metric in run.scores), lambda run: run.data)
        if not games or metric == PUBLISHED:
            return None
        return mean_interval([run.scores[metric] for run in runs] for runs in games)


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """A group for each experiment and game, and one for the mean where there are several games."""
    experiments = grouped(
        _without_repeats(_by_training_contents(_by_contents(runs))), lambda run: run.experiment
    )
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


def with_published_weighting(metrics: Sequence[str], runs: Sequence[Run]) -> list[str]:
    """Put the F1 by episode before the published one, which is weighted so, if all runs have it."""
    if PUBLISHED not in metrics or not all(BY_EPISODE in run.scores for run in runs):
        return list(metrics)
    place = metrics.index(PUBLISHED)
    return [*metrics[:place], BY_EPISODE, *metrics[place:]]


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


def _by_contents(runs: Sequence[Run]) -> list[Run]:
    """Where runs found different contents at one path, add the contents to the data's name."""

    def source(run: Run) -> Hashable:
        return run.data, frozenset(i for i in run.settings.items() if i[0].startswith("data."))

    changed = {
        source(alike[0])
        for alike in grouped(runs, source)
        if len({run.fingerprint for run in alike} - {None}) > 1
    }
    return [
        replace(run, data=f"{run.data} ({contents(run.fingerprint or 'unknown')})")
        if source(run) in changed
        else run
        for run in runs
    ]


def _by_training_contents(runs: Sequence[Run]) -> list[Run]:
    """The same for the data that transferred models were trained on."""

    def trained(run: Run) -> str:
        return ",".join((stage["fingerprint"] or "")[:8] for stage in stages_of(run.summary))

    result = []
    for alike in grouped(runs, lambda run: run.experiment):
        if "trained_on" in alike[0].settings and len(set(map(trained, alike)) - {""}) > 1:
            alike = [
                replace(run, settings=run.settings | {"trained_contents": trained(run) or "null"})
                for run in alike
            ]
        result += alike
    return result


def _without_repeats(runs: Sequence[Run]) -> list[Run]:
    """Keep one run for each seed and for each model: a repeat would understate the deviation."""
    runs = _one_of_each(runs, "training seed", lambda run: run.seed)
    return _one_of_each(runs, "weights", lambda run: run.weights or run.folder)


def _one_of_each(runs: Sequence[Run], what: str, key: Callable[[Run], Hashable]) -> list[Run]:
    def preference(run: Run) -> tuple[int, bool, float]:
        return run.steps or 0, run.summary["seed"] == training_seed(run.summary), run.finished

    kept = []
    for repeats in grouped(runs, lambda run: (run.experiment, run.data, key(run))):
        kept.append(max(repeats, key=preference))
        if others := ", ".join(str(run.folder) for run in repeats if run is not kept[-1]):
            message = (
                f"Left out of the means, for repeating {kept[-1].folder} and its {what}: {others}."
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
