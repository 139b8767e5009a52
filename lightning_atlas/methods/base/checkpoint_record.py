"""What a method adds to its checkpoints and state dicts, and those that it refuses."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import nn

from lightning_atlas.compat import callbacks_of, trainer_of, trains_in_copies
from lightning_atlas.contracts import (
    CHECKPOINT_FORMAT,
    CHECKPOINT_KEY,
    PREPARATION_KEY,
    merged_history,
    require_same_global_batch,
)
from lightning_atlas.errors import InputError, warn
from lightning_atlas.plain_values import without_numpy
from lightning_atlas.storage import check_format


def read_record(checkpoint: Mapping[str, Any], kind: type, source: str) -> dict[str, Any]:
    """Our part of a checkpoint, if a method of this `kind` can load it."""
    record = checkpoint.get(CHECKPOINT_KEY, {})
    check_format(record.get("format"), CHECKPOINT_FORMAT, source)
    module, _, name = record["class_path"].rpartition(".")
    # Check only our own classes: a user's class could be a subclass of `kind`.
    if module.startswith("lightning_atlas.") and name not in [base.__name__ for base in kind.mro()]:
        raise InputError(f"{source} holds a {name}, not a {kind.__name__}. Load it as a {name}.")
    return record


def history_of(checkpoint: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The record of the training data. In 0.1.0, only the DataModule's state had its scaling."""
    history = checkpoint[CHECKPOINT_KEY].get("data_history")
    if not history or PREPARATION_KEY in history[-1]:
        return history
    preparations: dict[str, Any] = {
        name: state | {"data_history": []}
        for name, state in checkpoint.items()
        if isinstance(state, dict) and "data_history" in state and name != CHECKPOINT_KEY
    }
    return [*history[:-1], history[-1] | {PREPARATION_KEY: preparations}]


def batch_record(trainer: Trainer, datamodule: Any) -> dict[str, int] | None:
    """What decides the pairs of each step. None for data that does not resume exactly anyway."""
    if not hasattr(datamodule, "pair_source"):
        return None
    size = datamodule.batch_size * trainer.world_size
    return {"global_size": size, "accumulated": trainer.accumulate_grad_batches}


def require_same_batch(record: Mapping[str, Any], trainer: Trainer, datamodule: Any) -> None:
    before, now = record.get("batch"), batch_record(trainer, datamodule)
    if before is None or now is None:
        return
    require_same_global_batch(before["global_size"], datamodule.batch_size, trainer.world_size)
    is_scheduled = callbacks_of(trainer, GradientAccumulationScheduler)
    if before["accumulated"] != now["accumulated"] and not is_scheduled:
        raise InputError(
            f"The checkpoint was trained with accumulate_grad_batches = {before['accumulated']}, "
            f"and {now['accumulated']} would change the global batch. Use the checkpoint's value."
        )


def require_same_sizes(checkpoint: Mapping[str, Any], model: nn.Module, input_shape: Any) -> None:
    """Refuse data for which the model has been built with other sizes than the stored weights'."""
    stored_shape = checkpoint.get("hyper_parameters", {}).get("input_shape")
    if None in (stored_shape, input_shape) or list(input_shape) == list(stored_shape):
        return
    stored = checkpoint["state_dict"]
    if any(
        stored.get(name, value).shape != value.shape for name, value in model.state_dict().items()
    ):
        raise InputError(
            f"The checkpoint was trained on inputs of shape {list(stored_shape)}, and the data has "
            f"{list(input_shape)}. Use data of that shape, or a new model."
        )


def warn_of_other_jobs_weights(record: Mapping[str, Any], module: LightningModule) -> None:
    """Under SLURM, Lightning loads the newest hpc_ckpt file of `default_root_dir` unasked."""
    trainer = trainer_of(module)
    path, job = Path(trainer.ckpt_path or "" if trainer else ""), os.environ.get("SLURM_JOB_ID")
    if job and path.name.startswith("hpc_ckpt_") and record.get("slurm_job") != job:
        warn(
            module,
            f"Lightning is loading {path}, which this SLURM job may not have written. If you did "
            "not ask for it, give each job its own default_root_dir.",
        )


def send_with_weights(method: Any, _: Any, __: str, metadata: dict[str, Any]) -> None:
    """Users pass a state dict on alone, and it is all that `ddp_spawn` returns of a fit."""
    trainer = trainer_of(method)
    is_spawned = bool(trainer and trainer.state.finished and trains_in_copies(trainer.strategy))
    # People publish bare weights, and the names of files and groups may be those of patients.
    private = () if is_spawned else ("names", "groups", "facts")
    history = [{k: e[k] for k in e if k not in private} for e in method.data_history or ()]
    metadata["input_shape"], metadata["is_spawned"] = method.input_shape, is_spawned
    metadata["data_history"] = without_numpy(history)


def receive_with_weights(method: Any, state: Any, at: str, metadata: Any, *_: Any) -> None:
    # Only a spawned fit may replace layers: an optimizer of the user's may hold them.
    may_build = method.input_shape is None or metadata.get("is_spawned")
    if may_build and metadata.get("input_shape") and not method._shape_is_fixed:
        method.build(metadata["input_shape"])
    if not hasattr(method, "encoder") and any(name.startswith(at) for name in state):
        # With `strict=False`, nothing would be loaded and nothing missed.
        raise InputError("The model has no layers yet. To load these, make it with `input_shape=`.")
    # It forgets nothing, since the weights may be a part, or an average with those that it has.
    if sent := metadata.get("data_history"):
        method.data_history = merged_history([*(method.data_history or ()), *sent])
