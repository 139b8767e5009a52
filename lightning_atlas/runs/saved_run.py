"""A trained model with its preprocessing, ready for raw data."""

import logging
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from lightning_atlas.contracts import TakesRawInputs
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.frozen_model import Subject, held_still
from lightning_atlas.evaluation.shift.far_inputs import FarInputs
from lightning_atlas.evaluation.spectrum.eigenbasis import Eigenbasis
from lightning_atlas.evaluation.unscaled import TrainingUnits, are_flat_or_clipped
from lightning_atlas.raw_inputs import as_samples
from lightning_atlas.runs.restoring import is_our_method

_BATCH_SIZE = 256
_OTHER_UNITS = (
    "With the scaling of training, this recording is nearly flat or mostly clipped, so the outputs "
    "say little. Give it in the units of the training data, and don't scale it yourself."
)


@dataclass(repr=False, eq=False)
class SavedRun:
    """What `load_run` returns."""

    folder: Path
    model: LightningModule
    """In evaluation mode. It takes prepared inputs, not raw ones. Move it to compute elsewhere."""
    basis: Eigenbasis | None
    """The eigenfunctions of the run's first `KernelPCA`, on prepared inputs. None without one."""
    metrics: dict[str, float]
    """Those of `summary.json`. Empty if the run has not finished."""
    _data: Any
    """The DataModule, None for plain loaders, or the reason why it could not be rebuilt."""
    _precision: Any
    _units: TrainingUnits | None
    _far: FarInputs

    def __repr__(self) -> str:
        return f"SavedRun({str(self.folder)!r}, model={type(self.model).__name__})"

    def transform(self, raw: Any) -> Any:
        """The representation, `[samples, features]`, as in the `embeddings` of `predict`.

        Tensors give a tensor on their device, and anything else gives a NumPy array.
        """
        return self._apply(Subject.features, raw)

    def eigenfunctions(self, raw: Any) -> Any:
        """`[samples, components]`, the constant first, as in the `eigenfunctions` of `predict`."""
        if (basis := self.basis) is None:
            raise InputError(
                f"{self.folder} has no eigenbasis for these weights. Run `lightning-atlas test` "
                "on the checkpoint with a KernelPCA callback, and load the folder that it writes."
            )
        return self._apply(lambda subject, inputs: subject.call(basis, inputs), raw)

    def _apply(self, function: Callable[[Subject, Tensor], Tensor], raw: Any) -> Any:
        if isinstance(self._data, InputError):
            raise InputError(str(self._data))
        is_wiped_out = bool(self._units and not self._units.is_by_recording)
        trainer = quiet_trainer(self.model.device, self._precision)
        outputs: list[Tensor] = []
        with held_still(self.model, trainer, self._data, is_alone=True) as subject:
            for inputs in self._batches(raw):
                if not outputs and is_our_method(self.model):
                    self.model.check_fits(tuple(inputs.shape[1:]))  # type: ignore[operator]
                is_wiped_out = is_wiped_out and are_flat_or_clipped(inputs)
                outputs.append(function(subject, inputs).cpu())
                self._far.see(
                    subject, inputs, outputs[-1] if function is Subject.features else None
                )
        if not outputs:
            raise InputError("The input is empty. Give at least one sample.")
        for doubt in subject.feed.doubts + ([_OTHER_UNITS] if is_wiped_out else self._far.doubts()):
            warnings.warn(doubt, AtlasWarning, stacklevel=3)
        first = raw[0] if isinstance(raw, list | tuple) else raw
        joined = torch.cat(outputs)
        return joined.to(first.device) if isinstance(first, Tensor) else joined.numpy()

    def _batches(self, raw: Any) -> Iterable[Tensor]:
        if isinstance(self._data, TakesRawInputs):
            return self._data.raw_batches(raw)
        shape = getattr(self.model, "input_shape", None) if is_our_method(self.model) else None
        samples = as_samples(raw, shape, "inputs as the run's loaders yielded them")
        parts = samples.split(_BATCH_SIZE)
        return (
            (part.to(self.model.dtype) for part in parts) if samples.is_floating_point() else parts
        )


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
