"""What a probe is fitted on, and what fitting gives."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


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

    def predict(self, features: Tensor) -> Tensor:
        """`[samples]` labels or values."""
        outputs = features.to(self.weight) @ self.weight.T + self.bias
        return outputs[:, 0] if self.classes is None else self.classes[outputs.argmax(1)]

    def log_odds(self, features: Tensor) -> Tensor:
        """`[samples]`: how much likelier the last class is than the first."""
        weight, bias = (self.weight[-1] - self.weight[0]).double(), self.bias[-1] - self.bias[0]
        return features.to(weight) @ weight + bias
