"""Finding finished runs, and reading what each one was."""

import os
import shlex
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.recipes.config_files import load_config
from lightning_atlas.recipes.experiment_keys import (
    ADDED_SETTINGS,
    GAME,
    as_word,
    comparable_settings,
    is_incidental,
    plain_key,
)
from lightning_atlas.recipes.finding import find_config
from lightning_atlas.reporting.compare.groups import Run
from lightning_atlas.reporting.summary import SUMMARY_NAME, is_from_python, read_summary

_DATA_KEYS = (GAME, "data.path", "data.k")  # These say what the task is, and get a column.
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
    if "weights" in settings:  # Of a run from Python whose training is unknown.
        overrides.append(f"weights={settings['weights']}")
    if (processes := summary["hardware"]["processes"]) > 1:
        settings["processes"] = str(processes)
        overrides.append(f"processes={processes}")
    return Run(
        folder=folder,
        summary=summary,
        settings={key: value for key, value in settings.items() if key not in _DATA_KEYS},
        overrides=" ".join(overrides),
        data=_data_name(summary, settings),
        data_seed=saved.get("data.seed"),
        finished=(folder / SUMMARY_NAME).stat().st_mtime,
    )


def _data_name(summary: dict[str, Any], settings: dict[str, str]) -> str:
    name = summary["data_module"].removesuffix("DataModule")
    if "data.k" in settings:
        name += f" k={settings['data.k']}"
    # Take the game from the summary, which spells it the same way whatever the user typed.
    return summary["data"].get("game") or settings.get("data.path") or name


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
    # Omit added settings at their default, so that older runs, which lack them, group with new.
    settings = comparable_settings(config)
    return {key: value for key, value in settings if value not in (None, ADDED_SETTINGS.get(key))}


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
