"""How a command's weights were trained, as `reporting/provenance.py` reads it.

Checkpoints and summaries of the first release lack that record. Their notes name every change to
the data, the seed and the learning rate, so it is rebuilt by undoing these.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_atlas.errors import InputError
from lightning_atlas.recipes.experiment_keys import (
    ADDED_SETTINGS,
    SEED,
    as_word,
    comparable_settings,
    is_incidental,
)
from lightning_atlas.reporting.provenance import UNKNOWN_DATA, Stage, data_name
from lightning_atlas.reporting.summary import read_summary

_NOTE = re.compile(r"After step (\d+): (.*)\.", re.DOTALL)
_CHANGE = re.compile(r"([\w.]+) = .*? in place of (.*?)(?:; (?=[\w.]+ = )|$)", re.DOTALL)


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Omits added settings at their default, so that older runs, which lack them, match new."""
    settings = comparable_settings(config)
    return {key: value for key, value in settings if value not in (None, ADDED_SETTINGS.get(key))}


def stage_of(settings: Mapping[str, Any]) -> Stage:
    """Describe a command by its `flat_settings`."""
    words = {k: as_word(v) for k, v in settings.items() if k == "data.seed" or not is_incidental(k)}
    words["data"] = words.get("data", "").rpartition(".")[2]  # As notes spell a class.
    return {"data": data_name(words["data"], words), "fingerprint": None, "settings": words}


def unknown_training(steps: int | None) -> dict[str, Any]:
    stage = {"data": UNKNOWN_DATA, "fingerprint": None, "until_step": steps}
    return {"seed": None, "is_final": False, "stages": [stage]}


def training_from_notes(
    settings: Mapping[str, Any], notes: Iterable[str], steps: int
) -> dict[str, Any]:
    """`settings` are the `flat_settings` of the last command, and `steps` those of its weights."""
    is_final = steps == settings.get("trainer.max_steps")
    stages: list[Stage] = []
    settings = dict(settings)
    for note in reversed(list(filter(None, map(_NOTE.fullmatch, notes)))):
        if int(note[1]) < steps:  # Otherwise no step was taken with the changed settings.
            stages.insert(0, stage_of(settings) | {"until_step": steps})
            steps = int(note[1])
        for key, before in _CHANGE.findall(note[2]):
            settings = {k: v for k, v in settings.items() if not f"{k}.".startswith(f"{key}.")}
            with suppress(ValueError):
                before = json.loads(before)
            settings |= flat_settings({key: before})
    if steps:
        stages.insert(0, stage_of(settings) | {"until_step": steps})
    return {"seed": settings.get(SEED), "is_final": is_final, "stages": stages}


def run_ended_at(checkpoint: Path, steps: int | None) -> bool:
    """Whether the run that holds `checkpoint` finished at `steps`, as after an early stop."""
    try:
        return bool(read_summary(checkpoint.absolute().parent.parent)["budget"]["steps"] == steps)
    except InputError:
        return False
