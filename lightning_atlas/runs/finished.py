"""Finding finished runs, and reading what each one was."""

import os
import re
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.experiment_keys import (
    GAME,
    as_word,
    comparable_settings,
    is_incidental,
    plain_key,
)
from lightning_atlas.recipes.finding import find_config
from lightning_atlas.reporting.compare.groups import Run
from lightning_atlas.reporting.provenance import (
    other_training,
    pretraining_label,
    stages_of,
    trained_on,
)
from lightning_atlas.reporting.summary import SUMMARY_NAME, is_from_python, read_summary
from lightning_atlas.runs.training_history import (
    flat_settings,
    run_ended_at,
    stage_of,
    training_from_notes,
    unknown_training,
)

_DATA_KEYS = (GAME, "data.path", "data.k")  # These say what the task is, and get a column.
# Settings that scoring ignores, so that a checkpoint's values count and not the command's.
_OF_TRAINING = re.compile(
    r"model\..*|trainer\.((max|min)_\w+|gradient_clip_\w+|accumulate_grad_batches"
    r"|limit_train_batches|val_check_interval|check_val_every_n_epoch|sync_batchnorm)"
)
_MOST_NAMED = 5
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # Ten times as fast, over many runs.


def find_runs(paths: Iterable[Path]) -> list[Run]:
    """The finished runs in or under `paths`, each once. A warning names those left out."""
    folders: dict[Path, Path] = {}
    for path in paths:
        found = list(_run_folders(path))
        if not found:
            raise InputError(f"There is no run in {path}. Name a folder that `fit` wrote to.")
        folders |= {folder.resolve(): folder for folder in found}
    has_summary = {folder: (folder / SUMMARY_NAME).is_file() for folder in folders.values()}
    finished = [folder for folder in has_summary if has_summary[folder]]
    if unfinished := [str(folder) for folder in has_summary if not has_summary[folder]]:
        more = len(unfinished) - _MOST_NAMED
        named = ", ".join(unfinished[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
        if not finished:
            raise InputError(f"No run has finished: there is no {SUMMARY_NAME} in {named}.")
        warnings.warn(f"Not finished, and left out: {named}.", AtlasWarning, stacklevel=2)
    matters = cache(_changes_the_experiment)  # A thousand runs may name one overlay.
    return [_read_run(folder, matters) for folder in finished]


def _read_run(folder: Path, overlay_matters: Callable[[str], bool]) -> Run:
    summary = read_summary(folder)
    if is_from_python(summary):
        saved = {k: v for k, v in comparable_settings(summary["observed"]) if v is not None}
        if summary["seed"] is None:  # It may repeat another run or not, so it gets its own row.
            saved["run"] = str(folder)
    else:
        saved = _saved_settings(folder)
    settings = {key: as_word(value) for key, value in saved.items() if not is_incidental(key)}
    commands = [*summary.get("earlier_commands", ()), summary["command"]]
    overrides = _overrides(commands, overlay_matters)
    lacking: list[str] = []
    is_of_first_release = "training" not in summary
    if is_of_first_release and not is_from_python(summary):
        summary |= _derived_entries(summary, saved)
        if not _trains(summary) and any(k in ("config", "c") for k, _ in _flags(commands[-1])):
            # Its config.yaml began from a recipe, so it may lack what training was given.
            own = _overrides(commands[-1:], overlay_matters)
            lacking = [word for word in overrides if word not in own]
    data = _data_name(summary, settings)
    last_stage = (stages_of(summary) or [{}])[-1]
    trained = last_stage.get("settings")
    if trained and not is_from_python(summary):
        settings = _as_trained(settings, trained)
    elif trained_on(summary) and "arguments" in summary["scored_on"]:
        scored = summary["scored_on"]["arguments"].items()  # `settings` has the training data's.
        settings |= {f"scored.{key}": word for key, word in scored if key not in _DATA_KEYS}
    if lacking:
        settings["trained_with"] = " ".join(lacking)
    marks = _marks(summary, saved)
    return Run(
        folder=folder,
        summary=summary,
        settings={key: value for key, value in settings.items() if key not in _DATA_KEYS} | marks,
        overrides=" ".join([*overrides, *(f"{key}={word}" for key, word in marks.items())]),
        data=data,
        data_seed=(trained or saved).get("data.seed"),
        finished=(folder / SUMMARY_NAME).stat().st_mtime,
        is_of_first_release=is_of_first_release,
    )


def _trains(summary: dict[str, Any]) -> bool:
    return summary["command"].split()[1:2] not in (["test"], ["validate"])


def _derived_entries(summary: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """What a summary of the first release would say of its weights, if it were written now."""
    steps = summary["budget"]["steps"] or 0
    training = training_from_notes(
        {"seed_everything": summary["seed"]} | saved, summary["notes"], steps
    )
    if _trains(summary):
        training |= {"is_final": True, "seed": summary["seed"]}  # Resuming keeps the seed.
    elif steps and not summary.get("earlier_commands"):  # The checkpoint is from Python.
        training = unknown_training(steps)
    elif "ckpt_path" in saved:
        training["is_final"] |= run_ended_at(Path(saved["ckpt_path"]), steps)
    return {"training": training, "scored_on": stage_of(saved)}


def _as_trained(settings: dict[str, str], trained: dict[str, str]) -> dict[str, str]:
    """The settings of the scoring command, with those that its weights were trained with."""
    merged = {key: word for key, word in settings.items() if not _OF_TRAINING.fullmatch(key)}
    for key in trained.keys() | settings.keys():
        is_data = key.partition(".")[0] == "data" and key != "data.batch_size"
        if _OF_TRAINING.fullmatch(key) and key in trained:
            merged[key] = trained[key]
        elif not is_data and trained.get(key) != merged.get(key):
            merged[f"trained.{key}"] = trained.get(key, "null")
    return merged


def _marks(summary: dict[str, Any], saved: dict[str, Any]) -> dict[str, str]:
    """What tells these weights from those of a plain run with its config. Rows show all of it."""
    marks = {}
    stages, steps = stages_of(summary), summary["budget"]["steps"]
    if trained := trained_on(summary):
        marks["trained_on"] = trained
    if label := pretraining_label(summary):
        marks["not_held_out"] = f"({label})"
    for stage, following in pairwise(stages):
        if changed := other_training(stage, following):
            marks[f"until_step_{stage['until_step']}"] = f"({', '.join(changed)})"
    if "weights" in saved:  # Of a run from Python whose training is unknown.
        marks["weights"] = saved["weights"]
    elif not is_from_python(summary) and any("settings" not in stage for stage in stages):
        marks["weights"] = summary.get("weights") or str(saved.get("ckpt_path"))
    elif "training" in summary and not summary["training"]["is_final"] and steps is not None:
        marks["step"] = str(steps)
    if (processes := _training_processes(summary)) > 1:
        marks["processes"] = str(processes)
    return marks


def _training_processes(summary: dict[str, Any]) -> int:
    """A checkpoint may be scored on another number, but its global batch tells."""
    if not _trains(summary) and stages_of(summary):
        trained = stages_of(summary)[-1].get("settings", {})
        with suppress(KeyError, TypeError, ValueError):
            batch = int(trained["data.batch_size"])
            batch *= int(trained.get("trainer.accumulate_grad_batches", 1))
            return summary["budget"]["global_batch_size"] // batch
    return summary["hardware"]["processes"]


def _data_name(summary: dict[str, Any], settings: dict[str, str]) -> str:
    settings = summary.get("scored_on", {}).get("arguments", settings)
    name = summary["data_module"].removesuffix("DataModule")
    if "data.k" in settings:
        name += f" k={settings['data.k']}"
    # Take the game from the summary, which spells it the same way whatever the user typed.
    played = summary["data"].get("game") or summary["data"].get("env")
    return played or settings.get("data.path") or name


def _run_folders(path: Path) -> Iterator[Path]:
    if path.is_file() and (path.parent / SUMMARY_NAME).is_file():
        yield path.parent  # As in `runs/*/summary.json`.
    elif not path.is_dir():
        raise InputError(f"There is no folder {path}. Name a run's folder, or a folder of runs.")
    seen: set[Path] = set()
    for name, inner, files in os.walk(path, followlinks=True):
        folder = Path(name)
        inner[:] = sorted(sub for sub in inner if not sub.startswith(".") and sub != "wandb")
        has_started = "metrics.csv" in files or "checkpoints" in inner
        if folder.resolve() in seen:  # Symbolic links can form a cycle.
            inner.clear()
        elif SUMMARY_NAME in files or ("config.yaml" in files and has_started):
            yield folder
        seen.add(folder.resolve())


def _saved_settings(folder: Path) -> dict[str, Any]:
    path = folder / "config.yaml"
    try:
        config = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError):
        config = None
    if not isinstance(config, dict):
        raise InputError(
            f"{path} is missing or damaged, so there is no telling which runs repeat this one. "
            "Restore it, or leave the run out."
        )
    return flat_settings(config)


def _overrides(commands: Iterable[str], overlay_matters: Callable[[str], bool]) -> list[str]:
    """The overlays and flags that changed the recipe. Of a repeated flag, the last counts."""
    overlays: list[str] = []
    flags: dict[str, str] = {}
    for command in commands:
        pairs = list(_flags(command))
        configs = [value for key, value in pairs if key in ("config", "c")]
        overlays += [name for name in configs[1:] if overlay_matters(name)]
        for key, word in pairs:
            if key not in ("config", "c"):
                given = comparable_settings(_structure(word), key)
                flags |= {name: as_word(value) for name, value in given if _is_override(name)}
    return [*dict.fromkeys(overlays), *(f"{key}={flags[key]}" for key in sorted(flags))]


def _flags(command: str) -> Iterator[tuple[str, str]]:
    words = iter(shlex.split(command))
    for word in words:
        if word.startswith("-"):
            flag, is_joined, value = word.partition("=")
            yield plain_key(flag), value if is_joined else next(words, "")


def _structure(word: str) -> Any:
    """A flag's value, parsed as YAML if it holds several settings."""
    if "{" in word:
        with suppress(yaml.YAMLError):
            if isinstance(value := yaml.safe_load(word), dict | list):
                return value
    return word


def _is_override(key: str) -> bool:
    return not is_incidental(key) and key not in _DATA_KEYS


def _changes_the_experiment(overlay: str) -> bool:
    try:
        content = load_config(find_config(overlay))
    except (InputError, yaml.YAMLError):
        return True  # The overlay is missing or unreadable by now, so assume that it mattered.
    return any(_is_override(key) for key, _ in comparable_settings(content))
