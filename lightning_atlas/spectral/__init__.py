"""The mathematics of the positive-pair kernel and its eigenfunctions, in float64."""

from lightning_atlas.spectral.chain import FiniteChain
from lightning_atlas.spectral.comparison import alignment, orthonormality_error

__all__ = ["FiniteChain", "alignment", "orthonormality_error"]
