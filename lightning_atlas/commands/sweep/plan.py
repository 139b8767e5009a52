"""From grids to runs: their order, their arguments and their names."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import sha256
from itertools import chain, product
from math import prod
from operator import itemgetter
from pathlib import Path, PurePosixPath

from lightning_atlas.commands.sweep.file import Grid
from lightning_atlas.errors import InputError, as_command
from lightning_atlas.recipes import experiment_keys
from lightning_atlas.recipes.config_files import MAX_DEPTH, load_config
from lightning_atlas.recipes.experiment_keys import GAME, SEED, as_word, is_incidental
from lightning_atlas.recipes.finding import expand_home, find_config
from lightning_atlas.runs.record import SUMMARY_NAME

Flag = tuple[str, str]
_ROOT, _CHECKPOINT = "trainer.default_root_dir", "checkpoints/last.ckpt"
_MOST_RUNS, _LONGEST_NAME = 100_000, 80
_NAMES_CONFIG = re.compile(r"(trainer|model|data)=.*|model\..*\.ya?ml")
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)")


@dataclass(frozen=True)
class PlannedRun:
    """An experiment, which is a recipe with its overlays and flags, on one game and seed."""

    configs: tuple[str, ...]
    flags: tuple[Flag, ...]
    fingerprint: str
    """Changes with any setting that can change a result, even one inside a config."""
    label: str
    """The experiment's name in its sweep."""
    game: str | None = None
    seed: int | None = None

    @cached_property
    def name(self) -> str:
        """The name of the run's folder. The same run gets the same name on every machine."""
        game = re.sub(r"[\W_]", "", (self.game or "").casefold())
        digest = sha256(json.dumps([self.fingerprint, game, self.seed]).encode()).hexdigest()
        overrides = _overrides(self.flags)
        settings = [f"{key.split('.')[-1]}_{PurePosixPath(value).name}" for key, value in overrides]
        words = "-".join(filter(None, [Path(self.configs[0]).stem, game, *settings]))
        readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", words)[:_LONGEST_NAME].strip("._-")
        seed = "" if self.seed is None else f"seed{self.seed}"
        return "-".join(filter(None, [readable, seed, digest[:8]]))

    @property
    def folder(self) -> Path:
        return expand_home(_ROOT, dict(self.flags)[_ROOT]) / self.name

    @property
    def next_step(self) -> str:
        if (self.folder / SUMMARY_NAME).is_file():
            return "skip"
        return "resume" if (self.folder / _CHECKPOINT).is_file() else "start"

    def was_edited(self) -> bool:
        """Whether its configs have changed since it was planned, and so named."""
        return _fingerprint(self.configs, self.flags, _hashed_settings) != self.fingerprint

    def arguments(self) -> list[str]:
        """The arguments of `lightning-atlas` that start this run, or resume it."""
        checkpoint = self.folder / _CHECKPOINT if self.next_step == "resume" else None
        own = {GAME: self.game, SEED: self.seed, "run_name": self.name, "ckpt_path": checkpoint}
        flags = [*(("config", name) for name in self.configs), *self.flags, *own.items()]
        words = ((f"--{key}", str(value)) for key, value in flags if value is not None)
        return ["fit", *chain(*words)]

    def command(self) -> str:
        return as_command(*self.arguments())


def plan_runs(
    grids: Sequence[Grid], overlays: Sequence[str], flags: Sequence[Flag], root: Path
) -> list[PlannedRun]:
    """Every run once, seed by seed, so that a sweep cut short still fills whole tables.

    `overlays` and `flags` go to every run, and a flag replaces a grid's setting of that name.
    """
    sizes = ([g.recipes, g.games, g.seeds, *g.overrides.values()] for g in grids)
    if (count := sum(prod(map(len, axes)) for axes in sizes)) > _MOST_RUNS:
        raise InputError(f"This grid has {count:,} runs, and the most is {_MOST_RUNS:,}. Split it.")
    namesakes: dict[str, dict[str, int]] = {}  # Experiments that differ only in their files.
    ordered = []
    for grid in grids:
        for run in _experiments(grid, overlays, flags, root):
            numbers = namesakes.setdefault(run.label, {})
            number = numbers.setdefault(run.fingerprint, len(numbers) + 1)
            label = run.label if number == 1 else f"{run.label},{number}"
            for (i, seed), (j, game) in product(enumerate(grid.seeds), enumerate(grid.games)):
                ordered.append(((i, j), replace(run, label=label, game=game, seed=seed)))
    return list({run.name: run for _, run in sorted(ordered, key=itemgetter(0))}.values())


def _experiments(
    grid: Grid, overlays: Sequence[str], flags: Sequence[Flag], root: Path
) -> Iterator[PlannedRun]:
    axes = {_ROOT: (str(root),), **grid.overrides}
    axes = {key: values for key, values in axes.items() if key not in dict(flags)}
    for key, values in axes.items():
        if _is_free(key) and len(set(values)) > 1:
            raise InputError(f"{key} does not change a run's result, so give it one value.")
    read_once = cache(_hashed_settings)
    for recipe in grid.recipes:
        configs = (recipe, *grid.overlays, *overlays)
        for values in product(*axes.values()):
            own = (*zip(axes, values, strict=True), *flags)
            label = ",".join([Path(recipe).stem, *map("=".join, _overrides(own))])
            yield PlannedRun(configs, own, _fingerprint(configs, own, read_once), label)


def _fingerprint(
    configs: Sequence[str], flags: Sequence[Flag], read: Callable[..., list[Flag]]
) -> str:
    """The settings, also those in a file that one names, and the variables that they read."""
    own = [*chain(*map(read, configs))]
    content = json.dumps([*own, *_in_named_files([*own, *flags], read, Path())])
    text = json.dumps([content, _overrides(flags)])
    return text + "".join(repr(os.getenv(name)) for name in _VARIABLE.findall(text))


def _in_named_files(
    settings: list[Flag], read: Callable[..., list[Flag]], folder: Path
) -> Iterator[Flag]:
    for key, word in settings:
        names_config = _NAMES_CONFIG.fullmatch(f"{key}={word}") and key.count(".") < MAX_DEPTH
        # `Path.is_file` would raise on a long value, such as a whole model in braces.
        if names_config and os.path.isfile(path := folder / word):  # noqa: PTH113
            yield from (part := read(str(path), key))
            yield from _in_named_files(part, read, path.parent)


def _overrides(flags: Sequence[Flag]) -> list[Flag]:
    """The flags that change the result, in an order that does not depend on who set them."""
    return sorted((flag for flag in flags if not _is_free(flag[0])), key=itemgetter(0))


def _is_free(key: str) -> bool:
    """Whether a setting is left out of a run's name, so that changing it repeats no run."""
    decides_a_run = key in (SEED, "data.seed", "trainer.devices", "trainer.num_nodes")
    return is_incidental(key) and not decides_a_run


def _hashed_settings(config: str, part: str = "") -> list[Flag]:
    """Callbacks that are added to the list get other keys than those that replace it."""
    settings = experiment_keys.comparable_settings(own := load_config(find_config(config)), part)
    plus = "callbacks+." if "callbacks+" in str(own) else "callbacks."
    kept = ((key, value) for key, value in settings if not _is_free(key))
    return sorted((key.replace("callbacks.", plus), as_word(value)) for key, value in kept)
