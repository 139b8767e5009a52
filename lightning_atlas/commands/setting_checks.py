"""Refusing values that jsonargparse and Lightning would accept, and then fail on or ignore."""

import inspect
import math
from pkgutil import resolve_name
from typing import Any

from lightning import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator

from lightning_atlas.commands.budget import require_budget
from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.recipes.command_line import Option
from lightning_atlas.recipes.experiment_keys import plain_key
from lightning_atlas.recipes.finding import expand_home
from lightning_atlas.recipes.walker import walk

MAX_SEED = 2**32 - 1
_PATHS = ("path", "data_dir", "layout", "annotations", "default_root_dir", "ckpt_path", "output")
_OF_DEFAULT_OPTIMIZER = {"model.learning_rate": "lr", "model.weight_decay": "weight_decay"}
_MINIMUMS = {
    "checkpoint_every_n_steps": 1,
    "checkpoint_every_seconds": 0,
    "trainer.accumulate_grad_batches": 1,
    "trainer.check_val_every_n_epoch": 1,
    "trainer.gradient_clip_val": 0,
    "trainer.log_every_n_steps": 0,
    "trainer.num_nodes": 1,
}


def check_settings(settings: Any, options: list[Option]) -> None:
    """Constructors check the rest, each its own arguments."""
    _refuse_blanks("trainer", Trainer, settings.trainer.as_dict())
    for setting in walk(settings, stop_at=lambda setting: "dict_kwargs" in setting.path):
        _check_value(setting.key, setting.value)
    require_budget(settings)
    # Lightning would take true for 0, and not for a random seed.
    if (seed := settings.seed_everything) is True or not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed_everything must be from 0 to {MAX_SEED:,}, but it is {seed}.")
    is_ours = settings.model.class_path.startswith("lightning_atlas.")
    if is_ours and settings.get("data") is None:
        raise InputError("The config names no data. Start from a recipe, or add --data CLASS.")
    if is_ours and settings.model.get("init_args.optimizer"):
        for key in _OF_DEFAULT_OPTIMIZER.keys() & {plain_key(option.flag) for option in options}:
            cure = f"Use --model.optimizer.{_OF_DEFAULT_OPTIMIZER[key]}."
            raise InputError(f"--{key} would be ignored, since model.optimizer is set. {cure}")
    has_gpu = CUDAAccelerator.is_available() or MPSAccelerator.is_available()
    if settings.trainer.accelerator in ("gpu", "cuda", "mps") and not has_gpu:
        raise InputError(
            "trainer.accelerator asks for a GPU, and torch finds none. Check the driver and "
            "CUDA_VISIBLE_DEVICES, or use --trainer.accelerator cpu."
        )


def _check_value(key: str, value: Any) -> None:
    if isinstance(value, dict) and value.keys() >= {"class_path", "init_args"}:
        _refuse_blanks(key, resolve_name(value["class_path"]), value["init_args"])
    elif isinstance(value, float) and not math.isfinite(value):
        if math.isnan(value) or not (key.endswith(".clip") or "callbacks" in key):
            raise InputError(f"{key} must be a finite number, but it is {value}.")
    elif isinstance(value, str) and key.rpartition(".")[2] in _PATHS:
        if not value:  # As from an unset shell variable. It would mean the current folder.
            raise InputError(f"{key} is empty. Give a path, or leave it out.")
        if "://" in value and key in ("trainer.default_root_dir", "output"):
            raise InputError(
                f"{key} is an address, and results go only to disk. Give a local path."
            )
        expand_home(key, value)
    elif key in _MINIMUMS and value is not None:
        require_at_least(_MINIMUMS[key], **{key: value})


def _refuse_blanks(key: str, owner: Any, arguments: dict[str, Any]) -> None:
    """jsonargparse lets null through for any type, and a blank flag would count as false."""
    for name, parameter in inspect.signature(owner).parameters.items():
        hint = str(parameter.annotation)
        takes_none = any(word in hint for word in ("None", "Optional", "Any", "empty"))
        if arguments.get(name, "") is None and parameter.default is not None and not takes_none:
            raise InputError(f"{key}.{name} has no value. Give it one, or leave it out.")
