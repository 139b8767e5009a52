"""The settings of a run that has no config file, read from its objects and laid out as one.

Numbers stay readable, and so do the plain arguments of our own classes. The rest goes into a
digest, since it can be long or hold secrets.
"""

import inspect
import json
import math
from collections.abc import Mapping, MutableSequence, Sequence, Sized
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from lightning import LightningModule, Trainer
from torch import Tensor, nn, strided
from torch.utils.data import DataLoader, Subset

from lightning_atlas.contracts import HasBenchmark, HasBudget, is_ours
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.runs.provenance import Stage

_DEEPEST, _MOST_ITEMS, _MOST_ENTRIES = 6, 100, 3
_INCIDENTAL = ("random_state", "num_workers", "trainer", "training", "data_history", "results")
"""Attributes that differ between the seeds of one experiment, as any `*seed` does."""
_TRAINER_SETTINGS = (
    *("max_steps", "max_epochs", "limit_train_batches", "accumulate_grad_batches", "precision"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
)


def of_model(module: LightningModule) -> dict[str, Any]:
    layers = [plain(layer) for layer in module.modules() if layer is not module]
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    sizes = [(weight.shape, weight.requires_grad) for weight in weights]
    hyperparameters = {k: v for k, v in module.hparams.items() if _matters(str(k))}
    own = () if is_ours(type(module)) else module.named_buffers()
    numbers = {name: value for name, value in own if _is_setting(value)}
    settings = plain(hyperparameters | numbers) | described(module)
    return settings | {"layers": digest([layers, sizes])}


def of_training(trainer: Trainer) -> dict[str, Any]:
    """Call it before training, or a checkpoint, has changed the optimizers."""
    groups = [
        plain(group | {"params": None, "optimizer": type(optimizer)})
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
    ]
    schedulers = [(described(c.scheduler), c.interval) for c in trainer.lr_scheduler_configs]
    rates = [group.get("initial_lr", group.get("lr")) for group in groups]
    optimizers = {"rates": rates, "optimizers": digest([groups, schedulers])}
    return {
        "model": of_model(trainer.lightning_module) | optimizers,
        "trainer": {name: plain(getattr(trainer, name)) for name in _TRAINER_SETTINGS},
    }


def of_data(data: object | None) -> dict[str, Any]:
    """Only the constructor's arguments say which data it is: `setup` may change the rest."""
    if data is None:
        return {}
    attributes = None if is_ours(type(data)) else digest(plain(data))
    return {"data": described(data, only_arguments=True), "data_attributes": attributes}


def stage_of(config: Mapping[str, Any], data: object | None) -> Stage:
    stage = Stage.of(config, data.benchmark().task if isinstance(data, HasBenchmark) else "")
    facts = data.budget() if isinstance(data, HasBudget) else {}
    stage.fingerprint = str(facts["fingerprint"]) if facts.get("fingerprint") else None
    stage.without_labels = facts.get("fingerprint_without_labels")
    return stage


def data_stage(trainer: Trainer) -> Stage:
    """One that has only the settings of the present call's data."""
    data = datamodule_of(trainer)
    return stage_of(of_data(data), data)


def described(value: object, only_arguments: bool = False) -> dict[str, Any]:
    """An object's class, its readable attributes, and a digest of its other public ones."""
    shows_all, attributes = is_ours(type(value)), dict(getattr(value, "__dict__", {}))
    if only_arguments or any(map(is_ours, type(value).__mro__)):
        names = [*inspect.signature(type(value).__init__).parameters]
        names += ["loaders"] if attributes.get("loaders") and not only_arguments else []
        given = {**getattr(value, "hparams", {}), **attributes.get("init_args", {}), **attributes}
        attributes = {name: given[name] for name in names if name in given}
    shown: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for name, attribute in attributes.items():
        if shows_all and _is_plain(attribute) and (only_arguments or _matters(name)):
            shown[name] = plain(attribute)
        elif _matters(name):
            is_readable = isinstance(attribute, int | float) or name == "path"
            (shown if is_readable else others)[name] = plain(attribute)
    return {"class_path": plain(type(value)), "init_args": shown, "others": digest(others)}


def arrays_in(*holders: object) -> str:
    """A hash of a sample of the large arrays in the user's own loaders and DataModules."""
    samples: list[Any] = []
    for holder in (holder for holder in holders if not is_ours(type(holder))):
        plain(holder, _DEEPEST + 4, samples)  # Arrays lie below all settings.
    return digest([*dict.fromkeys(map(digest, samples))])  # Several callbacks may hold one array.


def plain(value: Any, depth: int = _DEEPEST, samples: list[Any] | None = None) -> Any:
    """Any value as JSON data, without memory addresses.

    Of a large value only the size is kept. A part of it goes to `samples`, unless it is a list of
    row numbers.
    """
    inner = partial(plain, depth=depth - 1, samples=samples)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    if depth == 0 or nn.parameter.is_lazy(value):
        return plain(type(value))
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if math.prod(value.shape) <= _MOST_ENTRIES:
            return inner(value.tolist())
        if samples is not None and getattr(value, "layout", strided) == strided:
            samples.append(_some(_some(value, _MOST_ITEMS).reshape(-1), _MOST_ITEMS**2).tolist())
        return f"array {list(value.shape)}"
    if isinstance(value, Mapping):
        return {str(key): inner(entry) for key, entry in _entries(value).items()}
    is_config = isinstance(value, MutableSequence) and not isinstance(value, list)
    if is_config and len(value) <= _MOST_ITEMS and "${" in str(value):  # Others keep their text.
        return [inner(entry) for entry in _entries(value).values()]
    if isinstance(value, list | tuple | set | frozenset):
        if len(value) > _MOST_ITEMS:
            if samples is not None and isinstance(value, Sequence) and type(value[0]) is not int:
                samples.append(inner(_some(value, _MOST_ENTRIES)))
            return f"{len(value)} items"
        items = [inner(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    if isinstance(value, DataLoader):
        weights, rows = (getattr(value.sampler, name, None) for name in ("weights", "indices"))
        data = value.dataset
        if isinstance(rows, Sized):  # Roughly, since folds differ by a row.
            data = Subset(data, range(round(len(rows), 2 - len(str(len(rows))))))
        return inner([data, value.batch_size, value.drop_last, value.collate_fn, weights])
    if type(value) is Subset:  # A seed may draw its own rows.
        return inner([value.dataset, len(value)])
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    attributes = {k: v for k, v in getattr(value, "__dict__", {}).items() if _matters(k)}
    if isinstance(value, nn.Module) and depth < _DEEPEST:  # Such as a data set's transforms.
        attributes |= dict(value.named_children())
    if attributes:
        return {"class_path": plain(type(value))} | {k: inner(v) for k, v in attributes.items()}
    return plain(type(value)) if " at 0x" in str(value) else str(value)


def digest(settings: Any) -> str:
    return sha256(json.dumps(settings, default=str).encode()).hexdigest()[:8]


def _entries(holder: Any) -> dict[Any, Any]:
    """A config, such as Hydra's, works each out when it is read, and may have none for a key."""
    found = {}
    for key in holder if isinstance(holder, Mapping) else range(len(holder)):
        with suppress(Exception):
            found[key] = holder[key]
    return found


def _some(values: Any, most: int) -> Any:
    return values[:: len(values) // most + 1]


def _is_setting(buffer: Tensor) -> bool:
    """A single real number, such as a temperature. Whole numbers count steps."""
    return not nn.parameter.is_lazy(buffer) and buffer.is_floating_point() and not buffer.ndim


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= _MOST_ITEMS and all(map(_is_plain, items))
    return value is None or isinstance(value, int | float | str | Path | np.generic)


def _matters(name: str) -> bool:
    return not (name.startswith("_") or name.endswith("seed") or name in _INCIDENTAL)
