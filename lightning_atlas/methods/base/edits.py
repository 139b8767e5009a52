"""Noticing what a user has done to a method since it was made, so that nothing is dropped."""

from collections.abc import Container, Sequence
from math import isclose
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_atlas.compat import forward_hooks
from lightning_atlas.errors import InputError
from lightning_atlas.methods.base.class_records import is_plain, layout

_FOLLOWED = ("learning_rate", "input_shape", "encoder", "optimizer", "lr_scheduler")


class Snapshot(NamedTuple):
    """What a checkpoint would rebuild."""

    arguments: dict[str, Any]
    encoder: list[tuple[str, str]] | None

    @classmethod
    def of(cls, method: Any) -> "Snapshot":
        arguments = {
            name: repr([own for own in (stored, vars(method).get(name)) if is_plain(own)])
            for name, stored in method.hparams.items()
            if name not in _FOLLOWED
        }
        return cls(arguments, layout(method.encoder) if hasattr(method, "encoder") else None)

    def require_same_arguments(self, now: "Snapshot", kind: str) -> None:
        for name, before in self.arguments.items():
            if now.arguments.get(name) != before:
                raise InputError(
                    f"{name} was changed after the model was made, so it would not train as it "
                    f"is stored. Pass it as an argument, as in {kind}({name}=...)."
                )


def weight_sums(method: nn.Module) -> list[float]:
    return [float(weight.sum()) for weight in _weights(method)]


def has_moved(method: nn.Module, sums: Sequence[float]) -> bool:
    """Whether its weights have other `weight_sums`, beyond the rounding of a cast."""
    for before, weight in zip(sums, _weights(method), strict=False):
        rounding = 2 * torch.finfo(weight.dtype).eps
        slack = 1e-3 + rounding * float(weight.norm())
        if not isclose(before, weight.sum(), rel_tol=1e-3 + rounding, abs_tol=slack):
            return True
    return False


def _weights(method: nn.Module) -> list[Tensor]:
    """Its own come last, so that one that a subclass adds does not shift the others."""
    every = [weight for part in method.children() for weight in part.parameters()]
    every += method.parameters(recurse=False)
    return [own.detach() for own in every if own.is_floating_point() and not own.is_meta]


def forms_of(method: nn.Module, names: Container[str]) -> dict[str, Any]:
    parts = ((name, part) for name, part in method.named_children() if name in names)
    return {name: _form(part, method.training) for name, part in parts}


def _form(part: nn.Module, is_training: bool) -> list[Any]:
    """All but the values of its weights: its layers, their sizes and hooks, and what is frozen."""
    layers = [(m.training == is_training, any(forward_hooks(m))) for m in part.modules()]
    tensors = [(t.shape, t.requires_grad) for t in (*part.parameters(), *part.buffers())]
    return [repr(part), layers, tensors]
