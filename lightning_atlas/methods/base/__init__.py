"""What the methods share. Subclass `PairMethod` to add one."""

from lightning_atlas.methods.base.pair_method import OptimizerFactory, PairMethod, SchedulerFactory

__all__ = ["OptimizerFactory", "PairMethod", "SchedulerFactory"]
