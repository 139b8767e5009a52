"""The control: the model as its fit began or, where there was no fit, with random weights."""

from contextlib import suppress
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode

from lightning_atlas.contracts import HasUntrainedCopy
from lightning_atlas.copies import copy_of, forget_training, unsaved_tensors
from lightning_atlas.evaluation.subject import Subject
from lightning_atlas.randomness import run_seed, seeded
from lightning_atlas.results import RANDOM_WEIGHTS, STARTING_WEIGHTS
from lightning_atlas.starts import start_of

_SAME, _CONSTANT = 1e-5, 1e-4


def make_control(module: nn.Module) -> tuple[nn.Module, str]:
    """The control, and what weights it has."""
    start = start_of(module)
    if start and start.weights is not None:
        # It may be impossible to copy, or have parts that the start lacks.
        with suppress(ValueError, KeyError, RuntimeError):
            twin = copy_of(module)
            for name in module.state_dict().keys() - start.weights.keys():
                if name.endswith("_mask"):  # Pruning chose it by the trained weights.
                    path, _, weight = name.removesuffix("_mask").rpartition(".")
                    prune.remove(twin.get_submodule(path), weight)
            kept = twin.state_dict()  # A head may have been taken off.
            strict = getattr(module, "strict_loading", True)  # Frozen parts may be left out.
            twin.load_state_dict({name: start.weights[name] for name in kept}, strict)
            for name, tensor in unsaved_tensors(twin, module).items():
                if name in start.weights and start.weights[name].shape == tensor.shape:
                    tensor.data = start.weights[name].to(tensor, copy=True)
            return twin, STARTING_WEIGHTS
    with seeded(run_seed()):
        if isinstance(module, HasUntrainedCopy):
            twin = module.untrained_copy()
            twin = copy_of(twin) if twin is module else twin  # It is moved between devices.
        else:
            forget_training(twin := copy_of(module).cpu(), module)
    return twin, STARTING_WEIGHTS if start and start.weights is None else RANDOM_WEIGHTS


def fault_of_control(model: Subject, control: Subject, weights: str) -> str | None:
    """Why the copy is no control, or None."""
    if control.example is None:
        return None
    read, inputs = control.example
    if not _varies(theirs := control.encoder(read)(inputs.clone()).float()):
        return "gives nearly the same output for every input" if _varies(inputs) else None
    # One of our methods that has not trained rightly has the weights of its seed.
    if weights != RANDOM_WEIGHTS or hasattr(model.module, "init_seed"):
        return None
    ours = model.encoder(read)(inputs.clone()).float()
    is_same = ours.shape == theirs.shape and (ours - theirs).abs().max() <= _SAME * ours.abs().max()
    if is_same and _uses_weights(model, read, inputs):
        return "gives the same outputs as the model, so it still has the model's weights"
    return None


def _varies(rows: Tensor) -> bool:
    rows = rows.cpu().double()
    spread = (rows.amax(0) - rows.amin(0)).max()
    return not spread <= _CONSTANT * rows.square().mean().sqrt()


def _uses_weights(model: Subject, read: Any, inputs: Tensor) -> bool:
    """A function of the inputs alone, such as the raw pixels, is rightly its own control."""
    function, inputs = read(model.module), model.prepare(inputs).clone()
    tracker = _Derived(inputs)
    try:
        with torch.compiler.set_stance("force_eager"), tracker:
            outputs = getattr(function, "forward", function)(inputs)
    except RuntimeError:  # Weights of another precision, for one.
        return True
    return tracker.met_others or id(outputs) not in tracker.tensors


class _Derived(TorchFunctionMode):
    """Follows the tensors that are computed from `inputs`, and notices any other."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self.tensors, self.met_others = {id(inputs): inputs}, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: list[Tensor] = []
        apply_to_collection([args, kwargs], Tensor, given.append)
        leaves_torch = getattr(func, "__name__", "") in ("numpy", "__array__", "tolist")
        self.met_others |= leaves_torch or any(id(t) not in self.tensors for t in given)
        result = func(*args, **(kwargs or {}))
        apply_to_collection(result, Tensor, lambda made: self.tensors.setdefault(id(made), made))
        return result
