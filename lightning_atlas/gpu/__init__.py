"""Trainer plugins for GPUs."""

from lightning_atlas.gpu.fast_path import FastPath
from lightning_atlas.gpu.sync_batchnorm import SyncBatchNorm

__all__ = ["FastPath", "SyncBatchNorm"]
