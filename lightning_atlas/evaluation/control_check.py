"""Checking an untrained control on the outputs that a measurement computes anyway."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.fabric.utilities.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ROWS = 32
_SAME = 1e-5
_CONSTANT = 1e-4
_VANISHED = 1e-7


class Call(NamedTuple):
    function: Callable[[Tensor], Any]
    inputs: Tensor
    outputs: Tensor


class FirstCalls(list[Call]):
    """A few rows from the first calls of one function."""

    def run(self, function: Callable[[Tensor], Any], inputs: Tensor) -> Any:
        is_full = sum(len(call.inputs) for call in self) >= _ROWS
        if is_full or (self and function != self[0].function):
            return function(inputs)
        rows = slice(None, None, max(len(inputs) // _ROWS, 1))
        kept = inputs[rows].clone()
        result = function(inputs)
        outputs = _leading(result)
        if isinstance(outputs, Tensor) and outputs.ndim and len(outputs) == len(inputs):
            self.append(Call(function, kept, outputs[rows].clone()))
        return result


def control_fault(model: FirstCalls, control: FirstCalls, may_be_equal: bool) -> str | None:
    """Why the control is no control, or None."""
    if not control:
        return None
    alike = [call for call in control if call.inputs.shape[1:] == control[0].inputs.shape[1:]]
    if not _varies(torch.cat([call.outputs for call in alike])):
        if _varies(torch.cat([call.inputs for call in alike])):
            return "gives nearly the same output for every input"
        return None
    compared = [
        _are_close(ours.outputs, theirs.outputs)
        for ours, theirs in zip(model, control, strict=False)
        if torch.equal(ours.inputs, theirs.inputs)
    ]
    if compared and all(compared) and not may_be_equal and _uses_weights(model[0]):
        return "gives the same outputs as the model, so it still has the model's weights"
    return None


def _leading(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result


def _varies(rows: Tensor) -> bool:
    rows = rows.cpu().double()
    spread = (rows.amax(0) - rows.amin(0)).max()
    return not spread <= max(_CONSTANT * float(rows.square().mean().sqrt()), _VANISHED)


def _are_close(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and bool(
        (left.float() - right.float()).abs().max() <= _SAME * left.float().abs().max()
    )


def _uses_weights(call: Call) -> bool:
    """A function of the inputs alone, such as the raw pixels, is rightly its own control."""
    function = call.function.forward if isinstance(call.function, nn.Module) else call.function
    inputs = call.inputs.clone()
    tracker = _Derived(inputs)
    try:
        with torch.compiler.set_stance("force_eager"), tracker:
            outputs = _leading(function(inputs))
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
