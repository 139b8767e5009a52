"""What a measurement can read of a model. Each gives a function to `[batch, features]`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas.contracts import HasLinearHead
from lightning_atlas.evaluation.digests import digest_of
from lightning_atlas.precision import full_precision

Encoder = Callable[[Tensor], Tensor]
Reader = Callable[[Any], Encoder]


def representation(module: nn.Module) -> Encoder:
    return module


def kernel_embedding(module: Any) -> Encoder:
    return module.kernel_embedding


def chart_number(module: Any) -> Encoder:
    return lambda inputs: module.atlas_view(inputs).membership.argmax(1, keepdim=True)


def chart_slots(module: Any) -> Encoder:
    """The likeliest chart's coordinates and a 1, in that chart's own columns, and 0 elsewhere.

    One linear map of these is one affine map for each chart.
    """

    def encode(inputs: Tensor) -> Tensor:
        _, membership, charts = module.atlas_view(inputs)
        chosen = nn.functional.one_hot(membership.argmax(1), membership.shape[1])[..., None]
        return torch.cat([charts * chosen, chosen.to(charts.dtype)], dim=2).flatten(1)

    return encode


READERS: dict[str, Reader] = {
    "representation": representation,
    "kernel_embedding": kernel_embedding,
}


@dataclass(unsafe_hash=True)
class Projection:
    """Reads `features @ directions`. A linear head is folded into the directions, to save work."""

    read: Reader
    directions: Tensor = field(compare=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        self.digest = digest_of([self.directions])

    def __call__(self, module: Any) -> Encoder:
        can_fold = self.read is representation and isinstance(module, HasLinearHead)
        if can_fold and (folded := module.projected(self.directions)):
            return folded
        encode, project = self.read(module), full_precision(self._project)
        return lambda inputs: project(encode(inputs))

    def _project(self, features: Tensor) -> Tensor:
        features = features if features.is_floating_point() else features.float()
        return features @ self.directions.to(features)
