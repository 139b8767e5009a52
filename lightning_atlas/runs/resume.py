"""Comparing a command's settings with its checkpoint's, and applying or refusing each change."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, LightningModule, Trainer

from lightning_atlas import compat
from lightning_atlas.contracts import CHECKPOINT_FORMAT, CHECKPOINT_KEY
from lightning_atlas.errors import InputError
from lightning_atlas.recipes.walker import Setting, walk
from lightning_atlas.runs.record_files import record_in
from lightning_atlas.storage import check_format, load_tensors, run_folder_of

_RATE = ("model.learning_rate", "model.optimizer.lr", "model.lr_scheduler")
_OPTIMIZER = ("model.optimizer", "model.weight_decay")
_SAME_DATA = ("data.data_dir", "data.num_workers", "data.batch_size")
_AFFECTS_WEIGHTS = (
    *("model", "seed_everything", "data", "trainer.precision", "trainer.plugins"),
    *("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"),
)


class Change(NamedTuple):
    key: str
    before: Any
    now: Any

    def is_of(self, *keys: str) -> bool:
        """Whether it changes one of these settings, or a part of one."""
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys)

    def __str__(self) -> str:
        return f"{self.key} = {_shown(self.now)} in place of {_shown(self.before)}"


class Origin:
    """What a checkpoint says of the run that wrote it."""

    def __init__(self, path: Path) -> None:
        checkpoint = load_tensors(path, mmap=True)
        self.method: dict[str, Any] = checkpoint.get(CHECKPOINT_KEY, {})
        """The record of one of our methods. Empty for other modules."""
        if self.method:
            check_format(self.method.get("format"), CHECKPOINT_FORMAT, path)
        if not {"state_dict", "pytorch-lightning_version"} <= checkpoint.keys():
            raise InputError(f"{path} is not a checkpoint. Use RUN/checkpoints/last.ckpt.")
        self.path, self.record = path, record_in(checkpoint, path)
        self.steps: int = checkpoint.get("global_step", 0)
        self.epoch: int = checkpoint.get("epoch", 0)
        self.can_train = "optimizer_states" in checkpoint
        position = compat.stored_position(checkpoint)
        self.validation_is_pending = compat.validation_is_pending(position)
        self.settings = self.record.config if self.record.commands else _model_settings(checkpoint)

    @property
    def folder(self) -> Path:
        """That of its run, if it is still there."""
        folder, typed = run_folder_of(self.path), self.path.parent.parent
        return typed if typed.name and typed.absolute() == folder else folder

    def changes(self, config: Mapping[str, Any]) -> list[Change]:
        """The settings that affect the weights, and differ between `config` and the checkpoint."""
        changed = _changed_settings(self.settings, config)
        return [
            change
            for part in _AFFECTS_WEIGHTS  # In this order, so that a refusal names the model first.
            for change in changed
            if change.is_of(part)
            and not change.is_of(*_SAME_DATA)
            and (change.key != "model.input_shape" or None not in change)  # None: inferred later.
            and (change.key, change.now) != ("data.clip", None)  # That follows the checkpoint.
        ]

    def require_fit_can_resume(self, config: Mapping[str, Any]) -> list[Change]:
        """Refuse what the checkpoint would override. Returns the changes that take effect."""
        if not self.can_train:
            raise InputError(
                f"{self.path} holds only weights, so fit cannot go on from it. "
                "Use RUN/checkpoints/last.ckpt."
            )
        changes = self.changes(config)
        for change in changes:
            is_stored = change.is_of("model", "seed_everything")
            if is_stored and not (self.method and change.is_of(*_RATE)):
                self._refuse(change)
        max_steps = config["trainer"]["max_steps"]
        if 0 <= max_steps < self.steps:
            raise InputError(
                f"{self.path} is at step {self.steps}, past trainer.max_steps = {max_steps}. "
                "Raise max_steps, or use `test` to score it."
            )
        return changes

    def require_same_model(self, config: Mapping[str, Any]) -> list[Change]:
        """For the commands that do not train. Returns the changes to the seed and the data."""
        changes = self.changes(config)
        for change in changes:
            if change.is_of("model") and not change.is_of(*_RATE, *_OPTIMIZER):
                self._refuse(change)
        return [change for change in changes if change.is_of("seed_everything", "data")]

    def _refuse(self, change: Change) -> None:
        raise InputError(
            f"{self.path} was trained with {change.key} = {_shown(change.before)}, not "
            f"{_shown(change.now)}. Use that value, or give --ckpt_path alone to use the run's "
            "own settings."
        )


def changes_rate(changes: list[Change]) -> bool:
    return any(change.is_of(*_RATE) for change in changes)


class NewRate(Callback):
    """Resumes at the learning rate that the new settings give to the checkpoint's step.

    The optimizer keeps its moments. A scheduler that waits for a plateau starts waiting anew.
    """

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._checkpoint = checkpoint

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Edit the checkpoint after the optimizer is built, and before Lightning restores it."""
        checkpoint = vars(self).pop("_checkpoint")
        counts = {"step": checkpoint["global_step"], "epoch": checkpoint["epoch"]}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            for config in trainer.lr_scheduler_configs:
                for _ in range(0 if config.reduce_on_plateau else counts[config.interval]):
                    config.scheduler.step()  # type: ignore[call-arg]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        checkpoint["lr_schedulers"] = [scheduler.state_dict() for scheduler in schedulers]
        states = checkpoint["optimizer_states"]
        for state, optimizer in zip(states, trainer.optimizers, strict=True):
            state["param_groups"] = optimizer.state_dict()["param_groups"]


def _model_settings(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint from a user's own Trainer has the model's arguments, and nothing else."""
    arguments = checkpoint.get("hyper_parameters", {})
    method = checkpoint.get(CHECKPOINT_KEY)
    if not method:
        plain = {k: v for k, v in arguments.items() if isinstance(v, bool | int | float | str)}
        return {"model": {"init_args": plain}}
    parts = {"encoder", "optimizer", "lr_scheduler"} - set(method["not_stored"])
    arguments = json.loads(json.dumps(dict.fromkeys(parts) | arguments, default=str))
    return {"model": {"class_path": method["class_path"], "init_args": arguments}}


def _changed_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[Change]:
    """A setting that one side lacks came or went with a release, and is no change."""
    given = dict(walk(now))

    def differs(setting: Setting) -> bool:
        old, new = setting.value, given.get(setting.path, setting.value)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            return "class_path" in old and _shown(old) != _shown(new)
        return setting.path in given and setting.path[-1] != "class_path" and old != new

    return [
        Change(setting.key.replace(".dict_kwargs", ""), setting.value, given[setting.path])
        for setting in filter(differs, walk(before, stop_at=differs))
    ]


def _shown(value: Any) -> str:
    if isinstance(value, Mapping) and "class_path" in value:
        return value["class_path"].rpartition(".")[2]
    return value if isinstance(value, str) else json.dumps(value, default=str)
