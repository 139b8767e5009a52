"""MNIST with views of a few pixels."""

from lightning_atlas.data.mnist.datamodule import MNISTDataModule

__all__ = ["MNISTDataModule"]
