"""The plugin that turns on everything that makes training fast on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from textwrap import shorten
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.compat import trainer_of
from lightning_atlas.errors import InputError, warn
from lightning_atlas.gpu.compiled_loss import CompiledLoss, Terms, autocast
from lightning_atlas.gpu.resident import ResidentTables, free_bytes
from lightning_atlas.precision import tf32, without_tf32

_AMPERE = (8, 0)  # The first GPUs with bf16 and TF32.
_OVERWRITES = "a replay would overwrite gradients that are kept from one batch to the next"


class FastPath(Precision):
    """Fast training on a GPU: `Trainer(plugins=FastPath())`. See docs/reference/fast-path.md.

    It takes the place of the Trainer's `precision`. Only training steps use bf16 and TF32, so
    validation, testing and prediction are in exact float32. It warns once about each part that it
    has to leave off, and adds nothing to a checkpoint.

    Args:
        bf16: Run training steps under bf16 autocast.
        tf32: Let the float32 matrix products and convolutions of training steps use TF32.
        memory_share: Keep the data on the device if it fits in this share of the free memory.
            0 streams all data.
        compile: Compile the loss of our methods, and replay it as a CUDA graph.
        on_cpu: Use bf16 and the compiled step on a CPU too. That is for testing, and is slow.
    """

    backend: str | Callable[..., Any] = "inductor"
    """The backend of `torch.compile`. Only the default makes CUDA graphs."""

    def __init__(
        self,
        bf16: bool = True,
        tf32: bool = True,
        memory_share: float = 0.5,
        compile: bool = True,
        on_cpu: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= memory_share <= 1:
            raise InputError(f"memory_share must be from 0 to 1, but it is {memory_share}.")
        self.asked = {"bf16": bf16, "TF32": tf32, "the compiled step": compile}
        self.memory_share, self.on_cpu = memory_share, on_cpu
        self.in_use: set[str] = set()
        """The parts that the latest `fit` was still using when it ended."""
        self._device = torch.device("cpu")
        self._tables: ResidentTables | None = None
        self._loss: CompiledLoss | None = None

    # For DataModules and methods

    def resident_tables(self, trainer: Trainer) -> ResidentTables | None:
        """Where data stays until the Trainer's present call ends."""
        if self._tables is None and self.memory_share and trainer.state.status == "running":
            device = trainer.strategy.root_device
            room = self.memory_share * free_bytes(device, trainer.num_devices)
            self._tables = ResidentTables(device, room, self._warn)
        return self._tables

    def loss_terms(self, method: Any, anchor: Tensor, positive: Tensor) -> Terms:
        """The terms of a training step, from the compiled loss wherever that can be used."""
        if "the compiled step" in self.in_use and not torch.compiler.is_compiling():
            # Asked at every step, since a callback may start the accumulation in any epoch.
            if "CUDA graphs" in self.in_use and method.trainer.accumulate_grad_batches > 1:
                self._leave_off(["CUDA graphs"], _OVERWRITES)
            try:
                self._loss = self._loss or self._compile(method, anchor, positive)
                if self._loss.fits(anchor, positive):  # A loader's last batch may be smaller.
                    return self._loss(anchor, positive)
            except Exception as error:  # An error in the method itself is raised again below.
                reason = shorten(str(error), 200, placeholder=" …")
                if self._loss is not None:
                    reason = f"the loss has changed since it was compiled ({reason})"
                self._leave_off(["the compiled step", "CUDA graphs"], reason)
        return method.loss_terms(anchor, positive)

    def _compile(self, method: Any, anchor: Tensor, positive: Tensor) -> CompiledLoss:
        bf16, cuda_graphs = "bf16" in self.in_use, "CUDA graphs" in self.in_use
        return CompiledLoss(method, anchor, positive, bf16, cuda_graphs, self.backend)

    # Lightning's hooks

    def convert_module(self, module: nn.Module) -> nn.Module:
        """The first hook that is called once the device is known."""
        assert isinstance(module, LightningModule)
        if (trainer := trainer_of(module)) and trainer.state.fn == "fit":
            self._choose_parts(module, trainer)
        return module

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        bf16 = autocast(self._device, True) if "bf16" in self.in_use else nullcontext()
        with bf16, tf32("TF32" in self.in_use):
            yield

    def forward_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """For the steps that validate, test and predict."""
        return without_tf32()

    def backward(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        with tf32("TF32" in self.in_use):
            super().backward(*args, **kwargs)

    def teardown(self) -> None:
        if self._tables is not None:
            self._tables.tables.clear()
        self._tables = self._loss = None

    # Choosing the parts

    def _choose_parts(self, module: LightningModule, trainer: Trainer) -> None:
        device = self._device = trainer.strategy.root_device
        self.in_use = {part for part, is_asked in self.asked.items() if is_asked}
        if device.type != "cuda":
            parts = ["TF32"] if self.on_cpu else list(self.asked)
            self._leave_off(parts, f"this run is on the {device.type.upper()}, not a CUDA GPU")
        elif torch.cuda.get_device_capability(device) < _AMPERE:
            self._leave_off(["bf16", "TF32"], "this GPU is older than Ampere, and has neither")
        if not hasattr(module, "loss_terms"):
            self._leave_off(["the compiled step"], f"{type(module).__name__} is not a PairMethod")
        if distributed.world_size() > 1:
            self._leave_off(["the compiled step"], "the loss gathers from the other processes")
        if device.type == "cuda" and "the compiled step" in self.in_use:
            self.in_use.add("CUDA graphs")
        if not module.automatic_optimization or is_overridden("optimizer_zero_grad", module):
            self._leave_off(["CUDA graphs"], _OVERWRITES)
        self.precision = "bf16-mixed" if "bf16" in self.in_use else "32-true"

    def _leave_off(self, parts: list[str], reason: str) -> None:
        if dropped := [part for part in parts if part in self.in_use]:
            self.in_use -= set(dropped)
            self._loss = None
            names = " and ".join(filter(None, [", ".join(dropped[:-1]), dropped[-1]]))
            self._warn(f"FastPath leaves off {names}: {reason.rstrip('.')}.")

    def _warn(self, message: str) -> None:
        if distributed.rank() == 0:
            warn(self, message)


def fast_path_of(trainer: Trainer | None) -> FastPath | None:
    plugin = None if trainer is None else trainer.precision_plugin
    return plugin if isinstance(plugin, FastPath) else None
