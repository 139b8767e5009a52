"""A trained model with its preprocessing. Everything here takes raw data."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from lightning_atlas.contracts import TakesRawInputs
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.eigenbasis import Eigenbasis
from lightning_atlas.evaluation.subject import Subject, held_still
from lightning_atlas.raw_inputs import as_samples
from lightning_atlas.runs.far_inputs import FarInputs
from lightning_atlas.runs.restoring import is_our_method, quiet_trainer

_BATCH_SIZE = 256


class _TakesPreparedInputs(InputError, AttributeError):
    """A part of the module that would give wrong numbers for raw data."""


class RawModel(nn.Module):
    """A run's module behind its preprocessing: from raw data to a `[samples, features]` tensor.

    The module itself is `for_prepared_inputs`.

    Args:
        data: The DataModule, None for plain loaders, or the reason why it could not be rebuilt.
    """

    def __init__(self, module: LightningModule, data: Any, precision: Any, far: FarInputs) -> None:
        super().__init__()
        self.for_prepared_inputs: Any = module
        self._data, self._precision, self._far = data, precision, far

    def forward(self, raw: Any) -> Tensor:
        return self.map(Subject.features, raw)

    def __getattr__(self, name: str) -> Any:
        if name == "for_prepared_inputs" or name.startswith("_"):
            return super().__getattr__(name)
        part = getattr(self.for_prepared_inputs, name)
        if name == "kernel_embedding":
            return lambda raw: self.map(lambda subject, inputs: subject.call(part, inputs), raw)
        if callable(part) and name != "kernel":  # The kernel takes embeddings.
            raise _TakesPreparedInputs(
                f"`{name}` does not take raw data. Use run.model(raw), or prepare the inputs "
                f"yourself and use run.model.for_prepared_inputs.{name}."
            )
        return part

    def map(self, function: Callable[[Subject, Tensor], Tensor], raw: Any) -> Tensor:
        """`function` of each batch of prepared inputs, joined on the module's device."""
        module, outputs = self.for_prepared_inputs, []
        trainer = quiet_trainer(module.device, self._precision)
        with held_still(module, trainer, self._data, is_alone=True) as subject:
            for inputs in self._batches(raw):
                if is_our_method(module):
                    module.check_fits(tuple(inputs.shape[1:]))
                outputs.append(function(subject, inputs).cpu())
                self._far.see(inputs)
        if not outputs:
            raise InputError("The input is empty. Give at least one sample.")
        for doubt in self._far.doubts():
            warnings.warn(doubt, AtlasWarning, stacklevel=3)
        return torch.cat(outputs).to(module.device)

    def _batches(self, raw: Any) -> Iterable[Tensor]:
        if isinstance(self._data, InputError):
            raise InputError(str(self._data))
        if isinstance(self._data, TakesRawInputs):
            return self._data.raw_batches(raw)
        module = self.for_prepared_inputs
        shape = module.input_shape if is_our_method(module) else None
        samples = as_samples(raw, shape, "inputs as the run's loaders yielded them")
        dtype = module.dtype if samples.is_floating_point() else samples.dtype
        return (part.to(dtype) for part in samples.split(_BATCH_SIZE))


@dataclass(repr=False, eq=False)
class SavedRun:
    """What `load_run` returns."""

    folder: Path
    model: RawModel
    """Call it on raw data for a tensor. Move it to compute elsewhere."""
    basis: Eigenbasis | None
    """The eigenfunctions of the run's first `KernelPCA`, on raw data too. None without one.

    For a folder of scores on other data, it is the basis of the training run, and not the refit.
    """
    metrics: dict[str, float]
    """Those of `summary.json`. Empty if the run has not finished, or scored other weights."""

    def __repr__(self) -> str:
        kind = type(self.model.for_prepared_inputs).__name__
        return f"SavedRun({str(self.folder)!r}, model={kind})"

    def transform(self, raw: Any) -> Any:
        """The representation, `[samples, features]`, as in the `embeddings` of `predict`.

        Tensors give a tensor on their device, and anything else gives a NumPy array.
        """
        return _like(raw, self.model(raw))

    def eigenfunctions(self, raw: Any) -> Any:
        """`[samples, components]`, the constant first, as in the `eigenfunctions` of `predict`."""
        if self.basis is None:
            raise InputError(
                f"{self.folder} has no eigenbasis for these weights. Run `lightning-atlas test` "
                "with a KernelPCA on the training data, and load the folder that it writes."
            )
        # Batch by batch, so that the features of all the data are never in memory at once.
        basis = Eigenbasis(self.model.for_prepared_inputs, self.basis.spectrum, self.basis.features)
        return _like(raw, self.model.map(lambda subject, inputs: subject.call(basis, inputs), raw))


def _like(raw: Any, outputs: Tensor) -> Any:
    first = raw[0] if isinstance(raw, list | tuple) else raw
    return outputs.to(first.device) if isinstance(first, Tensor) else outputs.cpu().numpy()
