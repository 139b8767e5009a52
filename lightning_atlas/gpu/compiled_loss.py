"""A method's loss as one compiled graph, which must agree with the eager loss before it is used."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from lightning_atlas.errors import AtlasError
from lightning_atlas.precision import float64_device
from lightning_atlas.randomness import seeded

Terms = dict[str, Tensor]
Loss = Callable[[Tensor, Tensor], Terms]
Outcome = dict[str, Tensor]
"""All that a step produces: the loss terms, each gradient and each buffer, by description."""

_WARM_UP_CALLS = 2  # torch runs a graph once, records it at the second call, and then replays it.
# The compiled step may be this much further from float32 than the eager step is, plus a share of
# the tensor's norm, plus a share of the largest norm for gradients that are zero but for rounding.
_ROUNDING_FACTOR, _OWN_SHARE, _LARGEST_SHARE = 4, 1e-2, 1e-4


def autocast(device: torch.device, bf16: bool) -> AbstractContextManager[Any]:
    """A CUDA graph would keep replaying the cached copy of a weight, so there is no cache."""
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


def _loss(method: Any, bf16: bool, anchor: Tensor, positive: Tensor) -> Terms:
    with autocast(anchor.device, bf16):
        return method.loss_terms(anchor, positive)


class CompiledLoss:
    """`method.loss_terms` and its backward pass, for batches of one shape.

    Making it compiles and checks the loss, and leaves weights, gradients, buffers and random
    streams as they were. It raises whatever stops that, such as a disagreement.
    """

    def __init__(
        self,
        method: Any,
        anchor: Tensor,
        positive: Tensor,
        bf16: bool,
        cuda_graphs: bool,
        backend: str | Callable[..., Any],
    ) -> None:
        self.layout, self.bf16, self.cuda_graphs = _layout(anchor, positive), bf16, cuda_graphs
        # Dropout then draws the masks that it would draw eagerly.
        options: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": cuda_graphs}
        # torch allows each code object only a few compilations, so each model gets its own.
        function = FunctionType(_loss.__code__.replace(), globals())
        compiled = torch.compile(
            function,
            fullgraph=True,
            dynamic=False,
            backend=backend,
            options=options if backend == "inductor" else None,
        )
        self._compiled = partial(compiled, method, bf16)
        with autocast(anchor.device, False):
            for _ in range(_WARM_UP_CALLS):  # Other inputs, to catch a graph that ignores its own.
                _outcome(method, self._step, positive, anchor)
            exact, eager = (
                _outcome(method, partial(_loss, method, half), anchor, positive)
                for half in (False, bf16)
            )
            require_agreement(_outcome(method, self._step, anchor, positive), eager, exact)

    def fits(self, anchor: Tensor, positive: Tensor) -> bool:
        return _layout(anchor, positive) == self.layout

    def __call__(self, anchor: Tensor, positive: Tensor) -> Terms:
        """Raises if the loss has changed, since a new compilation would be unchecked."""
        with torch.compiler.set_stance("fail_on_recompile"), autocast(anchor.device, False):
            return self._step(anchor, positive)

    def _step(self, anchor: Tensor, positive: Tensor) -> Terms:
        """Call it outside autocast, or torch would compile the backward pass under autocast too."""
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self._compiled(anchor, positive)


def _layout(*views: Tensor) -> list[object]:
    return [(view.shape, view.stride(), view.dtype) for view in views]


def _outcome(method: Any, loss: Loss, anchor: Tensor, positive: Tensor) -> Outcome:
    weights = {name: value for name, value in method.named_parameters() if value.requires_grad}
    before = [(buffer, buffer.clone()) for buffer in method.buffers()]
    try:
        with seeded(0):
            terms = torch.stack(list(loss(anchor, positive).values()))
            gradients = torch.autograd.grad(
                terms.sum(), list(weights.values()), materialize_grads=True
            )
        outcome = {"the loss": terms}
        outcome |= {f"the gradient of {n}": g for n, g in zip(weights, gradients, strict=True)}
        outcome |= {f"the buffer {name}": buffer for name, buffer in method.named_buffers()}
        return {name: value.detach().clone() for name, value in outcome.items()}
    finally:
        with torch.no_grad():
            for buffer, value in before:
                buffer.copy_(value)


def require_agreement(compiled: Outcome, eager: Outcome, exact: Outcome) -> None:
    """`exact` is the eager step without bf16. It shows how much of a difference is rounding."""
    norms = {name: float(_in_float64(value).norm()) for name, value in exact.items()}
    largest = max(norm for name, norm in norms.items() if "gradient" in name)
    for name, value in exact.items():
        differences = (_in_float64(other[name]) - _in_float64(value) for other in (compiled, eager))
        error, rounding = (float(difference.norm()) for difference in differences)
        allowed = _ROUNDING_FACTOR * rounding + _OWN_SHARE * norms[name]
        if not error <= allowed + _LARGEST_SHARE * largest * ("gradient" in name):
            raise AtlasError(
                f"the compiled step is off by {error:.2g} in {name}, of norm {norms[name]:.2g}"
            )


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(float64_device(tensor.device)).double()
