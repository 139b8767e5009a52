"""What ST-DIM and DIM-UA share: an encoder with patches, and the maps that predict them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_atlas import distributed
from lightning_atlas.errors import InputError
from lightning_atlas.methods.base.pair_method import PairMethod
from lightning_atlas.networks.atlas import AtlasHead
from lightning_atlas.networks.patch_encoder import PatchEncoder, patch_encoder_for
from lightning_atlas.precision import full_precision

_FORMS = [4, 2], [3, 2]


class Frames(NamedTuple):
    patches: Tensor
    trunk: Tensor


class PatchLinear(nn.Linear):
    """One linear map of the channels, for every position of `[batch, channels, ...]`."""

    def forward(self, patches: Tensor) -> Tensor:
        return super().forward(patches.movedim(1, -1)).movedim(-1, 1)


def global_targets(patches: Tensor) -> tuple[Tensor, int]:
    """The patches of every process, and the row at which this one's start."""
    return distributed.gather(patches), distributed.first_row(len(patches))


class PatchContrast(PairMethod):
    """Predicts the later frame's patches from the earlier frame's summary and patches."""

    default_input_shape = (1, 210, 160)
    adam_eps = 1e-5
    compares_pairs = True

    head: nn.Module
    foreground = False

    def read_foreground(self, foreground: bool) -> None:
        if foreground and not self._has_default_encoder:
            raise InputError(
                "foreground changes the default encoder, and you gave your own. Set it to false, "
                "or give a PatchEncoder with a foreground_shape."
            )
        self.foreground = foreground

    def default_encoder(self, input_shape: tuple[int, ...]) -> nn.Module:
        return patch_encoder_for(input_shape, self.foreground)

    @property
    def notes(self) -> list[str]:
        """For the report: how the model and its optimizer differ from the paper's."""
        defaults = inspect.signature(type(self)).parameters
        changed = [
            name if isinstance(value, Mapping) else f"{name}={value}"
            for name, value in self.hparams.items()
            if name != "input_shape" and name in defaults and value != defaults[name].default
        ]
        changed += [name for name, given in self._given().items() if given and name not in changed]
        return [f"Differs from the paper in {', '.join(changed)}."] if changed else []

    def encoder_takes_uint8(self) -> bool:
        return isinstance(self.encoder, PatchEncoder)

    def forward(self, inputs: Tensor) -> Tensor:
        _, trunk = self.encode(inputs)
        return self.head(trunk)

    def projected(self, directions: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Gives `self(x) @ directions` with a far narrower head, unless `forward` was changed."""
        is_plain = getattr(self.forward, "__func__", None) is PatchContrast.forward
        if not (is_plain and self.dtype == directions.dtype and isinstance(self.head, AtlasHead)):
            return None
        head = full_precision(self.head.projected(directions.to(self.device)))
        return lambda inputs: head(self.encode(inputs)[1])

    def encoded_widths(self, encoded: Any) -> tuple[int, int]:
        """The channels of the patches, and the width of the trunk."""
        is_pair = isinstance(encoded, tuple | list) and len(encoded) == 2
        if not is_pair or [getattr(part, "ndim", None) for part in encoded] not in _FORMS:
            raise InputError(
                f"The encoder of {type(self).__name__} must return (patches [batch, channels, "
                "height, width] or [batch, channels, time], trunk [batch, features]). Return both "
                "from its forward, or leave `encoder` out."
            )
        return encoded[0].shape[1], encoded[1].shape[1]

    def build_scores(self, channels: int, summary_dim: int) -> None:
        self.global_score = nn.Linear(summary_dim, channels)
        self.local_score = PatchLinear(channels, channels)

    def encode_pair(self, anchor: Tensor, positive: Tensor) -> tuple[Frames, Frames]:
        """The earlier and the later frames, from one pass through the encoder."""
        patches, trunk = self.encode(torch.cat([anchor, positive]))
        now, later = map(Frames, patches.chunk(2), trunk.chunk(2))
        return now, later
