"""Finding finished runs, and what tells one run's experiment from another's."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from lightning_atlas.errors import AtlasWarning, InputError, cannot_open
from lightning_atlas.recipes.experiment_keys import NAMING_KEYS
from lightning_atlas.reporting.scores import control_name
from lightning_atlas.results import Score
from lightning_atlas.runs.provenance import RELEASE, Training
from lightning_atlas.runs.record import SUMMARY_NAME, RunRecord
from lightning_atlas.runs.record_files import load_record

Item = TypeVar("Item")

# Scoring ignores the settings that start so. A checkpoint's values count, and not the command's.
_OF_TRAINING = (
    "model.",
    *("trainer.max_", "trainer.min_", "trainer.gradient_clip_", "trainer.accumulate_grad_batches"),
    *("trainer.limit_train_", "trainer.val_check_", "trainer.check_val_", "trainer.sync_batchnorm"),
)
# These decide how batches are drawn from the data, and leave its fingerprint as it is.
_OF_DRAWING = {
    f"data.{name}"
    for name in ("seed", "batch_size", "window", "stride", "lag", "min_lag", "frame_stack", "noise")
}


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    record: RunRecord
    settings: dict[str, str]
    """Everything that can change the result, except the seed and `data`."""
    overrides: tuple[str, ...]
    """What was typed after the recipe, and the marks of its weights."""
    data: str
    """The benchmark's task, the environment, the user's path, or the kind of data."""
    seed: int | str | None
    """The seed of its training, or `run/data` if the data had a different seed."""

    @cached_property
    def scores(self) -> dict[str, Score]:
        return self.record.scores()

    @property
    def experiment(self) -> Hashable:
        return self.record.split, frozenset(self.settings.items())


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """The finished runs in or under `paths`, each once. A warning names those left out."""
    folders: dict[Path, Path] = {}
    for path in paths:
        if not (found := list(_run_folders(path))):
            raise InputError(f"There is no run in {path}. Name a folder that `fit` wrote to.")
        folders |= {folder.resolve(): folder for folder in found}
    records = {f: load_record(f) for f in folders.values() if (f / SUMMARY_NAME).is_file()}
    if unfinished := ", ".join(str(folder) for folder in folders.values() if folder not in records):
        if not records:
            raise InputError(f"No run has finished: there is no {SUMMARY_NAME} in {unfinished}.")
        warnings.warn(f"Not finished, and left out: {unfinished}.", AtlasWarning, stacklevel=2)
    records = _without_superseded(records)
    contents: dict[Hashable, set[str | None]] = {}
    spellings: dict[str, str] = {}
    for record in records.values():
        for stage in (*record.training.stages, record.scored_on):
            if stage.fingerprint and "data.path" in stage.settings:
                stage.data = spellings.setdefault(stage.fingerprint, stage.data)
        contents.setdefault(_source(record), set()).add(record.scored_on.fingerprint)
    releases = {record.scored_on.settings.get(RELEASE) for record in records.values()}
    runs = [
        _run(folder, record, len(contents[_source(record)] - {None}) > 1, len(releases) > 1)
        for folder, record in records.items()
    ]
    alike = grouped(runs, lambda run: (run.experiment, run.data))
    return [run for own in alike for run in _told_by_arrays(own)]


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _without_superseded(records: dict[Path, RunRecord]) -> dict[Path, RunRecord]:
    """Where `test` chose an earlier checkpoint of a fit, that is the run's result.

    Otherwise a table of validation scores would have just the seeds that got worse at the end.
    """

    def origin(record: RunRecord) -> Training:
        stages = [replace(stage, until_step=None) for stage in record.training.stages]
        return replace(record.training, stages=stages)

    def gave_way(fit: RunRecord) -> bool:
        is_untested = fit.split == "val" and fit.training.seed is not None and not fit.commands
        own = origin(fit)
        return is_untested and any(own == other and w != fit.weights for other, w in tested)

    tests = (own for own in records.values() if own.split == "test" and not own.trained_on)
    tested = [(origin(record), record.weights) for record in tests]
    return {folder: record for folder, record in records.items() if not gave_way(record)}


def _told_by_arrays(runs: list[Run]) -> Iterator[Run]:
    """Other arrays are other data, unless each seed has its own, as when it draws its splits."""
    stages = ([*run.record.training.stages[-1:], run.record.scored_on] for run in runs)
    arrays = ["-".join(str(stage.arrays)[:4] for stage in own) for own in stages]
    if (count := len(set(arrays))) == 1:
        yield from runs
        return
    seeds = [run.seed for run in runs]
    if count == len(set(seeds)) == len(set(zip(arrays, seeds, strict=True))):
        arrays = ["by_seed"] * len(runs)
    for run, word in zip(runs, arrays, strict=True):
        settings, overrides = run.settings | {"arrays": word}, (*run.overrides, f"arrays={word}")
        yield replace(run, settings=settings, overrides=overrides)


def _run_folders(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        raise InputError(f"There is no folder {path}. Name a run's folder, or a folder of runs.")
    seen: set[Path] = set()
    for name, inner, files in os.walk(path, onerror=_left_out, followlinks=True):
        folder = Path(name)
        inner[:] = sorted(sub for sub in inner if not sub.startswith(".") and sub != "wandb")
        has_started = "metrics.csv" in files or "checkpoints" in inner
        if folder.resolve() in seen:  # Symbolic links can form a cycle.
            inner.clear()
        elif SUMMARY_NAME in files or ("config.yaml" in files and has_started):
            yield folder
        seen.add(folder.resolve())


def _left_out(error: OSError) -> None:
    warnings.warn(f"{cannot_open(error)} Its runs are left out.", AtlasWarning, stacklevel=2)


def _source(record: RunRecord) -> Hashable:
    """Runs with the same source would have the same fingerprint, had the files not changed."""
    settings = record.scored_on.settings.items()
    chosen = (item for item in settings if item[0].startswith(("data.", RELEASE)))
    return record.scored_on.data, frozenset(item for item in chosen if item[0] not in _OF_DRAWING)


def _run(folder: Path, record: RunRecord, names_contents: bool, names_release: bool) -> Run:
    scored, stages = record.scored_on, record.training.stages
    trained = (stages and stages[-1].settings) or scored.settings
    marks = _marks(record)
    if record.seed is None:  # It may repeat another run or not, so it gets its own row.
        marks["run"] = str(folder)
    if names_release and RELEASE in scored.settings:
        marks[RELEASE] = scored.settings[RELEASE]
    settings = _settings(record, trained) | marks
    typed = (word for word in record.overrides if not word.startswith("data.env="))
    overrides = *typed, *(f"{key}={word}" for key, word in marks.items())
    name = settings.pop("data.env", scored.data)  # Like a game, it names the data and not the row.
    contents = f" (contents {(scored.fingerprint or 'unknown')[:8]})" if names_contents else ""
    seed, data_seed = record.training_seed, trained.get("data.seed", "null")
    seeds = seed if data_seed in ("null", str(seed)) else f"{seed}/{data_seed}"
    return Run(folder, record, settings, overrides, name + contents, seeds)


def _settings(record: RunRecord, trained: dict[str, str]) -> dict[str, str]:
    """The settings of scoring, with those that the weights were trained with."""
    scored = record.scored_on.settings
    settings = {key: word for key, word in scored.items() if not key.startswith(_OF_TRAINING)}
    for key, word in trained.items():
        if key.startswith(_OF_TRAINING):
            settings[key] = word
        elif word != scored.get(key) and (key == "data.batch_size" or not key.startswith("data")):
            settings[f"trained.{key}"] = word  # Other data is told by the mark `trained_on`.
    settings["control"] = control_name(record)
    settings["global_batch_size"] = str(record.budget.global_batch_size)
    if record.trained_on:
        contents = ((stage.fingerprint or "")[:8] for stage in record.training.stages)
        settings["trained_contents"] = ",".join(contents)
    left_out = (*NAMING_KEYS, "data.seed")
    return {key: word for key, word in settings.items() if key not in left_out and word != "null"}


def _marks(record: RunRecord) -> dict[str, str]:
    """What tells these weights from those of a plain run with its settings."""
    marks, stages = {}, record.training.stages
    if record.trained_on:
        marks["trained_on"] = record.trained_on
    if record.training.after_fit:
        marks["after_fit"] = record.training.after_fit
    if label := record.data.get("not_held_out"):
        marks["not_held_out"] = f"({label})"
    for stage, following in pairwise(stages):
        if changed := stage.other_training(following):
            marks[f"until_step_{stage.until_step}"] = f"({', '.join(changed)})"
    if record.budget.steps is None or not all(stage.settings for stage in stages):
        marks["weights"] = str(record.weights or record.checkpoint)
    elif not record.training.is_final:
        marks["step"] = str(record.budget.steps)
    if (processes := record.hardware.get("processes", 1)) > 1:
        marks["processes"] = str(processes)
    return marks
