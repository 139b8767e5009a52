"""LightningModules that learn from positive pairs."""

from lightning_atlas.methods.dim_ua import DIMUA
from lightning_atlas.methods.edge_prediction import EdgePrediction
from lightning_atlas.methods.kernel_contrastive import KernelContrastive
from lightning_atlas.methods.msimclr import MSimCLR
from lightning_atlas.methods.neural_ef import NeuralEF
from lightning_atlas.methods.pretrained import Pretrained
from lightning_atlas.methods.simclr import SimCLR
from lightning_atlas.methods.simclr_ua import SimCLRUA
from lightning_atlas.methods.spin import SpIN
from lightning_atlas.methods.st_dim import STDIM
from lightning_atlas.methods.vicreg import VICReg

__all__ = [
    "DIMUA",
    "STDIM",
    "EdgePrediction",
    "KernelContrastive",
    "MSimCLR",
    "NeuralEF",
    "Pretrained",
    "SimCLR",
    "SimCLRUA",
    "SpIN",
    "VICReg",
]
