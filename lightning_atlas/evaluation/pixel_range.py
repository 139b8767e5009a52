"""Deciding whether a module takes uint8 images as they are, or as floats in [0, 1]."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_atlas.contracts import inputs_of
from lightning_atlas.errors import InputError

_LARGEST_SCALED = 32
"""No normalisation of pixels reaches this, and unscaled bytes go far beyond it."""

_steps_scale_pixels: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def is_uint8_images(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.dtype == torch.uint8 and inputs.ndim >= 3


def as_floats(images: Tensor, module: nn.Module) -> Tensor:
    return images.to(getattr(module, "dtype", torch.float32)) / 255


def takes_uint8(module: nn.Module, images: Tensor) -> tuple[bool, str | None]:
    """The answer, and a warning if it is a guess.

    Unless the module says, it is shown a black and a white image, to see what reaches its first
    layer of weights.
    """
    if (stated := _stated(module)) is not None:
        return stated, None
    trial = images.new_zeros(2, *images.shape[1:])
    trial[1] = 255
    with _first_layer_inputs(module) as seen:
        if not _accepts(module, trial):
            takes_floats = _accepts(module, as_floats(trial, module))
            if takes_floats and _steps_scale_pixels.get(module) is False:
                raise InputError(
                    f"{type(module).__name__}.forward fails on uint8 images, and its steps do not "
                    "scale them to [0, 1]. Convert them in forward or in on_after_batch_transfer."
                )
            return not takes_floats, None
    is_for_floats = False
    if seen:
        black, white = seen[0][0], seen[0][-1]
        contrast, offset = (white - black).abs().max(), black.abs().max()
        if not (black.is_floating_point() and contrast > _LARGEST_SCALED):
            return True, None
        # It divides by a deviation under 1, or subtracts a mean that is far too small for bytes.
        is_for_floats = bool(contrast > 256 or 0 < offset <= 1)
    elif next(module.parameters(), None) is None:
        return True, None
    if module in _steps_scale_pixels:
        return not _steps_scale_pixels[module], None
    given = "floats in [0, 1]" if is_for_floats else "uint8 from 0 to 255"
    return not is_for_floats, (
        f"The images are uint8, and {type(module).__name__} does not appear to scale them. It was "
        f"given {given}, which is a guess. Set its attribute `takes_uint8` to False if forward "
        "expects floats in [0, 1], or to True if it expects bytes."
    )


@contextmanager
def watching_step(module: nn.Module, batch: Any) -> Iterator[None]:
    """Learn, once, whether the module's own step scales the uint8 images of `batch`."""
    with suppress(InputError):  # A batch of another form holds no images to watch.
        batch = inputs_of(batch)
    if not is_uint8_images(batch) or module in _steps_scale_pixels or _stated(module) is not None:
        yield
        return
    with _first_layer_inputs(module) as seen:
        yield
    if seen and batch.max() > 2 * _LARGEST_SCALED:
        _steps_scale_pixels[module] = bool(seen[0].float().abs().max() <= _LARGEST_SCALED)


def _stated(module: nn.Module) -> bool | None:
    is_our_method = hasattr(module, "encoder_takes_uint8")  # These scale images themselves.
    return getattr(module, "takes_uint8", True if is_our_method else None)


def _accepts(module: nn.Module, inputs: Tensor) -> bool:
    try:
        with torch.compiler.set_stance("force_eager"):
            module(inputs.clone())
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return False
    return True


@contextmanager
def _first_layer_inputs(module: nn.Module) -> Iterator[list[Tensor]]:
    """A list that receives the input of the first layer with weights to be called."""
    seen: list[Tensor] = []

    def record(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not seen and arguments and isinstance(arguments[0], Tensor):
            seen.append(arguments[0].detach().clone())

    with ExitStack() as hooks:
        for layer in module.modules():
            is_scripted = isinstance(layer, torch.jit.ScriptModule)  # These take no hooks.
            if not is_scripted and isinstance(getattr(layer, "weight", None), Tensor):
                hooks.enter_context(layer.register_forward_pre_hook(record))
        yield seen
