"""What a summary says of its weights: how they were trained, and whether on the scored data.

`summary["scored_on"]` and each of `summary["training"]["stages"]` describe a data set:

- `data`: its name, which is a game, a path or a class;
- `fingerprint`: a hash of the contents at its path, or None;
- `settings`, a command's config by dotted key, or `arguments`, those of a DataModule in Python.

A stage also has `until_step`. A resumed run starts a new stage if it trains in another way.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

Stage = dict[str, Any]
UNKNOWN_DATA = "unknown data"
_GYM_DECORATION = re.compile(r"^(ale_py:)?ale/|(-ram)?(noframeskip|deterministic)?(-v\d+)?$")
_DRAWS_BATCHES = "negatives_from|pretrain_on_all"
_CHOOSES_DATA = re.compile(rf"data(\.(?!(batch_size|seed|game|path|k|{_DRAWS_BATCHES})$).*)?")
_CHANGES_TRAINING = re.compile(
    rf"model\..*|trainer\.(precision|gradient_clip_\w+)|data\.({_DRAWS_BATCHES})"
)


def data_name(class_path: str, settings: Mapping[str, str]) -> str:
    if game := settings.get("data.game"):
        # As data.atari spells it. Importing that would load torch, which `report` does without.
        return re.sub(r"['’]s\b|[\W_]", "", _GYM_DECORATION.sub("", game.strip().casefold()))
    name = class_path.rpartition(".")[2].removesuffix("DataModule")
    name += f" k={settings['data.k']}" if "data.k" in settings else ""
    return os.path.normpath(settings["data.path"]) if "data.path" in settings else name


def other_data(stage: Stage, other: Stage) -> str | None:
    """The data of `stage` in words, or None if `other` has the same data."""
    details = _differences(stage, other, _CHOOSES_DATA)
    has_same_name = stage["data"] == other["data"]
    is_same = has_same_name
    if stage["fingerprint"] and other["fingerprint"]:  # Files can be moved, or edited in place.
        is_same = stage["fingerprint"] == other["fingerprint"]
        if has_same_name and not is_same:
            details.append(contents(stage["fingerprint"]))
    if is_same and not details:
        return None
    return f"{stage['data']} ({', '.join(details)})" if details else stage["data"]


def other_training(stage: Stage, other: Stage) -> list[str]:
    """The settings, such as the learning rate, with which `stage` trained and `other` did not."""
    return _differences(stage, other, _CHANGES_TRAINING)


def contents(fingerprint: str) -> str:
    return f"contents {fingerprint[:8]}"


def stages_of(summary: Mapping[str, Any]) -> list[Stage]:
    return summary.get("training", {}).get("stages", [])


def trained_on(summary: Mapping[str, Any]) -> str | None:
    """The data that the weights were trained on, or None if that is just the scored data."""
    scored = summary.get("scored_on", {})
    last_steps: list[tuple[str | None, int | None]] = []
    for stage in stages_of(summary):
        name = other_data(stage, scored)
        if last_steps and last_steps[-1][0] == name:
            last_steps.pop()
        last_steps.append((name, stage["until_step"]))
    if not any(name for name, _ in last_steps):
        return None
    earlier = [f"{name or scored['data']} until step {step}" for name, step in last_steps[:-1]]
    return ", then ".join([*earlier, last_steps[-1][0] or scored["data"]])


def pretraining_label(summary: Mapping[str, Any]) -> str | None:
    """What must stand beside scores on rows that the weights were pretrained on."""
    return summary["data"].get("not_held_out")


def is_transferred(summary: Mapping[str, Any]) -> bool:
    """Whether it was trained on another game or data set, so that published scores don't apply."""
    return any(stage["data"] != summary["scored_on"]["data"] for stage in stages_of(summary))


def published_f1(summary: Mapping[str, Any]) -> dict[str, float] | None:
    return None if is_transferred(summary) else summary["data"].get("published_f1")


def training_seed(summary: Mapping[str, Any]) -> int | None:
    return summary["training"]["seed"] if stages_of(summary) else summary["seed"]


def seed_in_words(summary: Mapping[str, Any]) -> str:
    trained, scored = training_seed(summary), summary["seed"]
    if trained == scored:
        return "" if scored is None else f"seed {scored}"
    first = "an unknown seed" if trained is None else f"seed {trained}"
    return f"trained with {first}, scored with seed {scored}"


def _differences(stage: Stage, other: Stage, keys: re.Pattern[str]) -> list[str]:
    kind = "settings" if "settings" in stage else "arguments"
    if kind not in stage or kind not in other:
        return []
    values, others = stage[kind], other[kind]
    if keys.fullmatch("data") and values["data"] != others["data"]:
        return [values["data"]] if stage["data"] == other["data"] else []  # Another class.
    return [
        f"{key}={values.get(key, 'null')}"
        for key in sorted(values.keys() | others.keys())
        if keys.fullmatch(key) and values.get(key) != others.get(key)
    ]
