"""A class path that stored configs and checkpoints may name."""

from lightning_atlas.data.synthetic.regions import RegionsDataModule

__all__ = ["RegionsDataModule"]
