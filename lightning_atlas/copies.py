"""Copying any module and giving it new random weights, to make its untrained control."""

import copy
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from lightning_atlas import compat
from lightning_atlas.errors import InputError
from lightning_atlas.networks.initialisation import open_residual_branches

Module = TypeVar("Module", bound=nn.Module)

_NEUTRAL = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}


def copy_of(module: Module) -> Module:
    """A deep copy, even of a module that is compiled, or keeps an activation or a factory."""
    copies: dict[int, Any] = {}
    for value in (value for layer in module.modules() for value in vars(layer).values()):
        if isinstance(value, partial) and _is_from_jsonargparse(value.func):
            copies[id(value)] = value  # Share it: a copy would include the running Trainer.
    try:
        with _CopyingDetached():
            twin = copy.deepcopy(module, copies)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"{type(module).__name__} cannot be copied to make its untrained control ({error}). "
            "Give it a method `untrained_copy()` that returns a new one."
        ) from error
    # deepcopy shares functions, so a compiled method, a lambda or a hook would use the original.
    for layer in twin.modules():
        for holder in (vars(layer), *compat.forward_hooks(layer)):
            for key, value in holder.items():
                if isinstance(value, FunctionType):
                    holder[key] = _rebound(value, copies)
    return twin


class _CopyingDetached(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that is part of a graph, such as a loss in a list."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _rebound(value: Any, copies: dict[int, Any], depth: int = 4) -> Any:
    """`value`, with the parts of the module that it refers to replaced by their copies."""
    if isinstance(value, nn.Module | Tensor | dict | list):
        return copies.get(id(value), value)
    if isinstance(value, MethodType):
        owner = _rebound(value.__self__, copies)
        return value if owner is value.__self__ else MethodType(value.__func__, owner)
    if not isinstance(value, FunctionType) or not depth:
        return value
    if (plain := compat.before_compiling(value)) is not value:
        rebound = _rebound(plain, copies, depth - 1)
        return value if rebound is plain else rebound
    cells = list(value.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # The cell is empty.
            contents = _rebound(cell.cell_contents, copies, depth - 1)
            cells[index] = cell if contents is cell.cell_contents else CellType(contents)
    if all(map(is_, cells, value.__closure__ or ())):
        return value
    made = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, tuple(cells))
    made.__kwdefaults__ = value.__kwdefaults__
    return made


def _is_from_jsonargparse(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("jsonargparse")


@torch.no_grad()
def forget_training(module: nn.Module, original: nn.Module | None = None) -> None:
    """Give any module new random weights, in place, but for what it shares with its `original`."""
    module = nn.ModuleList([module, *_unregistered(module, original).values()])
    # This covers parameters that no layer resets, such as a class token. Only their scale stays.
    for parameter in module.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            values = parameter.to_dense().float().nan_to_num(0, 0, 0).ravel()
            if len(values) == 1 or values.diff().any():  # Equal entries are as they were made.
                parameter.normal_(std=float(values.square().mean().sqrt()))
    # Children go first, so that a parent's initialiser overrides theirs.
    for layer in reversed(list(module.modules())):
        resets = compat.weight_resets(layer)
        if not resets:
            _reset_by_name(layer)
        # A parametrized weight is computed from others, which only an assignment reaches.
        with parametrize.cached():
            for reset in resets:
                reset()
            computed = {name: getattr(layer, name) for name in _invertible(layer) if resets}
        for name, value in computed.items():
            setattr(layer, name, value)
            for _ in range(15):  # A spectral norm finds its new singular vectors, as when built.
                layer.get_submodule(f"parametrizations.{name}").train()()
    open_residual_branches(module)


def unsaved_tensors(module: nn.Module, original: nn.Module | None = None) -> dict[str, Tensor]:
    """Those that its state dict leaves out, plain attributes too. Training can change them."""
    saved, found = module.state_dict(), dict[int, tuple[str, Tensor]]()
    places = {t.data_ptr() for t in saved.values() if _is_dense(t)}  # A wrapper may rename them.
    for path, part in {"": module, **_unregistered(module, original)}.items():
        layers = part.named_modules(prefix=path)
        held = ((f"{at}.{name}", v) for at, layer in layers for name, v in vars(layer).items())
        # A checkpoint with another subclass of Tensor could be loaded only by pickle.
        plain = ((n, v) for n, v in held if type(v) in (Tensor, nn.Parameter))
        for name, tensor in (*part.named_parameters(path), *part.named_buffers(path), *plain):
            if _is_dense(tensor) and tensor.data_ptr() not in places:
                found.setdefault(id(tensor), (name, tensor))
    return {f"unsaved/{name}": t for name, t in found.values() if name not in saved}


def _is_dense(value: Any) -> bool:
    is_made = isinstance(value, Tensor) and not (nn.parameter.is_lazy(value) or value.is_meta)
    return is_made and value.is_floating_point() and value.layout == torch.strided


def _unregistered(module: nn.Module, original: nn.Module | None = None) -> dict[str, nn.Module]:
    """Layers in plain lists, dicts and objects, where a frozen or EMA network is often kept."""
    found: dict[str, nn.Module] = {}
    for path, layer in module.named_modules():
        for name, value in vars(layer).items():
            if not callable(value):  # A copy shares functions and classes with the original.
                held = value if isinstance(value, dict) else getattr(value, "__dict__", {}) or {}
                items = enumerate(value) if isinstance(value, list | tuple) else held.items()
                found |= {f"{path}.{name}.{k}": v for k, v in items if isinstance(v, nn.Module)}
    theirs = [] if original is None else _unregistered(original).values()
    shared = set(map(id, theirs))  # An object's `__deepcopy__` may return itself.
    return {path: part for path, part in found.items() if id(part) not in shared}


def _invertible(layer: Any) -> list[str]:
    """The names of the layer's parametrized weights that can be assigned to."""
    steps = layer.parametrizations if parametrize.is_parametrized(layer) else {}
    return [n for n in steps if all(hasattr(step, "right_inverse") for step in steps[n])]


def _reset_by_name(layer: nn.Module) -> None:
    """torch's usual values, for scripted, exported or frozen layers, which have no initialiser."""
    tensors = dict(layer.named_parameters(recurse=False))
    buffers = dict(layer.named_buffers(recurse=False))
    for name, tensor in (tensors | buffers if "running_var" in buffers else tensors).items():
        if name in _NEUTRAL and tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            if name == "weight" and tensor.ndim > 1:
                nn.init.kaiming_uniform_(tensor, a=5**0.5)
            else:
                tensor.fill_(_NEUTRAL[name])
