"""What can be learned about the training data of a checkpoint that has no record of it."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_atlas.data.history.inventory import FORMAT, HISTORY_KEY, Entry, fingerprint
from lightning_atlas.errors import InputError
from lightning_atlas.runs.record import RUN_KEY, SUMMARY_NAME
from lightning_atlas.storage import load_tensors


def history_of(path: str | Path | None) -> list[Entry]:
    """The record of any of our DataModules in a checkpoint, or else what its run stored.

    That is the data's settings in the checkpoint, and its counts in the run's `summary.json`.
    """
    facts: dict[str, Any] = {}
    if path is not None:
        with suppress(InputError):
            checkpoint = load_tensors(path, mmap=True)
            for state in checkpoint.values():
                if isinstance(state, dict) and state.get(HISTORY_KEY):
                    return copy.deepcopy(state[HISTORY_KEY])  # So that the file isn't held open.
            settings = checkpoint.get(RUN_KEY, {}).get("settings", {})
            facts |= (settings.get("data") or {}).get("init_args", {})
            if facts.get("seed") is None:
                facts["seed"] = settings.get("seed_everything")
        with suppress(OSError, ValueError, KeyError):
            summary = json.loads((Path(path).resolve().parent.parent / SUMMARY_NAME).read_bytes())
            facts |= summary["data"]
            if facts.get("seed") is None:
                facts["seed"] = summary["seed"]
    return [{"format": FORMAT, "id": fingerprint(json.dumps(facts).encode()), "facts": facts}]


def is_same_path(facts: Mapping[str, Any], path: Path | None) -> bool:
    stored = facts.get("path")
    return bool(stored and path and Path(stored).expanduser().resolve() == path.resolve())


def require_unchanged(facts: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse a setting or a count that differs from the run's, since it moves the splits."""
    if changes := [
        f"{name} is {value} and was {facts[name]}"
        for name, value in now.items()
        if facts.get(name, value) != value
    ]:
        raise moved_splits("; ".join(changes))


def moved_splits(change: str) -> InputError:
    return InputError(
        f"The splits are not those of the training run ({change}), and its checkpoint has no "
        "record of what it was trained on, so that could now be scored as held out. Use the "
        "run's data and settings, or train again. Give wholly new data a new path and new names."
    )
