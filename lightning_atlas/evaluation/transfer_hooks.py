"""Passing a callback's inputs through Lightning's batch-transfer hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.fabric.utilities.apply_func import apply_to_collection
from lightning.pytorch.utilities import CombinedLoader, move_data_to_device
from torch import Tensor

from lightning_atlas import compat
from lightning_atlas.contracts import PairBatch, PairData
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import one_pass
from lightning_atlas.randomness import run_seed, seeded

_HOOKS = _BEFORE, _TRANSFER, _AFTER = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)


class TransferHooks:
    """Does to some inputs what Lightning does to the first view of a batch, before a step.

    Hooks are written for the module's own batches, and a callback's may be laid out otherwise. So
    the inputs are put in place of the views of one of the module's batches.
    """

    def __init__(self, module: LightningModule, trainer: Trainer, data: Any) -> None:
        self.module, self.trainer, self.data = module, trainer, data
        # As in Lightning, a DataModule's hook replaces the module's.
        self.owners = {n: o for o in (module, data) for n in _HOOKS if _overrides(o, n)}
        self.doubts: list[str] = []
        self._is_random: bool | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self.owners:
            return self._moved(inputs)
        batch: Any = PairBatch(inputs, inputs)
        if self._own_loader is not None:
            if self._example is None:
                return self._moved(inputs)
            own_batch, before, after = self._example
            if _kind(inputs) == _kind(after) != _kind(before):  # They are already prepared.
                return self._moved(inputs)
            if self._is_random is None:
                self._check_for_randomness(own_batch, before, after)
            batch = _filled(own_batch, inputs)
        try:
            result = _first_view(self._run(batch))
            if result is None or len(result) != len(inputs):
                raise ValueError("it did not return one row for each input")
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            raise InputError(
                f"{self._names} failed on inputs of shape {list(inputs.shape)} ({error}). Give "
                "the callbacks inputs like those that the module's own loaders yield."
            ) from error
        return result

    @property
    def _names(self) -> str:
        return " and ".join(f"{type(o).__name__}.{name}" for name, o in self.owners.items())

    @cached_property
    def _own_loader(self) -> Any:
        """None stands for our DataModules' pairs, when the Trainer is not running."""
        loaders = compat.evaluation_loader(self.trainer)
        if loaders is None and self.data is not None and not isinstance(self.data, PairData):
            loaders = self.data.test_dataloader()
        if loaders is None or isinstance(loaders, CombinedLoader):
            return None if loaders is None else loaders.flattened[0]
        return CombinedLoader(loaders).flattened[0]

    @cached_property
    def _example(self) -> tuple[Any, Tensor, Tensor] | None:
        """One of the module's own batches, with its first view before and after the hooks."""
        batch = after = None
        if not isinstance(self._own_loader, Iterator):  # Reading one would use a batch up.
            batch = next(one_pass(self._own_loader, "val"), None)
        if (before := _first_view(batch)) is not None:
            after = _first_view(self._run(_filled(batch, before)))
        if before is None or after is None or len(before) != len(after):
            self.doubts.append(
                f"The callbacks skip {self._names}, so the module may get other inputs than in its "
                "steps. They need a loader that can be read again, whose batches are tensors in "
                "tuples, lists or dicts and keep their size. Or prepare the inputs in forward."
            )
            return None
        for stand_in in (torch.zeros_like, torch.ones_like):
            with suppress(RuntimeError, ValueError, LookupError):
                other = _first_view(self._run(_filled(batch, before, stand_in)))
                if not _are_alike(other, after):
                    self.doubts.append(
                        f"{self._names} uses other entries of a batch to prepare its inputs, and "
                        "the callbacks pass it only the inputs, so their scores may be wrong. "
                        "Prepare the inputs in the data set instead."
                    )
                    break
        return batch, before, after

    def _check_for_randomness(self, batch: Any, before: Tensor, after: Tensor) -> None:
        again = _first_view(self._run(_filled(batch, before), draw=1))
        self._is_random = not _are_alike(again, after)
        if self._is_random:
            self.doubts.append(
                f"{self._names} changes its inputs at random outside training too, so the "
                "callbacks score augmented inputs. Augment there only if `self.trainer.training`, "
                "or make the views in the data set or in the steps."
            )

    def _moved(self, inputs: Tensor) -> Tensor:
        return self.trainer.precision_plugin.convert_input(inputs.to(self._device))

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device

    def _run(self, batch: Any, draw: int = 0) -> Any:
        hooks = {name: getattr(owner, name) for name, owner in self.owners.items()}
        with ExitStack() as restore, seeded(run_seed() ^ draw):
            # Hooks often ask `self.trainer.training` whether to augment.
            if self.trainer.training:
                restore.callback(setattr, self.trainer, "training", True)
                self.trainer.validating = True
            if compat.trainer_of(self.module) is None:
                for owner in set(self.owners.values()):
                    restore.callback(setattr, owner, "trainer", None)
                    owner.trainer = self.trainer
            batch = self.trainer.precision_plugin.convert_input(batch)
            if _BEFORE in hooks:
                batch = hooks[_BEFORE](batch, 0)
            if _TRANSFER in hooks:
                batch = hooks[_TRANSFER](batch, self._device, 0)
            else:
                batch = move_data_to_device(batch, self._device)
            return hooks[_AFTER](batch, 0) if _AFTER in hooks else batch


def _overrides(owner: Any, name: str) -> bool:
    # Compare names, since `pytorch_lightning` defines separate classes.
    hook = getattr(owner, name, None)
    return hook is not None and getattr(hook, "__qualname__", None) != f"DataHooks.{name}"


def _are_alike(left: Tensor | None, right: Tensor) -> bool:
    return left is not None and left.shape == right.shape and left.allclose(right, equal_nan=True)


def _kind(inputs: Tensor) -> tuple[bool, tuple[int, ...]]:
    return inputs.is_floating_point(), tuple(inputs.shape[1:])


def _first_view(batch: Any) -> Tensor | None:
    """The first tensor of a tuple or list, or the largest of a dict."""
    if isinstance(batch, tuple | list) and batch:
        return _first_view(batch[0])
    if isinstance(batch, Mapping):
        views = (view for view in map(_first_view, batch.values()) if view is not None)
        return max(views, key=Tensor.numel, default=None)
    return batch if isinstance(batch, Tensor) and batch.ndim else None


def _filled(batch: Any, inputs: Tensor, stand_in: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """`batch` with copies of `inputs` as its views, and as many rows of everything else."""
    view = _first_view(batch)
    assert view is not None

    def fill(entry: Tensor) -> Tensor:
        if (entry.shape, entry.dtype) == (view.shape, view.dtype):
            return inputs.clone()  # A hook may work in place.
        has_rows = entry.shape[:1] == view.shape[:1]
        return stand_in(entry[torch.arange(len(inputs)) % len(view)] if has_rows else entry)

    return apply_to_collection(batch, Tensor, fill)
