"""What our loaders say of their data, for a Trainer that is given them without their DataModule."""

from typing import Any

from lightning import Trainer

from lightning_atlas.contracts import PREPARATION_KEY, CarriesPreparation, merged_history
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import as_combined, datamodule_of

History = list[dict[str, Any]]
_SCALING = "features", "centres", "scales", "centre", "scale"


def history_in_fit(history: History, trainer: Trainer) -> History:
    """Our DataModules add their own entry. On other data, the last fit's scaling ends."""
    if isinstance(datamodule_of(trainer), CarriesPreparation):
        return history
    if entries := _entries(trainer.train_dataloader):
        return merged_history([*history, *entries])
    return [*history[:-1], history[-1] | {PREPARATION_KEY: {}}] if history else []


def require_same_preparation(history: History | None, loaders: Any) -> None:
    """A loader cannot follow the last fit, so the scaling of any fit will do."""
    if not history:
        return
    for entry in _entries(loaders):
        (kind,) = entry[PREPARATION_KEY]
        known = [_scaling(earlier, kind) for earlier in history]
        if known[-1] and _scaling(entry, kind) not in known:
            raise InputError(
                "The loader's data is scaled by its own statistics, and not as in training. "
                f"Give the Trainer the {kind} itself, in place of its loader."
            )


def _scaling(entry: dict[str, Any], kind: str) -> dict[str, Any]:
    state = entry.get(PREPARATION_KEY, {}).get(kind, {})
    return {name: state[name] for name in _SCALING if name in state}


def _entries(loaders: Any) -> History:
    each = as_combined(loaders).flattened
    return [own.history_entry for own in each if hasattr(own, "history_entry")]
