"""What a method must do for Lightning's callbacks that average or prune its weights."""

from contextlib import suppress
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelPruning, StochasticWeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_atlas.compat import callbacks_of, pruned_layers
from lightning_atlas.errors import InputError


def show_layers(method: LightningModule) -> None:
    """These callbacks look at the layers before the data has sized them."""
    trainer = method.trainer
    for averaging in callbacks_of(trainer, StochasticWeightAveraging):
        averaging.setup(trainer, method, "fit")
    for pruning in callbacks_of(trainer, ModelPruning):
        if not (layers := pruned_layers(pruning)):  # Else it would filter its choice twice.
            pruning.setup(trainer, method, "fit")
        elif not layers.issubset(method.modules()):
            raise InputError(
                "ModelPruning holds layers that were made for inputs of another shape. Make "
                "the model with `input_shape=`."
            )


def require_safe_average(model: nn.Module, options: dict[str, Any]) -> None:
    """Averaging rounds whole numbers down, and at some decays that changes a constant table."""
    for name, table in model.named_buffers():
        if table.is_floating_point() or not (table.ndim or table.dtype == torch.bool):
            continue  # A count of batches may be off by one.
        (holder := nn.Module()).register_buffer("table", table)
        average = AveragedModel(holder, use_buffers=True, **options)
        with suppress(RuntimeError):
            for _ in range(2):  # The first update is a copy.
                average.update_parameters(holder)
            if average.module.get_buffer("table").equal(table):
                continue
        raise InputError(
            f"Weight averaging would spoil {name}, which holds whole numbers and is not learned. "
            "Give the callback use_buffers=False."
        )
