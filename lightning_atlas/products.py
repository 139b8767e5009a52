"""Large matrix products on a CPU: by the faster of torch's two libraries, and without dead units.

torch gives float32 products to Intel's MKL, which leaves AVX-512 unused on AMD's processors.
oneDNN uses it, at the same precision. torch has no public way to choose it for dense tensors, so
this file uses two private names. It cannot take them from `compat`, which imports Lightning.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_CPU = torch.cpu.get_capabilities()
_PREFERS_ONEDNN = bool(
    torch.backends.mkldnn.is_available() and _CPU.get("avx512_f") and "AMD" in _CPU["cpu_name"]
)
_LEAST_MULTIPLICATIONS = 2**23  # oneDNN compiles each new shape, which a small one cannot repay.
_MULTIPLE = 32  # It also keeps up to a gigabyte of them, so it is given few shapes.
_DEAD_MULTIPLE = 256
_LEAST_ROWS = 64  # For fewer, copying the weight's columns takes longer than it saves.


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, to rounding."""
    if not _suits_onednn(inputs, weight):
        return F.linear(inputs, weight, bias)
    spare = -len(inputs) % _MULTIPLE
    padded = F.pad(inputs, (0, 0, 0, spare)) if spare else inputs
    return _OneDNNLinear.apply(padded, weight, bias)[: len(inputs)]


def transposed_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear(...).T`. For few rows, MKL takes a quarter less time in this order."""
    if _suits_onednn(inputs, weight):
        return linear(inputs, weight, bias).T
    return torch.addmm(bias[:, None], weight, inputs.T)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for two matrices, to rounding."""
    return linear(left, right.T)


def sparse_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, for the output of a ReLU. Half of its units can be zero throughout a batch."""
    live = live_columns(inputs, weight)
    return linear(live(inputs), live(weight), bias)


def live_columns(inputs: Tensor, weight: Tensor) -> Callable[[Tensor], Tensor]:
    """Drops from a matrix the columns in which `inputs` are all zero, where that saves time."""
    if not torch.is_grad_enabled() and _is_large(inputs, weight) and len(inputs) >= _LEAST_ROWS:
        is_dead = ~inputs.any(0)
        if count := int(is_dead[1:].sum()) // _DEAD_MULTIPLE * _DEAD_MULTIPLE:  # Never all.
            kept = is_dead.argsort(stable=True)[:-count]
            return lambda matrix: matrix.gather(1, kept.expand(len(matrix), -1))
    return lambda matrix: matrix


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    return _PREFERS_ONEDNN and _is_large(inputs, weight) and weight.shape[1] % _MULTIPLE == 0


def _is_large(inputs: Tensor, weight: Tensor) -> bool:
    """Whether it is a large float32 product on a CPU, that no compiler or transform is watching."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and all(x.is_cpu and x.dtype == torch.float32 and x.ndim == 2 for x in (inputs, weight))
        and len(inputs) * weight.numel() >= _LEAST_MULTIPLICATIONS
        and not (torch.is_autocast_enabled("cpu") or torch._C._are_functorch_transforms_active())
    )


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.save_for_forward(inputs, weight)
        # With other strides, oneDNN is far slower for the weight, and misreads the bias.
        weight = weight if weight.T.is_contiguous() else weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        (inputs, weight), (of_inputs, of_weight, of_bias) = ctx.saved_tensors, tangents
        return linear(of_inputs, weight) + linear(inputs, of_weight, of_bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(gradient, weight) if needs[0] else None,
            product(gradient.T, inputs) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )
