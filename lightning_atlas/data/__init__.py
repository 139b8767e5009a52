"""DataModules: sources of positive pairs."""

from lightning_atlas.data.atari.datamodule import AtariARIDataModule
from lightning_atlas.data.images.cifar10 import CIFAR10DataModule
from lightning_atlas.data.images.folder import ImageFolderDataModule
from lightning_atlas.data.mnist.datamodule import MNISTDataModule
from lightning_atlas.data.recordings.datamodule import SequenceDataModule
from lightning_atlas.data.synthetic.manifolds import ManifoldsDataModule
from lightning_atlas.data.synthetic.regions import RegionsDataModule
from lightning_atlas.data.trajectories.datamodule import TrajectoryDataModule

__all__ = [
    "AtariARIDataModule",
    "CIFAR10DataModule",
    "ImageFolderDataModule",
    "MNISTDataModule",
    "ManifoldsDataModule",
    "RegionsDataModule",
    "SequenceDataModule",
    "TrajectoryDataModule",
]
