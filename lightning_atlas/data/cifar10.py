"""A class path that stored configs and checkpoints may name."""

from lightning_atlas.data.images.cifar10 import CIFAR10DataModule

__all__ = ["CIFAR10DataModule"]
