"""A class path that stored configs and checkpoints may name."""

from lightning_atlas.data.images.folder import ImageFolderDataModule

__all__ = ["ImageFolderDataModule"]
