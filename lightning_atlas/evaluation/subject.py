"""Running a module for measurement, without changing it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.contracts import inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.gathering import gathered
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.pixel_range import takes_uint8
from lightning_atlas.evaluation.readers import Reader, chart_number, representation
from lightning_atlas.evaluation.transfer_hooks import TransferHooks
from lightning_atlas.networks.modes import evaluating
from lightning_atlas.precision import at_least_float32, without_autocast, without_tf32
from lightning_atlas.randomness import run_seed, seeded


class Preparation:
    """Makes of a callback's inputs what the model's own steps would get."""

    def __init__(self, module: nn.Module, trainer: Trainer, data: Any) -> None:
        self.module, self.hooks = module, TransferHooks(module, trainer, data)
        self._takes_uint8: bool | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = self.hooks(inputs)
        if inputs.dtype != torch.uint8 or inputs.ndim < 3:
            return inputs
        if self._takes_uint8 is None:
            self._takes_uint8 = takes_uint8(self.module, inputs)
        dtype = getattr(self.module, "dtype", torch.float32)
        return inputs if self._takes_uint8 else inputs.to(dtype) / 255


class Subject:
    """Runs `module` the way its trainer would: with its hooks, device and precision."""

    def __init__(
        self,
        module: nn.Module,
        trainer: Trainer,
        is_control: bool = False,
        prepare: Callable[[Tensor], Tensor] | None = None,
        is_baseline: bool = False,
    ) -> None:
        self.module, self.trainer, self.is_control = module, trainer, is_control
        self.is_baseline, self.device = is_baseline, trainer.strategy.root_device
        whole = trainer.lightning_module or module  # A part gets its inputs as the whole does.
        self.prepare = prepare or Preparation(whole, trainer, datamodule_of(trainer))
        self.example: tuple[Reader, Tensor] | None = None
        """A few of the inputs that were encoded, with what was read of them."""

    def with_control(self, twin: nn.Module) -> "Subject":
        """The control runs its own hooks, which may use its weights.

        A newly built one may lack what `setup` made for them, and so borrows the model's.
        """
        prepare, is_whole = self.prepare, vars(self.module).keys() <= vars(twin).keys()
        if isinstance(prepare, Preparation) and prepare.module is self.module and is_whole:
            prepare = Preparation(twin, self.trainer, prepare.hooks.data)
        return Subject(twin, self.trainer, True, prepare)

    def call(self, function: Callable[[Tensor], Any], inputs: Tensor) -> Any:
        """`function(inputs)` without gradients. A tensor comes back in float32 or better."""
        with torch.no_grad():
            inputs = self.prepare(inputs)
            with self.trainer.precision_plugin.forward_context():
                return at_least_float32(function(inputs))

    def features(self, inputs: Tensor) -> Tensor:
        """The representation, `[batch, features]`, on the device."""
        return self.encoder(representation)(inputs)

    def encoder(self, read: Reader) -> Callable[[Tensor], Tensor]:
        """Gives the `[batch, features]` that `read` takes from the module, on the device."""
        function = read(self.module)

        def encode(inputs: Tensor) -> Tensor:
            self._keep_example(read, inputs[:: 1 + len(inputs) // 32])
            features = self.call(function, inputs)
            if not isinstance(features, Tensor) or features.ndim != 2:
                raise InputError(
                    f"{type(self.module).__name__}.forward must return [batch, features] to be "
                    "measured. Make it return the flattened representation."
                )
            return features if features.is_floating_point() else features.float()

        return encode

    def _keep_example(self, read: Reader, inputs: Tensor) -> None:
        """A control is judged on the rows that differ most, since data may begin quietly."""
        if self.is_baseline or read is chart_number:  # A healthy model may use only one chart.
            return
        kept = self.example
        if not kept or (self.is_control and read == kept[0] and _spread(inputs) > _spread(kept[1])):
            self.example = read, inputs.clone()

    def encode_labelled(
        self, batches: Iterable[Any], read: Reader = representation
    ) -> tuple[Tensor, Tensor]:
        """All `(features, labels)` of `(inputs, labels, ...)` batches, in order, on the CPU.

        The processes split the work, and each gets the whole result.
        """
        encode = self.encoder(read)
        found = gathered(batches, lambda b: (encode(inputs_of(b)), torch.as_tensor(b[1])))
        if not found:
            raise InputError("A labelled split is empty. Give it at least one sample.")
        return found[0], found[1]


def _spread(rows: Tensor) -> float:
    return float((rows.float() - rows[:1]).norm())


@contextmanager
def held_still(
    module: LightningModule, trainer: Trainer, data: Any = None, is_alone: bool = False
) -> Iterator[Subject]:
    """Measure `module` without changing its BatchNorm statistics, modes or any random stream.

    `data` is the DataModule, if the trainer has none attached. With `is_alone`, no other process
    takes part, even if there are some.
    """
    prepare = Preparation(module, trainer, datamodule_of(trainer) if data is None else data)
    in_step = nullcontext() if is_alone else _like_rank_0(module)
    # `validate` and `test` run in inference mode, whose tensors cannot train a probe.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        without_tf32(),
        without_autocast(trainer.strategy.root_device),
        in_step,
        seeded(run_seed()),
        evaluating(module),
    ):
        yield Subject(module, trainer, prepare=prepare)


@contextmanager
def first_seed() -> Iterator[None]:
    """Take the first process's seed, since many scripts seed each process differently."""
    own, first = run_seed(), distributed.first_value(run_seed())
    with ExitStack() as restore:
        if own != first:
            restore.callback(os.environ.update, PL_GLOBAL_SEED=str(own))
            os.environ["PL_GLOBAL_SEED"] = str(first)
        yield


@contextmanager
def _like_rank_0(module: nn.Module) -> Iterator[None]:
    """All processes measure one model, though only SyncBatchNorm keeps their statistics alike."""
    with first_seed(), ExitStack() as restore:
        for layer in module.modules() if distributed.world_size() > 1 else ():
            if getattr(layer, "track_running_stats", False):
                for name, buffer in list(layer.named_buffers(recurse=False)):
                    restore.callback(setattr, layer, name, buffer)
                    setattr(layer, name, distributed.first_tensor(buffer))
        yield
