"""Training at a GPU's speed."""

from lightning_atlas.gpu.fast_path import FastPath

__all__ = ["FastPath"]
