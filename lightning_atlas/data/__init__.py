"""DataModules: sources of positive pairs."""

from lightning_atlas.data.atari.datamodule import AtariARIDataModule
from lightning_atlas.data.cifar10 import CIFAR10DataModule
from lightning_atlas.data.image_folder import ImageFolderDataModule
from lightning_atlas.data.manifolds import ManifoldsDataModule
from lightning_atlas.data.mnist import MNISTDataModule
from lightning_atlas.data.regions import RegionsDataModule
from lightning_atlas.data.sequence import SequenceDataModule

__all__ = [
    "AtariARIDataModule",
    "CIFAR10DataModule",
    "ImageFolderDataModule",
    "MNISTDataModule",
    "ManifoldsDataModule",
    "RegionsDataModule",
    "SequenceDataModule",
]
