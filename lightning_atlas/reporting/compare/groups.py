"""Runs that differ only in their seed, taken together, and what their rows are called."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.reporting.compare.runs import Run, grouped
from lightning_atlas.runs.record import SUMMARY_NAME


@dataclass(frozen=True)
class Group:
    """One experiment's runs on one task or data set, or, if `is_pooled`, on several tasks."""

    recipe: str
    overrides: tuple[str, ...]
    runs: tuple[Run, ...]
    is_pooled: bool = False
    shared: tuple[str, ...] = ()
    """The overrides that every row of its table has."""
    name: str | None = None
    """The user's name for it."""

    @property
    def section(self) -> Hashable:
        return self.runs[0].record.data_module, self.runs[0].record.split

    @property
    def tasks(self) -> frozenset[str]:
        return frozenset(run.data for run in self.runs)

    @property
    def task_kind(self) -> str | None:
        benchmark = self.runs[0].record.benchmark
        return benchmark.task_kind if benchmark and benchmark.task else None

    @property
    def data(self) -> str:
        pooled = f"mean of {len(self.tasks)} {self.task_kind}s"
        return pooled if self.is_pooled else self.runs[0].data

    @property
    def full_label(self) -> str:
        return " ".join([self.recipe, *self.overrides])

    @property
    def label_parts(self) -> tuple[str, str]:
        """The recipe and its overrides, as they are shown."""
        own = " ".join(word for word in self.overrides if word not in self.shared)
        return (self.name, "") if self.name else (self.recipe, own)

    @property
    def label(self) -> str:
        return " ".join(self.label_parts).strip()


def group_runs(runs: Sequence[Run], names: Sequence[Sequence[str]] = ()) -> list[Group]:
    """A group for each experiment and task, and one for the mean where there are several tasks.

    `names` holds pairs of a row's label and its new name.
    """
    runs = _one_of_each(runs, "training seed", lambda run: run.seed)
    runs = _one_of_each(runs, "weights", lambda run: run.record.weights or run.folder)
    experiments = list(_told_apart(map(_plainest, grouped(runs, lambda run: run.experiment))))
    sections = grouped(experiments, lambda group: group.section)
    groups = []
    for whole in _renamed([group for alike in sections for group in _shortened(alike)], names):
        parts = grouped(whole.runs, lambda run: run.data)
        groups += [replace(whole, runs=tuple(part)) for part in parts]
        is_alike = len({run.record.ended_on_other_data for run in whole.runs}) == 1
        if len(parts) > 1 and whole.task_kind and is_alike:  # Own probes are not saved ones.
            groups.append(replace(whole, is_pooled=True))
    return sorted(groups, key=lambda g: (g.is_pooled, *map(natural_order, (g.data, g.full_label))))


def groups_called(label: str, groups: Sequence[Group], flag: str) -> list[Group]:
    """A row answers to its label as shown, and to its recipe with its own or all its overrides."""

    def spellings(group: Group) -> list[list[str]]:
        return [replace(group, name=None).label.split(), group.full_label.split()]

    shown = [group for group in groups if group.label.split() == label.split()]
    if found := shown or [group for group in groups if label.split() in spellings(group)]:
        return found
    known = ", ".join(sorted({repr(group.label) for group in groups}))
    raise InputError(f"{flag}: no row is called {label!r}. The rows are {known}.")


def natural_order(value: object) -> list[tuple[str, int]]:
    """A sort key that puts 512 before 2048."""
    parts = re.findall(r"(\D*)([0-9]{0,99})", str(value))
    return [(text, int(digits or -1)) for text, digits in parts]


def _one_of_each(runs: Sequence[Run], what: str, key: Callable[[Run], Hashable]) -> list[Run]:
    """Keep one run for each seed or model, since a repeat would understate the deviation."""

    def preference(run: Run) -> tuple[int, bool, float]:
        finished = (run.folder / SUMMARY_NAME).stat().st_mtime
        return run.record.budget.steps or 0, run.record.seed == run.record.training_seed, finished

    kept = []
    for repeats in grouped(runs, lambda run: (run.experiment, run.data, key(run))):
        kept.append(max(repeats, key=preference))
        if others := ", ".join(str(run.folder) for run in repeats if run is not kept[-1]):
            message = f"Left out, for repeating {kept[-1].folder} and its {what}: {others}."
            warnings.warn(message, AtlasWarning, stacklevel=2)
    return kept


def _plainest(runs: list[Run]) -> Group:
    first = min(runs, key=lambda run: (run.record.recipe == "config", len(run.overrides)))
    return Group(first.record.recipe, first.overrides, tuple(runs))


def _told_apart(groups: Iterable[Group]) -> Iterator[Group]:
    """Where groups have the same label, as after editing a recipe, add the settings that differ."""
    for alike in grouped(groups, lambda group: (group.label, group.section)):
        configs = [group.runs[0].settings for group in alike]
        keys = {key for config in configs for key in config}
        differing = sorted(key for key in keys if len({config.get(key) for config in configs}) > 1)
        for group, config in zip(alike, configs, strict=True):
            extra = (f"{key}={config.get(key, 'null')}" for key in differing)
            yield replace(group, overrides=(*group.overrides, *extra))


def _shortened(groups: list[Group]) -> list[Group]:
    """Where experiments are compared, their labels leave out the overrides that all have."""

    def is_shared(word: str) -> bool:
        values = {group.runs[0].settings.get(word.partition("=")[0]) for group in groups}
        return len(groups) > 1 and len(values) == 1 and all(word in g.overrides for g in groups)

    shared = tuple(filter(is_shared, groups[0].overrides))
    return [replace(group, shared=shared) for group in groups]


def _renamed(groups: list[Group], names: Sequence[Sequence[str]]) -> list[Group]:
    new: dict[str, str] = {}
    for old, name in names:
        if not name.strip():
            raise InputError(f"--rename gives {old!r} an empty name. Give it a word or more.")
        new |= {group.full_label: name.strip() for group in groups_called(old, groups, "--rename")}
    result = [replace(group, name=new.get(group.full_label)) for group in groups]
    for first, *others in grouped(result, lambda group: (group.section, group.label)):
        if others:
            raise InputError(f"Two rows would be called {first.label!r}. Give each its own name.")
    return result
