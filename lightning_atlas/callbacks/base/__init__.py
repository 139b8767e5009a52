"""What a callback of your own needs. Subclass `Measurement` to add one."""

from lightning_atlas.callbacks.base.measurement import Measurement, Metrics
from lightning_atlas.evaluation.subject import Subject

__all__ = ["Measurement", "Metrics", "Subject"]
