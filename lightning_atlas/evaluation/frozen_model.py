"""Running a module for measurement without changing it, and making its untrained control."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.contracts import HasUntrainedCopy, inputs_of
from lightning_atlas.copies import copy_of, forget_training
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation import pixel_range
from lightning_atlas.evaluation.control_check import FirstCalls
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.rows import Rows
from lightning_atlas.evaluation.transfer_hooks import TransferHooks
from lightning_atlas.precision import at_least_float32
from lightning_atlas.randomness import run_seed, seeded

# All callbacks share one untrained copy of a model. It stays on the CPU between measurements.
_controls: WeakKeyDictionary[nn.Module, tuple[object, nn.Module]] = WeakKeyDictionary()


class Feed:
    """Hands inputs to a model and its control as the model's steps get them, while it is held."""

    def __init__(self, module: Any, trainer: Trainer, data: Any) -> None:
        self.module, self.trainer = module, trainer
        self.hooks = TransferHooks(module, trainer, data)
        self.doubts = self.hooks.doubts
        self.model_calls, self.control_calls = FirstCalls(), FirstCalls()
        self._takes_uint8: bool | None = None

    def call(self, function: Callable[[Tensor], Any], inputs: Tensor, is_control: bool) -> Any:
        calls = self.control_calls if is_control else self.model_calls
        with torch.no_grad():
            inputs = self.hooks(inputs)
            with self.trainer.precision_plugin.forward_context():
                return at_least_float32(calls.run(function, self._in_range(inputs)))

    def _in_range(self, inputs: Tensor) -> Tensor:
        if not pixel_range.is_uint8_images(inputs):
            return inputs
        if self._takes_uint8 is None:
            self._takes_uint8, doubt = pixel_range.takes_uint8(self.module, inputs)
            self.doubts.extend([doubt] if doubt else [])
        return inputs if self._takes_uint8 else pixel_range.as_floats(inputs, self.module)


# A Subject that wraps a part of the held model, or its control, finds the model's Feed here.
_feed: ContextVar[Feed | None] = ContextVar("feed", default=None)


class Subject:
    """Runs `module` the way its trainer would: with its hooks, device and precision."""

    def __init__(self, module: nn.Module, trainer: Trainer, is_control: bool = False) -> None:
        self.module = module
        self.trainer = trainer
        self.is_control = is_control
        self.device = trainer.strategy.root_device
        self.feed = _feed.get() or Feed(module, trainer, datamodule_of(trainer))

    def call(self, function: Callable[[Tensor], Any], inputs: Tensor) -> Any:
        """`function(inputs)` without gradients. A tensor comes back in float32 or better."""
        return self.feed.call(function, inputs, self.is_control)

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
        for batch in distributed.share(batches):
            features.add(self.features(inputs_of(batch)))
            labels.add(torch.as_tensor(batch[1]))
        all_features = distributed.gather_rows(features.joined())
        all_labels = distributed.gather_rows(labels.joined())
        if all_features is None or all_labels is None:
            raise InputError("A labelled split is empty. Give it at least one sample.")
        return all_features, all_labels


@contextmanager
def held_still(
    module: LightningModule, trainer: Trainer, data: Any = None, is_alone: bool = False
) -> Iterator[Subject]:
    """Measure `module` without changing its BatchNorm statistics, modes or any random stream.

    `data` is the DataModule, if the trainer has none attached. With `is_alone`, no other process
    takes part, even if there are some.
    """
    modes = {layer: layer.training for layer in module.modules()}
    in_step = nullcontext() if is_alone else _like_rank_0(module)
    # `validate` and `test` run in inference mode, whose tensors cannot train a probe.
    with torch.inference_mode(False), torch.no_grad(), in_step, seeded(run_seed()):
        token = _feed.set(Feed(module, trainer, datamodule_of(trainer) if data is None else data))
        try:
            yield Subject(module.eval(), trainer)
        finally:
            _feed.reset(token)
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


def is_yet_to_train(module: nn.Module) -> bool:
    """Whether one of our methods still has its first weights, and so rightly equals its control."""
    if not hasattr(module, "init_seed") or module not in _controls:
        return False
    pairs = zip(module.parameters(), _controls[module][1].parameters(), strict=False)
    return all(torch.equal(ours.cpu(), first) for ours, first in pairs)


def _untrained_copy(module: nn.Module) -> nn.Module:
    if isinstance(module, HasUntrainedCopy):
        twin = module.untrained_copy()
        return copy_of(twin) if twin is module else twin  # The control is moved between devices.
    twin = copy_of(module).cpu()
    forget_training(twin)
    return twin
