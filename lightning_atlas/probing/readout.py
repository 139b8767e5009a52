"""What a probe is fitted on, and what fitting gives."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_atlas.products import linear


class Labelled(NamedTuple):
    features: Tensor
    """`[samples, features]`"""
    labels: Tensor
    """`[samples, variables]`"""

    def columns(self, columns: list[int]) -> "Labelled":
        return Labelled(self.features, self.labels[:, columns])


@dataclass(frozen=True)
class Readout:
    """The linear map that predicts one variable."""

    weight: Tensor
    """`[outputs, features]`"""
    bias: Tensor
    """`[outputs]`"""
    classes: Tensor | None = None
    """The label that each output stands for. None in regression, which has one output."""
    epochs: int | None = None
    """How long Adam ran. None for a solver without epochs."""
    hit_cap: bool = False
    """Whether the epochs ran out while more might have helped."""

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    def predict(self, features: Tensor) -> Tensor:
        """`[samples]` labels or values."""
        outputs = linear(features.to(self.weight), self.weight) + self.bias
        return outputs[:, 0] if self.classes is None else self.classes[outputs.argmax(1)]

    def log_odds(self, features: Tensor) -> Tensor:
        """`[samples]`: how much likelier the last class is than the first."""
        weight, bias = (self.weight[-1] - self.weight[0]).double(), self.bias[-1] - self.bias[0]
        return features.to(weight) @ weight + bias

    def to(self, device: torch.device | str) -> "Readout":
        classes = None if self.classes is None else self.classes.to(device)
        return replace(
            self, weight=self.weight.to(device), bias=self.bias.to(device), classes=classes
        )


def brier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """`[samples]`: the squared error of the probabilities, a proper score that is at most 2.

    `targets` are class indices. A target of −1, whose class has no output, scores 0.
    """
    probabilities, is_known = logits.softmax(1), targets >= 0
    of_target = probabilities.gather(1, targets.clamp(min=0)[:, None])[:, 0]
    return (probabilities.square().sum(1) - 2 * of_target + 1) * is_known
