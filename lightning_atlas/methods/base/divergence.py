"""Stopping a run that has diverged, without making an accelerator wait at every step."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_atlas.errors import AtlasError

_CURE = "Lower the learning rate, or train in higher precision."


class Diverged(AtlasError, FloatingPointError):
    """The loss or a weight is infinite or NaN."""


class LossWatch:
    """Holds the steps' loss terms on their device until someone asks whether all were finite.

    The terms are means over all processes, so every process stops at the same step.
    """

    def __init__(self) -> None:
        self.latest: tuple[int, Sequence[str], Tensor] | None = None
        """The step, the names of its terms and their values. Compiled code may set this."""
        self._unread: list[tuple[int, Sequence[str], Tensor]] = []

    def end_batch(self, read_every: int) -> None:
        if self.latest is not None:
            self._unread.append(self.latest)
            self.latest = None
        if len(self._unread) >= read_every:
            self.require_finite()

    def require_finite(self) -> None:
        steps = self._unread + ([self.latest] if self.latest else [])
        self._unread = []  # `latest` stays: a checkpoint may be saved before its step is logged.
        if not steps or torch.cat([values for *_, values in steps]).isfinite().all():
            return
        step, names, values = next(entry for entry in steps if not entry[2].isfinite().all())
        terms = zip(names, values.tolist(), values.isfinite().tolist(), strict=True)
        found = ", ".join(f"loss/{name} is {value}" for name, value, finite in terms if not finite)
        raise Diverged(f"The loss is not finite at step {step}: {found}. {_CURE}")


def require_finite_weights(module: nn.Module, step: int) -> None:
    """A finite loss can have a gradient that is not, and the next loss shows that too late."""
    for name, weights in module.named_parameters():
        is_trained = weights.requires_grad and weights.is_floating_point() and weights.numel()
        # The extremes show NaN and infinity as well, and need no copy of the weights.
        if is_trained and not torch.stack(weights.detach().aminmax()).isfinite().all():
            raise Diverged(f"The weights {name} are not finite after step {step}. {_CURE}")
