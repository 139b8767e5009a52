"""Synchronised BatchNorm that keeps the activations which timm puts inside its BatchNorm layers."""

import sys

from lightning import Trainer
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from lightning_atlas import compat
from lightning_atlas.errors import InputError


def keep_activations(trainer: Trainer) -> None:
    """Make `Trainer(sync_batchnorm=True)` use our plugin. Call it before DDP is set up."""
    if type(compat.layer_sync(trainer)) is TorchSyncBatchNorm:
        compat.set_layer_sync(trainer, SyncBatchNorm())


class SyncBatchNorm(TorchSyncBatchNorm):
    """A Trainer plugin to use in place of `sync_batchnorm=True`, for a module of your own.

    Lightning's replaces each BatchNorm with a plain one, which removes the activations of timm's
    EfficientNet, MobileNet and RegNet. This one keeps them, and restores every layer after `fit`.
    Our methods and the command line use it whenever `sync_batchnorm` is on.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        layers = [layer for layer in model.modules() if compat.is_batch_norm(layer)]
        self._classes = {layer: type(layer) for layer in layers}
        # Only the class changes, so each layer keeps its tensors, children and hooks.
        for layer, kind in [(layer, _synchronised_class(layer)) for layer in layers]:
            layer.__class__ = kind
            vars(layer).setdefault("process_group", None)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        # Lightning also calls this after a failure that came before `apply`.
        for layer, kind in vars(self).pop("_classes", {}).items():
            layer.__class__ = kind
        return model


def _synchronised_class(layer: nn.Module) -> type[nn.Module]:
    kind, timm = type(layer), sys.modules.get("timm.layers")
    if isinstance(layer, nn.SyncBatchNorm):
        return kind
    if kind.forward is nn.BatchNorm2d.forward:  # Those of one and three dimensions share it.
        return nn.SyncBatchNorm
    if timm and kind.forward is timm.BatchNormAct2d.forward:
        return timm.SyncBatchNormAct
    raise InputError(
        f"{kind.__name__} is a BatchNorm with a forward of its own, which sync_batchnorm would "
        "drop. Derive it from nn.SyncBatchNorm, or turn sync_batchnorm off."
    )
