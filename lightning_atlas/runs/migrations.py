"""What earlier releases stored, turned into today's record as it is loaded. No file is changed.

Format 1 kept only each metric's name and value, so this file alone reads meaning from names.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml

from lightning_atlas.contracts import Benchmark
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.experiment_keys import as_word
from lightning_atlas.recipes.overrides import overrides_of
from lightning_atlas.results import RANDOM_WEIGHTS, Difference, Result, Score
from lightning_atlas.runs.provenance import RELEASE, UNKNOWN_DATA, Stage, Training
from lightning_atlas.runs.record import OWN_HEADLINE, OWN_METRICS, RUN_KEY, SUMMARY_NAME
from lightning_atlas.storage import run_folder_of

Stored = dict[str, Any]

_MOVED_CLASS = re.compile(
    r"\b(lightning_atlas\.data)\.(cifar10|image_folder|manifolds|regions|sequence)(?=\.[A-Z])"
)
_LATER_SWITCHES = {"specialise": (".DIMUA", ".SimCLRUA"), "foreground": (".DIMUA", ".STDIM")}
"""Arguments that older runs lack. They were off."""
_RESUMED = re.compile(r"After step (\d+): (.*)\.", re.DOTALL)
_CHANGE = re.compile(r"([\w.]+) = .*? in place of (.*?)(?:; (?=[\w.]+ = )|$)", re.DOTALL)
_HIGHER_IS_BETTER = re.compile(
    r"(.*/)?((f1|accuracy|auc|r2)(_by_episode)?(/.*)?|alignment|held_out_mean|adjusted_rand_index)"
)
_LOWER_IS_BETTER = re.compile(r".*/(mse(/.*)?|eigenvalue_error)")
_HEADLINES = (
    r"([\w-]+/)?probe/({main}|r2)",
    r"([\w-]+/)?whitened_probe/({main}|r2)",
    r"\w+/(eigenvalue_error|alignment)",
    r"\w+/held_out_mean",
)
_ORIGINS = {"transfer": "as saved", "adapted": "adapted without labels", "refitted": "refitted"}
_GYM_DECORATION = re.compile(r"^(ale_py:)?ale/|(-ram)?(noframeskip|deterministic)?(-v\d+)?$")
_CHANGED_GAMES = ("pitfall", "pong", "qbert", "seaquest", "spaceinvaders")


def with_current_classes(stored: Any) -> Any:
    """A config, or its text, with each class that has moved under its present path."""
    if isinstance(stored, dict):
        return {key: with_current_classes(value) for key, value in stored.items()}
    if isinstance(stored, list):
        return list(map(with_current_classes, stored))
    return _MOVED_CLASS.sub(r"\1", stored) if isinstance(stored, str) else stored


def of_summary(old: Stored, folder: Path) -> Stored:
    commands = [*old.get("earlier_commands", ()), old["command"]] if old["command"] else []
    config = _config_in(folder) if commands else {}
    new = _of_run(old | {"commands": commands}, config, old["budget"]["steps"])
    release = old["versions"]["lightning-atlas"] if "training" in old else "first_release"
    # Probes and controls have been corrected since, so these scores are another experiment's.
    for stage in (new["scored_on"], *new["training"].stages):
        stage.settings |= {RELEASE: release} if stage.settings else {}
    title = old["data"].get("game") or old["data"].get("env")
    is_other = new["training"].data_other_than(new["scored_on"]) not in (None, UNKNOWN_DATA)
    is_scoring = old["command"].split()[1:2] not in ([], ["fit"])
    scored = config.get("ckpt_path") if is_scoring else None
    if "training" not in old:
        ended = bool(scored) and run_ended_at(Path(str(scored)), old["budget"]["steps"])
        new["training"].is_final |= ended or not is_scoring
    return new | {
        "checkpoint": scored and str(Path(scored).absolute()),
        "data": old["data"] | ({"title": title} if title else {}),
        "benchmark": _benchmark(old),
        "results": _results(old, "refitted" if is_other else ""),
        "run_warnings": old["warnings"],
    }


def of_checkpoint(checkpoint: Mapping[str, Any]) -> Stored:
    old, steps = checkpoint[RUN_KEY], checkpoint.get("global_step")
    budget = checkpoint.get("callbacks", {}).get("RunRecord", {})
    new = _of_run(old, old["settings"], steps)
    for stage in new["training"].stages:
        stage.fingerprint = None  # Today's of the same data differs, so only names can be compared.
    return new | {"budget": budget}


def run_ended_at(checkpoint: Path, steps: int | None) -> bool:
    """Whether the run that holds `checkpoint` finished at `steps`, as after an early stop."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((run_folder_of(checkpoint) / SUMMARY_NAME).read_bytes())
        return bool(summary["budget"]["steps"] == steps)
    return False


def _config_in(folder: Path) -> Stored:
    with suppress(OSError, yaml.YAMLError):
        if isinstance(config := yaml.safe_load((folder / "config.yaml").read_bytes()), dict):
            return config
    raise InputError(f"{folder / 'config.yaml'} is missing or damaged. Restore it.")


def _of_run(old: Stored, config: Stored, steps: int | None) -> Stored:
    """What summaries and checkpoints have in common."""
    config = with_current_classes(config if old["commands"] else _python_config(old))
    model = config.get("model") or {}
    for switch, classes in _LATER_SWITCHES.items():
        if old["commands"] and model.get("class_path", "").endswith(classes):
            model["init_args"].setdefault(switch, False)
    present = Stage.of(config, _game(Stage.of(config).settings.get("data.game")))

    def stage(stored: Stored) -> Stage:
        settings = stored.get("settings", {})  # It left out those that were null, or were added.
        if "arguments" in stored:  # From Python. A digest compares only with another digest.
            settings = {k: v for k, v in present.settings.items() if not k.startswith("data.")}
            for key, word in stored["arguments"].items():
                settings[f"{key}_digest" if re.fullmatch("[0-9a-f]{8}", word) else key] = word
        elif settings:
            off = {f"model.{switch}" for switch in _LATER_SWITCHES}
            blank = {key: "false" if key in off else "null" for key in present.settings}
            settings = blank | with_current_classes(settings)
        return Stage(stored["data"], stored["fingerprint"], settings, stored.get("until_step"))

    if "training" in old:
        stages = list(map(stage, old["training"]["stages"]))
        training = Training(old["training"]["seed"], old["training"]["is_final"], stages)
    else:
        training = _training_from_notes(present, old["notes"], steps or 0, config)
    return old | {
        "config": config,
        "overrides": overrides_of(old["commands"]),
        "training": training,
        "scored_on": stage(old["scored_on"]) if old.get("scored_on") else present,
        "metrics": {k: v for k, v in old["metrics"].items() if v is not None},
        "run_notes": old["notes"],
    }


def _game(name: str | None) -> str:
    """The first release kept it as it was typed."""
    return re.sub(r"['’]s\b|[\W_]", "", _GYM_DECORATION.sub("", (name or "").strip().casefold()))


def _python_config(old: Stored) -> Stored:
    config, scored_on = dict(old.get("observed", {})), old.get("scored_on", {})
    data, given = config.pop("data", None), scored_on.get("arguments", {})
    if data and "data.intensity_range" not in given:  # That was kept only as a digest.
        arguments = {k: v for k, v in data.items() if f"data.{k}" in given or k == "seed"}
        data = {"class_path": data["class_path"], "init_args": arguments}
    others = {"data_attributes": old.get("observed", {}).get("data", {}).get("others")}
    data = scored_on.get("data_module", data)
    return config | ({"data": data} | others if data else {})


def _training_from_notes(last: Stage, notes: list[str], steps: int, config: Stored) -> Training:
    """The first release noted each change on resuming, so undoing these gives the stages."""
    settings = last.settings | {"seed_everything": as_word(config.get("seed_everything"))}
    training = Training(is_final=str(steps) == settings.get("trainer.max_steps"))

    def stage() -> Stage:
        return replace(Stage.of(settings, _game(settings.get("data.game"))), until_step=steps)

    for note in reversed(list(filter(None, map(_RESUMED.fullmatch, notes)))):
        if int(note[1]) < steps:  # Otherwise no step was taken with the changed settings.
            training.stages.insert(0, stage())
            steps = int(note[1])
        for key, before in _CHANGE.findall(note[2]):
            settings = {k: v for k, v in settings.items() if not k.startswith(f"{key}.")}
            settings[key] = before.replace(", ", ",") if before.startswith("[") else before
    training.stages[:0] = [stage()] if steps else []
    training.seed = json.loads(settings["seed_everything"])
    return training


def _benchmark(old: Stored) -> Benchmark | None:
    if old["data_module"] == "CIFAR10DataModule":
        return Benchmark("CIFAR-10", training_pairs=1_000 * 50_000)
    if old["data_module"] != "AtariARIDataModule":
        return None
    game, published = old["data"]["game"], old["data"].get("published_f1")
    names = {"st_dim": "ST-DIM", "random_cnn": "random encoder"} if published else {}
    caution = f"The published scores are of other variables: those of {game} changed after 2019."
    return Benchmark(
        name="AtariARI",
        task=game,
        task_kind="game",
        protocol="benchmark",
        metric="probe/f1_by_episode",
        scores={name: published[key] for key, name in names.items()},
        source="Anand et al., 2019",
        caution=caution if published and game in _CHANGED_GAMES else "",
        training_pairs=125_000 * 64,
    )


def _results(old: Stored, plain_origin: str) -> dict[str, dict[str, Stored]]:
    """All measurements' scores as one result, since format 1 did not say whose they were."""
    is_capped = any(note.startswith("probe was capped") for note in old["notes"])
    is_atari = old["data_module"] == "AtariARIDataModule"
    main = "f1_by_episode" if any("by_episode" in name for name in old["metrics"]) else "f1"
    patterns = [re.compile(p.format(main=main if is_atari else "accuracy")) for p in _HEADLINES]
    results = {}
    for split in ("val", "test"):
        prefix, metrics = f"{split}/", old["metrics"].items()
        named = {k.removeprefix(prefix): v for k, v in metrics if k.startswith(prefix)}
        values = named | old.get("splits", {}).get(split, {})
        measured, own = Result(control=RANDOM_WEIGHTS), Result()
        for name in (name for name in values if not name.startswith("untrained/")):
            error = old.get("difference_errors", {}).get(f"{split}/{name}")
            is_own = name.partition("/")[0] == "loss" or "/" not in name
            origins = [_ORIGINS[part] for part in name.split("/") if part in _ORIGINS]
            places = [place for place, pattern in enumerate(patterns) if pattern.fullmatch(name)]
            (own if is_own else measured).scores[name] = Score(
                values[name],
                higher_is_better=_direction(name),
                headline=OWN_HEADLINE if "/" not in name else min(places, default=None),
                control=values.get(f"untrained/{name}"),
                difference=Difference(**error) if error else None,
                origin="" if is_own else next(iter(origins), plain_origin),
                follows_benchmark=is_atari and not is_capped and name == "probe/f1_by_episode",
            )
        if values:
            results[split] = {"measurements": asdict(measured), OWN_METRICS: asdict(own)}
    for found in list(results.values())[-1:]:
        found["measurements"]["tables"] = old["tables"]
    return results


def _direction(name: str) -> bool | None:
    if _LOWER_IS_BETTER.fullmatch(name):
        return False
    return True if _HIGHER_IS_BETTER.fullmatch(name) else None
