"""A class path that stored configs and checkpoints may name."""

from lightning_atlas.data.recordings.datamodule import SequenceDataModule

__all__ = ["SequenceDataModule"]
