"""What SimCLR, MSimCLR and SimCLR-UA share: the backbone, NT-Xent and the kernel it learns."""

from abc import abstractmethod
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.errors import (
    InputError,
    require_at_least,
    require_choice,
    require_counts,
    require_positive,
)
from lightning_atlas.losses.nt_xent import nt_xent, unit_length
from lightning_atlas.methods.base.pretrained_start import PretrainedStart
from lightning_atlas.networks.pretrained.files import names_a_model
from lightning_atlas.networks.resnet import RESNETS, ResNet
from lightning_atlas.networks.small_convnet import SmallConvNet
from lightning_atlas.precision import at_least_float32

LARGEST_SIDE_FOR_CIFAR_STEM = 64
_RANDOM_BACKBONES = ("small", *RESNETS)


def is_pretrained(backbone: str) -> bool:
    return backbone not in _RANDOM_BACKBONES and names_a_model(backbone)


class ViewContrast(PretrainedStart):
    """NT-Xent between the projections of two views. A subclass defines `project`."""

    default_input_shape = (3, 32, 32)
    compares_pairs = True
    kernel_has_scale = False
    _control_in_words = "the pretrained backbone before fine-tuning, with the heads' first weights"
    head: nn.Module

    def set_contrast(
        self,
        projection_dim: int,
        temperature: float,
        backbone: str,
        weight_decay: float,
        image_size: int | None = None,
        saved_start: dict[str, Any] | None = None,
    ) -> None:
        """Check and keep the arguments that all three methods have. Call it before `build`."""
        require_counts(1, projection_dim=projection_dim)
        require_at_least(0, weight_decay=weight_decay)
        require_positive(temperature=temperature)
        backbone = str(backbone)
        if not (saved_start or is_pretrained(backbone)):
            require_choice("backbone", backbone, _RANDOM_BACKBONES)
        elif self._has_default_encoder:
            self.hparams["backbone"] = backbone  # A Path would be pickled in checkpoints.
            self._load_start(backbone, image_size, saved_start).freeze_unused()
        if image_size is not None and self._start is None:
            raise InputError("backbone_image_size is for a pretrained backbone. Leave it out.")
        self.projection_dim, self.temperature = projection_dim, temperature
        self.backbone, self.weight_decay = backbone, weight_decay

    @abstractmethod
    def project(self, trunk: Tensor) -> Tensor:
        """`[batch, projection_dim]`: what NT-Xent compares, from the encoder's output."""

    def default_encoder(self, input_shape: tuple[int, ...]) -> nn.Module:
        if self._start is not None:
            self._start.require_images(input_shape)
            return deepcopy(self._start)
        if len(input_shape) != 3:
            return super().default_encoder(input_shape)
        channels, *sides = input_shape
        if self.backbone == "small":
            return SmallConvNet(channels)
        return ResNet(self.backbone, channels, max(sides) <= LARGEST_SIDE_FOR_CIFAR_STEM)

    def forward(self, inputs: Tensor) -> Tensor:
        trunk = self.encode(inputs)
        return self.head(trunk)

    def encode_pair(self, anchor: Tensor, positive: Tensor) -> Tensor:
        """`[2 * batch, features]`, anchors first. One pass gives both the same batch statistics."""
        return self.encode(torch.cat([anchor, positive]))

    def contrast(self, projections: Tensor) -> Tensor:
        """NT-Xent of this process's `[2 * batch, features]`, against every process's views."""
        pairs = torch.stack(at_least_float32(projections).chunk(2), dim=1)
        start = distributed.first_row(len(pairs))
        anchor, positive = distributed.gather(pairs).unbind(dim=1)
        return nt_xent(anchor, positive, self.temperature, slice(start, start + len(pairs)))

    def kernel_embedding(self, inputs: Tensor) -> Tensor:
        return self.project(self.encode(inputs))

    def kernel(self, left: Tensor, right: Tensor) -> Tensor:
        """exp(cos / τ), divided by its largest value so that it cannot overflow."""
        return ((unit_length(left) @ unit_length(right).T - 1) / self.temperature).exp()

    def _adam_options(self) -> dict[str, Any]:
        return {"weight_decay": self.weight_decay}
