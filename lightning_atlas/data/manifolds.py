"""A class path that stored configs and checkpoints may name."""

from lightning_atlas.data.synthetic.manifolds import ManifoldsDataModule

__all__ = ["ManifoldsDataModule"]
