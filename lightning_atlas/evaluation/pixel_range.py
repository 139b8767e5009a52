"""Whether a module takes uint8 images as they are, or as floats in [0, 1]."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lightning_atlas.errors import InputError

_LARGEST_SCALED = 32
"""No normalisation of pixels reaches this, and unscaled bytes go far beyond it."""


def takes_uint8(module: nn.Module, images: Tensor) -> bool:
    """Unless the module says, it does if its `forward` accepts a white image and scales it down."""
    is_our_method = hasattr(module, "encoder_takes_uint8")  # These scale images themselves.
    if (stated := getattr(module, "takes_uint8", is_our_method or None)) is not None:
        return stated
    seen: list[Tensor] = []
    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for layer in module.modules():
            is_scripted = isinstance(layer, torch.jit.ScriptModule)  # These take no hooks.
            if not is_scripted and isinstance(getattr(layer, "weight", None), Tensor):
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: seen.extend(x)))
        try:
            module(torch.full_like(images[:2], 255))
        except (RuntimeError, TypeError, ValueError, AssertionError):
            return False
    if seen and seen[0].is_floating_point() and seen[0].abs().max() > _LARGEST_SCALED:
        raise InputError(
            f"The images are uint8, and {type(module).__name__}.forward does not scale them. Set "
            "its attribute `takes_uint8`: False for floats in [0, 1], or True for bytes."
        )
    return True
