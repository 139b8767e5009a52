"""A frozen vision model from timm or Hugging Face, to be measured like any method."""

from hashlib import blake2b
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_atlas.copies import copy_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.digests import row_bytes
from lightning_atlas.methods.base.pretrained_start import PretrainedStart
from lightning_atlas.networks.pretrained.encoder import PretrainedEncoder
from lightning_atlas.randomness import seeded

NOTHING_TO_FIT = (
    "Pretrained is frozen, so there is nothing to fit: score it with `test`. To fine-tune the "
    "model, make it the `backbone` of SimCLR, SimCLRUA or MSimCLR, as in: lightning-atlas fit "
    "--config images.yaml --model.backbone NAME --model.learning_rate 0.0001 --data.path FOLDER"
)
_IMAGES_AT_ONCE = {"cpu": 16, "cuda": 128}
_MOST_REMEMBERED_VALUES = 2**27


class Pretrained(PretrainedStart):
    """A frozen timm or Hugging Face vision model, with its own preprocessing.

    It takes `[batch, 1 or 3, height, width]`, as uint8 or as floats in [0, 1]. Its control is the
    same architecture with random weights. See docs/reference/pretrained.md.

    Args:
        name: A model on the Hugging Face Hub, such as `timm/resnet18.a1_in1k` or
            `facebook/dinov2-small`, or a folder that timm or transformers saved.
        image_size: The side of the square that the network gets. None is the model's own.
        input_shape: The shape of one input. None follows the data.
    """

    default_input_shape = (1, 32, 32)
    _control_in_words = "the same architecture with random weights"
    encoder: PretrainedEncoder

    def __init__(
        self,
        name: str,
        image_size: int | None = None,
        *,
        input_shape: list[int] | None = None,
        _saved_start: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(encoder=None, optimizer=None, lr_scheduler=None, learning_rate=1.0)
        self.name = self.hparams["name"] = str(name)  # A Path would be pickled in checkpoints.
        self.image_size = image_size
        self.encoder = self._load_start(self.name, image_size, _saved_start)
        self._remembered: dict[tuple[Any, ...], Tensor] | None = None
        self.requires_grad_(False).eval().build(input_shape)

    def default_encoder(self, input_shape: tuple[int, ...]) -> nn.Module:
        self.encoder.require_images(input_shape)
        return self.encoder

    def check_fits(self, input_shape: tuple[int, ...]) -> None:
        self.encoder.require_images(input_shape)

    def build_heads(self, encoded: Any) -> None:
        """The encoder's output is the representation."""

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, so BatchNorm keeps its statistics and dropout is off."""
        return super().train(False)

    def untrained_copy(self) -> Self:
        twin = copy_of(self)
        with seeded(self.init_seed):
            twin.encoder = PretrainedEncoder(self.encoder.blueprint)
        twin._start, twin._remembered = None, None if self._remembered is None else {}
        return twin.to(self.device, self.dtype).requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        self.check_fits(inputs.shape[1:])
        if self._remembered is None or torch.is_grad_enabled():
            return self._encode_in_parts(inputs)
        return self._encode_once(inputs, self._remembered)

    def _encode_in_parts(self, images: Tensor) -> Tensor:
        """Small images grow large inside the network, so a whole batch may not fit in memory."""
        parts = images.split(_IMAGES_AT_ONCE.get(images.device.type, 128))
        return torch.cat([self.encode(part) for part in parts])

    def _encode_once(self, images: Tensor, known: dict[tuple[Any, ...], Tensor]) -> Tensor:
        """Several callbacks read the same images, and the weights never change in between."""
        kind = images.device.type
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        rows = row_bytes(images)
        keys = [(blake2b(row).digest(), images.shape[1:], images.dtype, precision) for row in rows]
        new = {key: index for index, key in enumerate(keys) if key not in known}
        found = {key: known[key] for key in keys if key in known}
        if new:
            features = self._encode_in_parts(images[list(new.values())]).cpu()
            found.update(zip(new, features, strict=True))
            if len(known) * features.shape[1] < _MOST_REMEMBERED_VALUES:
                known.update(found)
        return torch.stack([found[key] for key in keys]).to(images.device)

    def setup(self, stage: str) -> None:
        if stage == "fit":
            raise InputError(NOTHING_TO_FIT)
        self._remembered = None if stage == "predict" else {}

    def teardown(self, stage: str) -> None:
        self._remembered = None

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        raise InputError(NOTHING_TO_FIT)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """There is no loss. The callbacks do all the measuring."""

    test_step = validation_step
