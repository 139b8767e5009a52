"""Checking parsed settings for values that Lightning would accept, and then fail on or ignore."""

import inspect
import math
import os
import re
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from lightning import Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.strategies import StrategyRegistry

from lightning_atlas.commands.budget import schedule_lengths
from lightning_atlas.errors import InputError, did_you_mean, require_at_least, require_choice
from lightning_atlas.limits import probe_bytes, require_memory
from lightning_atlas.recipes.finding import expand_home
from lightning_atlas.recipes.walker import walk

MAX_SEED = 2**32 - 1
MAX_INTEGER = 10**15

_PATHS = ("path", "data_dir", "layout", "annotations", "default_root_dir", "ckpt_path", "output")
_SIZES = ("input_shape", "widths", "layers", "in_features", "in_channels")
_TRAINER_MINIMUMS = {
    "accumulate_grad_batches": 1,
    "check_val_every_n_epoch": 1,
    "gradient_clip_val": 0,
    "log_every_n_steps": 0,
    "num_nodes": 1,
    "num_sanity_val_steps": -1,
}
_LENGTHS = ("trainer.val_check_interval", "model.lr_scheduler.T_max")
_CLASS_KEYS = {"class_path", "init_args"}
_LOSSES = ("val/loss", "train/loss")
_PROCESSES_ON_ANY_MACHINE = 4

_Values = list[tuple[str, Any]]


def check_settings(settings: Any) -> None:
    """Refuse bad settings. In place, expand `~` and set `accelerator: auto` to cpu on MPS."""
    _refuse_blanks("trainer", Trainer, settings.trainer.as_dict())
    for setting in walk(settings):
        is_class = isinstance(setting.value, Mapping) and setting.value.keys() >= _CLASS_KEYS
        if is_class and "dict_kwargs" not in setting.path:
            owner = resolve_name(setting.value["class_path"])
            _refuse_blanks(setting.key, owner, setting.value["init_args"])
    values = [(setting.key, setting.value) for setting in walk(settings)]
    for key, value in values:
        _check_value(key, value)
    for key in ("ckpt_path", "output"):
        if isinstance(settings.get(key), str) and settings[key].startswith("~"):
            settings[key] = str(expand_home(key, settings[key]))
    if not 0 <= settings.seed_everything <= MAX_SEED:
        raise InputError(
            f"seed_everything must be from 0 to {MAX_SEED:,}, but it is {settings.seed_everything}."
        )
    if settings.get("data") is None and _is_ours(settings.model):
        raise InputError(
            "The config names no data. Start from a recipe, as in --config dim_ua.yaml, or add "
            "--data with a DataModule."
        )
    require_at_least(1, checkpoint_every_n_steps=settings.get("checkpoint_every_n_steps", 1))
    _check_budget(settings, values)
    _check_precision(settings.trainer, values)
    if _is_ours(settings.model):
        _check_monitors(values)
        _require_room_to_whiten(values)
    _choose_accelerator(settings.trainer)


def _refuse_blanks(key: str, owner: Any, arguments: Mapping[str, Any]) -> None:
    """jsonargparse lets null through for any type, and a blank flag would count as false."""
    for name, parameter in inspect.signature(owner).parameters.items():
        takes_none = re.search("None|Optional|Any|empty", f"{parameter.annotation}")
        if arguments.get(name, "") is None and parameter.default is not None and not takes_none:
            raise InputError(f"{key}.{name} has no value. Give it one, or leave it out.")


def _is_ours(model: Any) -> bool:
    return model.class_path.startswith("lightning_atlas.")


def _check_value(key: str, value: Any) -> None:
    name = key.rpartition(".")[2]
    if isinstance(value, float):
        may_be_infinite = name == "clip" or key.startswith("trainer.callbacks")
        if math.isnan(value) or (math.isinf(value) and not may_be_infinite):
            raise InputError(f"{key} must be a finite number, but it is {value}.")
    elif isinstance(value, int) and abs(value) > MAX_INTEGER:
        raise InputError(f"{key} is {str(value)[:30]}, and no setting may be over 10^15.")
    elif isinstance(value, int) and name in _SIZES and key.startswith("model."):
        require_at_least(1, **{key: value})
    elif isinstance(value, str) and name in _PATHS:
        if not value:  # As from an unset shell variable. It would mean the current folder.
            raise InputError(f"{key} is empty. Give a path, or leave it out.")
        expand_home(key, value)


def _check_budget(settings: Any, values: _Values) -> None:
    trainer = settings.trainer
    for name, minimum in _TRAINER_MINIMUMS.items():
        if trainer[name] is not None:
            require_at_least(minimum, **{f"trainer.{name}": trainer[name]})
    for name in ("max_steps", "max_epochs"):
        if trainer[name] not in (None, -1) and trainer[name] < 1:
            raise InputError(
                f"trainer.{name} must be at least 1, or -1 for no limit, but it is "
                f"{trainer[name]}. Every run also scores the untrained model."
            )
    if trainer.limit_train_batches == 0:
        raise InputError("trainer.limit_train_batches is 0, so nothing is trained. Raise it.")
    filled_in = [setting.key for setting in schedule_lengths(settings)]
    for key, value in values:
        is_length = key in _LENGTHS and key not in filled_in
        if is_length and isinstance(value, int | float) and value <= 0:
            follows = " It follows trainer.max_steps, so set it too." * (value == trainer.max_steps)
            raise InputError(f"{key} must be above 0, but it is {value}.{follows}")


def _check_monitors(values: _Values) -> None:
    """Refuse a misspelt loss now. The callback would only fail at the first validation."""
    for metric in (str(value) for key, value in values if key == "trainer.callbacks.monitor"):
        if re.fullmatch(r"((train|val[a-z]*)[_./-]?)?los+", metric) and metric not in _LOSSES:
            hint = did_you_mean(metric, _LOSSES)
            raise InputError(f"There is no metric {metric!r} to monitor. {hint}")


def _check_precision(trainer: Any, values: _Values) -> None:
    plugins = [value for key, value in values if key == "trainer.plugins.class_path"]
    if trainer.precision is not None and any(path.endswith(".FastPath") for path in plugins):
        raise InputError(
            "gpu.yaml (FastPath) sets the precision itself, so leave trainer.precision out. "
            "To train in float32, add --trainer.plugins.bf16 false."
        )


def _require_room_to_whiten(values: _Values) -> None:
    """The rehearsal checks this too, but only after building the model, which can take minutes."""
    if ("trainer.callbacks.protocols", "whitened") not in values:
        return
    for key, width in values:
        if key in ("model.feature_dim", "model.chart_dim") and isinstance(width, int) and width > 0:
            size = probe_bytes(0, width, whiten=True)
            require_memory(size, f"The whitened probe of {key}={width}", "Lower it.")


def _choose_accelerator(trainer: Any) -> None:
    if isinstance(trainer.strategy, str):
        require_choice("trainer.strategy", trainer.strategy, ["auto", *sorted(StrategyRegistry)])
    asked = trainer.accelerator
    if not isinstance(asked, str):
        return
    require_choice("trainer.accelerator", asked, ["auto", "gpu", *sorted(AcceleratorRegistry)])
    if asked == "mps" or (asked == "gpu" and MPSAccelerator.is_available()):
        raise InputError(
            f"trainer.accelerator is {asked!r}, and Apple's MPS has no float64, which probes and "
            "spectra need. Use --trainer.accelerator cpu."
        )
    if asked == "auto" and MPSAccelerator.is_available():
        trainer.accelerator = "cpu"
    if asked == "cpu" or CUDAAccelerator.is_available():
        return
    if asked in ("gpu", "cuda"):
        raise InputError(
            f"trainer.accelerator is {asked!r}, and torch finds no GPU. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or use --trainer.accelerator cpu."
        )
    cores, devices = os.cpu_count() or 1, str(trainer.devices)
    if (
        asked == "auto"
        and devices.isdecimal()
        and int(devices) > max(cores, _PROCESSES_ON_ANY_MACHINE)
    ):
        raise InputError(
            f"trainer.devices is {devices}, and this machine has {cores} cores and no GPU. Lower "
            "it, or add --trainer.accelerator cpu to start that many processes anyway."
        )
