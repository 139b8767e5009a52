"""Running a module for measurement without changing it, and making its untrained control."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.contracts import HasUntrainedCopy
from lightning_atlas.copies import copy_of, forget_training
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.rows import Rows
from lightning_atlas.precision import at_least_float32
from lightning_atlas.randomness import run_seed, seeded

# All callbacks share one untrained copy of a model. It stays on the CPU between measurements.
_controls: WeakKeyDictionary[nn.Module, tuple[object, nn.Module]] = WeakKeyDictionary()


class Subject:
    """Runs `module` the way its trainer would: on its device, in its precision."""

    def __init__(self, module: nn.Module, trainer: Trainer, is_control: bool = False) -> None:
        self.module = module
        self.trainer = trainer
        self.is_control = is_control
        self.device = trainer.strategy.root_device

    def call(self, function: Callable[[Tensor], Any], inputs: Tensor) -> Any:
        """`function(inputs)` without gradients. A tensor comes back in float32 or better."""
        precision = self.trainer.precision_plugin
        inputs = precision.convert_input(inputs.to(self.device))
        with torch.no_grad(), precision.forward_context():
            return at_least_float32(function(inputs))

    def features(self, inputs: Tensor) -> Tensor:
        """The representation, `[batch, features]`, on the device."""
        features = self.call(self.module, inputs)
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise InputError(
                f"{type(self.module).__name__}.forward must return [batch, features] to be "
                "measured. Make it return the flattened representation."
            )
        return features

    def encode_labelled(self, batches: Iterable[Any]) -> tuple[Tensor, Tensor]:
        """All `(features, labels)` of `(inputs, labels, ...)` batches, in order, on the CPU.

        The processes split the work, and each gets the whole result.
        """
        features, labels = Rows(), Rows()
        for inputs, batch_labels, *_ in distributed.share(batches):
            view = inputs[0] if isinstance(inputs, tuple | list) else inputs
            features.add(self.features(view))
            labels.add(torch.as_tensor(batch_labels))
        all_features = distributed.gather_rows(features.joined())
        all_labels = distributed.gather_rows(labels.joined())
        if all_features is None or all_labels is None:
            raise InputError("A labelled split is empty. Give it at least one sample.")
        return all_features, all_labels


@contextmanager
def held_still(module: LightningModule, trainer: Trainer) -> Iterator[Subject]:
    """Measure `module` without changing its BatchNorm statistics, modes or any random stream."""
    modes = {layer: layer.training for layer in module.modules()}
    # `validate` and `test` run in inference mode, whose tensors cannot train a probe.
    with torch.inference_mode(False), torch.no_grad(), _like_rank_0(module), seeded(run_seed()):
        try:
            yield Subject(module.eval(), trainer)
        finally:
            for layer, training in modes.items():
                layer.training = training


@contextmanager
def _like_rank_0(module: nn.Module) -> Iterator[None]:
    """Take the first process's seed and BatchNorm statistics, so that all measure one model.

    Many scripts seed each process differently, and only SyncBatchNorm keeps statistics alike.
    """
    with ExitStack() as restore:
        if distributed.world_size() > 1:
            local_seed, first_seed = run_seed(), distributed.first_value(run_seed())
            if local_seed != first_seed:
                restore.callback(os.environ.update, PL_GLOBAL_SEED=str(local_seed))
                os.environ["PL_GLOBAL_SEED"] = str(first_seed)
            for layer in module.modules():
                if getattr(layer, "track_running_stats", False):
                    for name, buffer in list(layer.named_buffers(recurse=False)):
                        restore.callback(setattr, layer, name, buffer)
                        setattr(layer, name, distributed.first_tensor(buffer))
        yield


@contextmanager
def untrained(subject: Subject) -> Iterator[Subject]:
    """The control: the same model with the weights it started from, or else with random ones."""
    module = subject.module
    layout = [(name, value.shape, value.dtype) for name, value in module.named_parameters()]
    origin = run_seed(), getattr(module, "init_seed", None), layout
    if module not in _controls or _controls[module][0] != origin:
        with seeded(run_seed()):
            _controls[module] = origin, _untrained_copy(module)
    control = _controls[module][1]
    try:
        with seeded(run_seed()):
            yield Subject(control.to(subject.device).eval(), subject.trainer, is_control=True)
    finally:
        control.cpu()


def _untrained_copy(module: nn.Module) -> nn.Module:
    if isinstance(module, HasUntrainedCopy):
        return module.untrained_copy()
    twin = copy_of(module).cpu()
    forget_training(twin)
    return twin
