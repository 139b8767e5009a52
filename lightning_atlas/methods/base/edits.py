"""Noticing what a user has done to a method since it was made, so that nothing is dropped."""

from typing import Any, NamedTuple

from torch import nn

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
        names = (name for name in method.hparams if name not in _FOLLOWED)
        places = method.hparams, vars(method)
        arguments = {
            n: repr([own[n] for own in places if is_plain(own.get(n, ...))]) for n in names
        }
        return cls(arguments, layout(method.encoder) if hasattr(method, "encoder") else None)

    def require_same_arguments(self, now: "Snapshot", kind: str) -> None:
        for name in (
            name for name, was in self.arguments.items() if now.arguments.get(name) != was
        ):
            raise InputError(
                f"{name} was changed after the model was made, so it would not train as it is "
                f"stored. Pass it as an argument, as in {kind}({name}=...)."
            )


def form_of(part: nn.Module, is_training: bool) -> list[Any]:
    """All but the values of its weights: its layers, their sizes and hooks, and what is frozen."""
    layers = [(m.training == is_training, any(forward_hooks(m))) for m in part.modules()]
    tensors = [(t.shape, t.requires_grad) for t in (*part.parameters(), *part.buffers())]
    return [repr(part), layers, tensors]
