"""Putting a checkpoint and its basis back into use, for `predict` and for `load_run`."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_atlas.contracts import CHECKPOINT_KEY, CarriesPreparation
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.eigenbasis import Eigenbasis


def restore_model(
    model: LightningModule, checkpoint: dict[str, Any], trainer: Trainer, source: object, cure: str
) -> None:
    """Load the weights, at the trainer's precision and on its device."""
    if "state_dict" not in checkpoint:
        raise InputError(f"{source} is not a checkpoint. Use RUN/checkpoints/last.ckpt.")
    model.configure_model()
    if is_our_method(model):
        model.build(checkpoint.get("hyper_parameters", {}).get("input_shape"))  # type: ignore[operator]
    model.on_load_checkpoint(checkpoint)
    trainer.precision_plugin.convert_module(model)  # First, or float64 weights would be rounded.
    try:
        model.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"The weights in {source} do not fit this {type(model).__name__}. {cure}"
        ) from error
    model.to(trainer.strategy.root_device)


def restore_data(data: Any, checkpoint: Mapping[str, Any]) -> bool:
    """Load what the DataModule fitted in training. False if the checkpoint has nothing for it."""
    state = checkpoint.get(type(data).__qualname__)
    if state is not None:
        data.load_state_dict(state)
    # That state may be missing, or be of data that was scored after the fit.
    history = (checkpoint.get(CHECKPOINT_KEY) or state or {}).get("data_history")
    if isinstance(data, CarriesPreparation) and (of_fit := data.state_in(history)):
        data.prepare_as(state := of_fit)
    return state is not None


def matching_basis(path: Path, model: LightningModule, otherwise: str) -> Eigenbasis | None:
    """The basis if it belongs to these weights. If not, a warning that starts with `otherwise`."""
    try:
        return Eigenbasis.load(path, model)
    except InputError as problem:
        warnings.warn(f"{otherwise} {problem}", AtlasWarning, stacklevel=3)
        return None


def is_our_method(model: LightningModule) -> bool:
    return hasattr(model, "check_fits")


def quiet_trainer(device: torch.device, precision: Any) -> Trainer:
    """One that only says where and how to compute. It ignores any cluster that we run on."""
    if precision == "16-mixed" and device.type == "cpu":
        precision = "32-true"  # Lightning would fall back to bfloat16, which has fewer digits.
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # Which logger speaks depends on the imports.
    try:
        with warnings.catch_warnings(action="ignore"):
            return Trainer(
                accelerator=device.type,
                devices=[device.index] if device.index else 1,
                precision=precision,
                plugins=[LightningEnvironment()],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
    finally:
        logging.disable(disabled)
