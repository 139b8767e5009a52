"""Passing a callback's inputs through Lightning's batch-transfer hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, NoReturn

import torch
from lightning import Trainer
from lightning.fabric.utilities.apply_func import apply_to_collection
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_atlas import compat
from lightning_atlas.contracts import PairBatch, PairData
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import as_combined, one_pass
from lightning_atlas.randomness import run_seed, seeded

_HOOKS = _BEFORE, _TRANSFER, _AFTER = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_DRAWS = 32  # A hook may toss one coin for a whole batch.


class TransferHooks:
    """Does to some inputs what Lightning does to the first view of a batch, before a step.

    Hooks are written for the module's own batches, so the inputs take the place of the views in
    one of those. A `prepare_inputs` of the module or the DataModule replaces all this.
    """

    def __init__(self, module: Any, trainer: Trainer, data: Any) -> None:
        self.module, self.trainer, self.data = module, trainer, data
        self.device = trainer.strategy.root_device
        self.owners = hook_owners(module, data)
        self.own = getattr(data, "prepare_inputs", None) or getattr(module, "prepare_inputs", None)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.own or not self.owners:
            inputs = self.trainer.precision_plugin.convert_input(inputs).to(self.device)
            if not self.own:
                return inputs
            with self._attached():
                return self.own(inputs.clone())
        # A plain loader collates a list, which a hook may edit in place.
        pair = [inputs, inputs] if self.data is None else PairBatch(inputs, inputs)
        batch = pair if self._layout is None else self._layout
        if _first_view(batch).is_floating_point() != inputs.is_floating_point():
            self._refuse(f"is written for other inputs than the callback's, of {inputs.dtype}")
        try:
            prepared = _first_view(self._run(_filled(batch, inputs)))
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            self._refuse(f"fails on inputs of shape {list(inputs.shape)} ({error})")
        if len(prepared) != len(inputs):
            self._refuse("does not return one row for each input")
        return prepared

    @cached_property
    def _layout(self) -> Any:
        """One of the module's own batches. None stands for a pair, as our DataModules yield."""
        loaders = compat.evaluation_loader(self.trainer)
        if loaders is None and self.data is not None and not isinstance(self.data, PairData):
            with suppress(AttributeError, MisconfigurationException):  # It is not set up.
                loaders = self.data.test_dataloader()
        if loaders is None:
            return None
        loader = as_combined(loaders)
        if isinstance(first := loader.flattened[0], Iterator):
            self._refuse("needs a batch of a loader that can be read only once")
        batch = next(one_pass(first, "val"), None)
        if not len(view := _first_view(batch)):
            self._refuse("gets batches that are not tensors in tuples, lists or dicts")

        prepared = _first_view(self._run(_filled(batch, view)))
        others = (self._run(_filled(batch, view), draw) for draw in range(1, _DRAWS))
        if not all(_are_alike(prepared, other) for other in others):
            self._refuse("augments outside training too, which would lower the scores")
        for stand_in in (torch.zeros_like, torch.ones_like):
            other = prepared
            with suppress(RuntimeError, ValueError, LookupError):
                other = self._run(_filled(batch, view, stand_in))
            if not _are_alike(prepared, other):
                self._refuse("uses other entries of a batch, and callbacks have only the inputs")
        return batch

    def _run(self, batch: Any, draw: int = 0) -> Any:
        with ExitStack() as restore, self._attached(), seeded(run_seed() ^ draw):
            # Hooks often ask `self.trainer.training` whether to augment.
            if self.trainer.training:
                restore.callback(setattr, self.trainer, "training", True)
                self.trainer.validating = True
            batch = self.trainer.precision_plugin.convert_input(batch)
            return through_hooks(batch, self.owners, self.device)

    @contextmanager
    def _attached(self) -> Iterator[None]:
        """Hooks may read `self.trainer`, which a control and a loaded run lack."""
        with ExitStack() as restore:
            for owner in filter(compat.lacks_trainer, (self.module, self.data)):
                restore.callback(setattr, owner, "trainer", None)
                owner.trainer = self.trainer
            yield

    def _refuse(self, cause: str) -> NoReturn:
        names = " or ".join(f"{type(owner).__name__}.{name}" for name, owner in self.owners.items())
        raise InputError(
            f"{names} {cause}. Give that class a method `prepare_inputs(inputs)`, which returns "
            "what forward needs for a batch of inputs. The callbacks then skip the hook."
        )


def hook_owners(module: Any, data: Any) -> dict[str, Any]:
    """Who defines each hook. As in Lightning, a DataModule's hook replaces the module's."""
    return {name: owner for owner in (module, data) for name in _HOOKS if _overrides(owner, name)}


def through_hooks(batch: Any, owners: dict[str, Any], device: torch.device) -> Any:
    """A batch as a step gets it."""
    hooks = {name: getattr(owner, name) for name, owner in owners.items()}
    if _BEFORE in hooks:
        batch = hooks[_BEFORE](batch, 0)
    batch = hooks.get(_TRANSFER, _moved)(batch, device, 0)
    return hooks[_AFTER](batch, 0) if _AFTER in hooks else batch


def _overrides(owner: Any, name: str) -> bool:
    # Compare names, since `pytorch_lightning` defines separate classes.
    hook = getattr(owner, name, None)
    return hook is not None and getattr(hook, "__qualname__", None) != f"DataHooks.{name}"


def _moved(batch: Any, device: torch.device, _: int) -> Any:
    return move_data_to_device(batch, device)


def _are_alike(view: Tensor, batch: Any) -> bool:
    other = _first_view(batch)
    return view.shape == other.shape and view.allclose(other, equal_nan=True)


def _first_view(batch: Any) -> Tensor:
    """The first tensor of a tuple or list, or the largest of a dict. Empty if there is none."""
    if isinstance(batch, tuple | list) and batch:
        return _first_view(batch[0])
    if isinstance(batch, Mapping) and batch:
        return max(map(_first_view, batch.values()), key=Tensor.numel)
    return batch if isinstance(batch, Tensor) and batch.ndim else torch.empty(0)


def _filled(batch: Any, inputs: Tensor, stand_in: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """`batch` with copies of `inputs` as its views, and as many rows of everything else."""
    view = _first_view(batch)

    def fill(entry: Tensor) -> Tensor:
        if (entry.shape, entry.dtype) == (view.shape, view.dtype):
            return inputs.clone()  # A hook may work in place.
        has_rows = entry.shape[:1] == view.shape[:1]
        return stand_in(entry[torch.arange(len(inputs)) % len(view)] if has_rows else entry)

    return apply_to_collection(batch, Tensor, fill)
