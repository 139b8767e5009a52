"""Fitting the layers that need a sample of the training inputs, and no labels or gradients."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.contracts import FitsStatistics
from lightning_atlas.errors import InputError

Anchors = Callable[[int], Iterable[Tensor]]
"""Gives this process's share of about so many training inputs, in batches."""


def training_sample(anchors: Anchors, count: int) -> Tensor:
    """The same on every process."""
    batches = [batch.cpu() for batch in anchors(count)]
    sample = distributed.gather_rows(torch.cat(batches) if batches else None)
    if sample is None:
        raise InputError("The training split has no pairs to fit the inputs' statistics to.")
    return sample


@torch.no_grad()
def fit_layers(model: nn.Module, anchors: Anchors) -> None:
    for layer in _fitted_layers(model):
        if not layer.is_fitted:
            layer.fit(training_sample(anchors, layer.num_fitted_inputs))
            layer.is_fitted.fill_(True)


def require_statistics(model: nn.Module) -> None:
    if not all(getattr(part, "is_fitted", True) for part in (model, *_fitted_layers(model))):
        raise InputError(
            f"{type(model).__name__} needs statistics of its inputs before it trains, and a "
            "Trainer gives them only to the module that it fits. In your module's on_fit_start, "
            "call method.fit_statistics(lambda count: [a batch of `count` training inputs])."
        )


def copy_statistics(model: nn.Module, twin: nn.Module) -> None:
    for ours, theirs in zip(_fitted_layers(model), _fitted_layers(twin), strict=True):
        theirs.load_state_dict(ours.state_dict())


def _fitted_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if isinstance(layer, FitsStatistics)]
