"""From grids to runs: their order, their arguments and their names."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import product
from math import prod
from operator import itemgetter
from pathlib import Path, PurePosixPath

from lightning_atlas.commands.sweep.file import Grid
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.experiment_keys import (
    GAME,
    SEED,
    as_word,
    comparable_settings,
    is_incidental,
)
from lightning_atlas.recipes.finding import expand_home, find_config

ROOT = "trainer.default_root_dir"
_MOST_RUNS = 100_000
_LONGEST_NAME = 80


@dataclass(frozen=True)
class Experiment:
    """A recipe with its overlays and flags: all of a run but the game and the seed."""

    configs: tuple[str, ...]
    content: str
    """The settings in those files that can change a result."""
    flags: tuple[tuple[str, str], ...]

    @property
    def overrides(self) -> list[tuple[str, str]]:
        """The flags that change the result, in an order that does not depend on who set them."""
        return sorted((flag for flag in self.flags if not _is_free(flag[0])), key=itemgetter(0))

    @property
    def recipe(self) -> str:
        return Path(self.configs[0]).stem

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any setting that can change a result, even one inside a config."""
        return json.dumps([self.content, self.overrides])


@dataclass(frozen=True)
class PlannedRun:
    experiment: Experiment
    label: str
    """The experiment's name in its sweep."""
    game: str | None
    seed: int | None

    @cached_property
    def name(self) -> str:
        """The name of the run's folder. The same run gets the same name on every machine."""
        game = re.sub(r"[\W_]", "", (self.game or "").casefold())
        identity = json.dumps([self.experiment.fingerprint, game, self.seed])
        settings = [
            f"{key.rpartition('.')[2]}_{PurePosixPath(value).name}"
            for key, value in self.experiment.overrides
        ]
        words = "-".join(filter(None, [self.experiment.recipe, game, *settings]))
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", words)[:_LONGEST_NAME].strip("._-")
        seed = "" if self.seed is None else f"seed{self.seed}"
        return "-".join(filter(None, [readable, seed, sha256(identity.encode()).hexdigest()[:8]]))

    @property
    def folder(self) -> Path:
        return expand_home(ROOT, dict(self.experiment.flags)[ROOT]) / self.name

    def arguments(self) -> list[str]:
        """The arguments of `lightning-atlas` that start this run."""
        configs = [("config", name) for name in self.experiment.configs]
        choices = [(k, str(v)) for k, v in ((GAME, self.game), (SEED, self.seed)) if v is not None]
        flags = [*configs, *self.experiment.flags, *choices, ("run_name", self.name)]
        # Join a value that starts with a dash to its flag, or argparse takes it for a flag.
        pairs = ([f"--{k}={v}"] if v.startswith("-") else [f"--{k}", v] for k, v in flags)
        return ["fit", *(word for pair in pairs for word in pair)]


def plan_runs(
    grids: Sequence[Grid], overlays: Sequence[str], flags: Sequence[tuple[str, str]], root: Path
) -> list[PlannedRun]:
    """Every run once, seed by seed, so that a sweep cut short still fills whole tables.

    `overlays` and `flags` go to every run, and a flag replaces a grid's setting of that name.
    """
    sizes = ([g.recipes, g.games, g.seeds, *g.overrides.values()] for g in grids)
    if (count := sum(prod(map(len, axes)) for axes in sizes)) > _MOST_RUNS:
        raise InputError(f"This grid has {count:,} runs, and the most is {_MOST_RUNS:,}. Split it.")
    found = [
        (grid, experiment)
        for grid in grids
        for experiment in _experiments(grid, overlays, flags, root)
    ]
    labels = _labels([experiment for _, experiment in found])
    ordered = [
        ((turn, place), PlannedRun(experiment, labels[experiment.fingerprint], game, seed))
        for grid, experiment in found
        for (turn, seed), (place, game) in product(enumerate(grid.seeds), enumerate(grid.games))
    ]
    runs: dict[str, PlannedRun] = {}
    for _, run in sorted(ordered, key=lambda pair: pair[0]):
        runs.setdefault(run.name, run)
    return list(runs.values())


def _experiments(
    grid: Grid, overlays: Sequence[str], flags: Sequence[tuple[str, str]], root: Path
) -> Iterator[Experiment]:
    axes: Mapping[str, Sequence[str]] = {ROOT: [str(root)], **grid.overrides}
    axes = {key: values for key, values in axes.items() if key not in dict(flags)}
    for key, values in axes.items():
        if _is_free(key) and len(set(values)) > 1:
            raise InputError(f"{key} does not change a run's result, so give it one value.")
    for recipe in grid.recipes:
        configs = (recipe, *grid.overlays, *overlays)
        content = json.dumps([setting for name in configs for setting in _hashed_settings(name)])
        for values in product(*axes.values()):
            yield Experiment(configs, content, (*zip(axes, values, strict=True), *flags))


def _labels(experiments: Sequence[Experiment]) -> dict[str, str]:
    """A name for each fingerprint. Experiments that differ only in their files get a number."""
    labels: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for experiment in experiments:
        if experiment.fingerprint not in labels:
            label = ",".join([experiment.recipe, *map("=".join, experiment.overrides)])
            counts[label] += 1
            suffix = f",{counts[label]}" if counts[label] > 1 else ""
            labels[experiment.fingerprint] = label + suffix
    return labels


def _is_free(key: str) -> bool:
    """Whether a setting is left out of a run's name, so that changing it repeats no run."""
    decides_a_run = key in (SEED, "data.seed", "trainer.devices", "trainer.num_nodes")
    return is_incidental(key) and not decides_a_run


def _hashed_settings(config: str) -> list[tuple[str, str]]:
    settings = comparable_settings(load_config(find_config(config)))
    return sorted((key, as_word(value)) for key, value in settings if not _is_free(key))
