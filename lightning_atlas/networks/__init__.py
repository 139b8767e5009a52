"""Encoders and heads: plain `nn.Module`s."""

from lightning_atlas.networks.atlas import AtlasHead
from lightning_atlas.networks.count_encoder import CountEncoder
from lightning_atlas.networks.encoders import MLP, ConvNet
from lightning_atlas.networks.filter_bank import FilterBank
from lightning_atlas.networks.patch_encoder import PatchEncoder
from lightning_atlas.networks.resnet import ResNet
from lightning_atlas.networks.temporal import TemporalConvNet
from lightning_atlas.networks.window_encoder import WindowEncoder

__all__ = [
    "MLP",
    "AtlasHead",
    "ConvNet",
    "CountEncoder",
    "FilterBank",
    "PatchEncoder",
    "ResNet",
    "TemporalConvNet",
    "WindowEncoder",
]
