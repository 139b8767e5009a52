"""The settings of a run that has no config, read from its objects.

`report` compares them to decide which runs are seeds of one experiment. Numbers are kept readable.
Other attributes go into a digest, since they can be long or hold secrets.
"""

import inspect
import json
import math
import re
from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_atlas.evaluation.fingerprints import model_fingerprint
from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.recipes.experiment_keys import as_word
from lightning_atlas.reporting.provenance import Stage, data_name

_DEEPEST, _MOST_ITEMS, _MOST_ENTRIES = 6, 100, 3
# Attributes that differ between seeds of one experiment.
_INCIDENTAL = re.compile(r"(\w+_)?seed|random_state|num_workers|trainer|training")
# These do so in our classes. In a user's, they may choose the data.
_INCIDENTAL_IN_OURS = ("data_dir", "folder", "findings", "data_history", "training_units")
_TRAINER_SETTINGS = (
    *("max_steps", "max_epochs", "limit_train_batches", "accumulate_grad_batches", "precision"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
)


def of_model(module: LightningModule) -> dict[str, Any]:
    layers = [plain(layer) for layer in module.modules() if layer is not module]
    weights = [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight)]
    sizes = [(weight.shape, weight.requires_grad) for weight in weights]
    hyperparameters = plain({k: v for k, v in module.hparams.items() if _matters(str(k))})
    return hyperparameters | described(module) | {"layers": digest([layers, sizes])}


def of_training(trainer: Trainer) -> dict[str, Any]:
    groups = [
        plain(group | {"params": None, "optimizer": type(optimizer)})
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
    ]
    schedulers = [(described(c.scheduler), c.interval) for c in trainer.lr_scheduler_configs]
    return {
        "model": of_model(trainer.lightning_module),
        "trainer": {name: plain(getattr(trainer, name)) for name in _TRAINER_SETTINGS},
        "lr": [group.get("initial_lr", group.get("lr")) for group in groups],
        "optimizers": digest([groups, schedulers]),
    }


def of_data(data: object) -> dict[str, Any]:
    named = {key: plain(getattr(data, key, None)) for key in ("game", "path", "seed")}
    return described(data) | named


def stage_of(data: object | None) -> Stage:
    """A DataModule by its constructor's arguments, since `setup` may change other attributes."""
    names = inspect.signature(type(data).__init__).parameters
    words = {"data": "DataLoader" if data is None else type(data).__name__}
    for name, value in (dict(getattr(data, "hparams", {})) | _attributes(data)).items():
        if name in names and _matters(name) and value is not None:
            is_readable = name in ("game", "path") or isinstance(value, int | float)
            words[f"data.{name}"] = as_word(plain(value)) if is_readable else digest(plain(value))
    stage: Stage = {
        "data": data_name(words["data"], words),
        "fingerprint": None,
        "arguments": words,
    }
    return stage if data is None else stage | {"data_module": _as_config(data)}


def _as_config(data: object) -> dict[str, Any]:
    """What `load_run` needs to build one of our DataModules again. Of any other, only the class."""
    if not _class_path(data).startswith("lightning_atlas."):
        return {"class_path": _class_path(data)}
    names = inspect.signature(type(data)).parameters
    given = {k: str(v) if isinstance(v, Path) else v for k, v in vars(data).items() if k in names}
    arguments = {name: plain(value) for name, value in given.items() if _is_plain(value)}
    return {"class_path": _class_path(data), "init_args": arguments}


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_ITEMS and all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str | np.generic)


def weights_digest(trainer: Trainer) -> str | None:
    """Every process must call this. None if a lazy layer has no weights yet."""
    module = trainer.lightning_module
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return None
    return model_fingerprint(Subject(module, trainer), torch.zeros(1))[0][:16]


def described(value: object) -> dict[str, Any]:
    """An object's class, its numeric attributes, and a digest of its other public attributes."""
    others = _attributes(value)
    numbers = {k: others.pop(k) for k, v in list(others.items()) if isinstance(v, int | float)}
    rest = [(name, plain(attribute)) for name, attribute in others.items()]
    return {"class_path": _class_path(value), **plain(numbers), "others": digest(rest)}


def plain(value: Any, depth: int = _DEEPEST) -> Any:
    """Any value as JSON data, without memory addresses. Of large values only the size is kept."""
    inner = partial(plain, depth=depth - 1)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"
    if depth == 0 or nn.parameter.is_lazy(value):
        return _class_path(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        is_small = math.prod(value.shape) <= _MOST_ENTRIES
        return inner(value.tolist()) if is_small else f"array {list(value.shape)}"
    if isinstance(value, Mapping):
        return {str(key): inner(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        if len(value) > _MOST_ITEMS:
            return f"{len(value)} items"
        items = [inner(item) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    if isinstance(value, DataLoader):
        return inner([value.dataset, value.batch_size, value.drop_last, value.collate_fn])
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    attributes = _attributes(value)
    if isinstance(value, nn.Module) and depth < _DEEPEST:  # Such as a data set's transforms.
        attributes |= dict(value.named_children())
    if attributes:
        return {"class_path": _class_path(value)} | {k: inner(v) for k, v in attributes.items()}
    return _class_path(value) if " at 0x" in str(value) else str(value)


def _attributes(value: object) -> dict[str, Any]:
    is_ours = any(kind.__module__.startswith("lightning_atlas.") for kind in type(value).__mro__)
    skipped = _INCIDENTAL_IN_OURS if is_ours else ()
    attributes = getattr(value, "__dict__", {}).items()
    return {k: v for k, v in attributes if _matters(k) and k not in skipped}


def _matters(name: str) -> bool:
    return not (name.startswith("_") or _INCIDENTAL.fullmatch(name))


def _class_path(value: object) -> str:
    return plain(type(value))


def digest(value: Any) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:8]
