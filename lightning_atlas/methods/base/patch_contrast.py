"""What ST-DIM and DIM-UA share: an encoder with patches, and the two terms that predict them."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.errors import InputError
from lightning_atlas.losses.infonce import global_local_infonce, local_local_infonce
from lightning_atlas.methods.base.pair_method import PairMethod
from lightning_atlas.networks.patch_encoder import PatchEncoder, patch_encoder_for


class PatchContrast(PairMethod):
    """Predicts the later frame's patches from the earlier frame's summary and patches."""

    default_input_shape = (1, 210, 160)
    adam_eps = 1e-5
    compares_pairs = True

    head: nn.Module

    def default_encoder(self, input_shape: tuple[int, ...]) -> nn.Module:
        return patch_encoder_for(input_shape)

    def encoder_takes_uint8(self) -> bool:
        return isinstance(self.encoder, PatchEncoder)

    def forward(self, inputs: Tensor) -> Tensor:
        _, trunk = self.encode(inputs)
        return self.head(trunk)

    def encoded_widths(self, encoded: Any) -> tuple[int, int]:
        """The channels of the patches, and the width of the trunk."""
        is_pair = isinstance(encoded, tuple | list) and len(encoded) == 2
        if not is_pair or [getattr(part, "ndim", None) for part in encoded] != [4, 2]:
            raise InputError(
                f"The encoder of {type(self).__name__} must return (patches [batch, channels, "
                "height, width], trunk [batch, features]). Return both from its forward."
            )
        return encoded[0].shape[1], encoded[1].shape[1]

    def build_scores(self, channels: int, summary_dim: int) -> None:
        self.global_score = nn.Linear(summary_dim, channels)
        self.local_score = nn.Linear(channels, channels)

    def encode_pair(self, anchor: Tensor, positive: Tensor) -> tuple[Any, Any]:
        """`(anchor's patches, positive's patches), (anchor's trunk, positive's trunk)`."""
        patches, trunk = self.encode(torch.cat([anchor, positive]))
        return patches.chunk(2), trunk.chunk(2)

    def patch_terms(self, summary: Tensor, now: Tensor, later: Tensor) -> dict[str, Tensor]:
        """Both InfoNCE terms, with the patches of every process as negatives."""
        first_row = distributed.first_row(len(now))
        later = distributed.gather(later)
        prediction = self.local_score(now.movedim(1, -1)).movedim(-1, 1)
        return {
            "global_local": global_local_infonce(self.global_score(summary), later, first_row),
            "local_local": local_local_infonce(prediction, later, first_row),
        }
