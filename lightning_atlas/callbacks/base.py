"""What a callback of your own needs. Subclass `Measurement` to add one."""

from lightning_atlas.evaluation.frozen_model import Subject
from lightning_atlas.evaluation.measurement import Measurement, Metrics, prefixed

__all__ = ["Measurement", "Metrics", "Subject", "prefixed"]
