"""Callbacks that measure the representation of any LightningModule."""

from lightning_atlas.callbacks.atlas_monitor import AtlasMonitor
from lightning_atlas.callbacks.best_weights import BestWeights
from lightning_atlas.callbacks.discrepancy import Discrepancy
from lightning_atlas.callbacks.distribution_shift import DistributionShift
from lightning_atlas.callbacks.feature_monitor import FeatureMonitor
from lightning_atlas.callbacks.filter_monitor import FilterMonitor
from lightning_atlas.callbacks.kernel_pca import KernelPCA
from lightning_atlas.callbacks.linear_probe import LinearProbe
from lightning_atlas.callbacks.run_report import RunReport
from lightning_atlas.evaluation.eigenbasis import Eigenbasis

__all__ = [
    "AtlasMonitor",
    "BestWeights",
    "Discrepancy",
    "DistributionShift",
    "Eigenbasis",
    "FeatureMonitor",
    "FilterMonitor",
    "KernelPCA",
    "LinearProbe",
    "RunReport",
]
