"""A pretrained network as an encoder, and all that it takes to build one again with no files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from lightning_atlas.errors import InputError, require_at_least
from lightning_atlas.networks.initialisation import open_residual_branches
from lightning_atlas.networks.pretrained import from_timm, from_transformers
from lightning_atlas.networks.pretrained.files import ModelFiles
from lightning_atlas.networks.pretrained.preprocessing import Preprocessing
from lightning_atlas.randomness import seeded

_LIBRARIES: dict[str, Any] = {"timm": from_timm, "transformers": from_transformers}
_OVERSHOOT = 0.25  # Resizing can push pixels a little out of [0, 1].


@dataclass(frozen=True)
class Blueprint:
    """Everything about a pretrained model but its weights, as plain values."""

    name: str
    image_size: int | None
    library: str
    config: dict[str, Any]
    preprocessing: Preprocessing
    origin: str
    sha256: str = ""
    """Of the files of weights, once these have been read."""

    @classmethod
    def read(cls, files: ModelFiles, image_size: int | None) -> Self:
        library = "timm" if "architecture" in files.config() else "transformers"
        with _explaining(f"The settings of {files.name} cannot be read"):
            config = _LIBRARIES[library].read_config(files)
            preprocessing, pipeline = _LIBRARIES[library].read_preprocessing(files)
            if not preprocessing.agrees_with(pipeline):
                raise InputError(
                    f"{files.name} prepares images with more than a resize, a centre crop and a "
                    "mean and deviation. Wrap it in a LightningModule of your own to measure it."
                )
        if image_size is not None:
            require_at_least(1, image_size=image_size)
            preprocessing = preprocessing.at_size(image_size)
        return cls(files.name, image_size, library, config, preprocessing, files.origin)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, "preprocessing": Preprocessing(**values["preprocessing"])})

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class PretrainedEncoder(nn.Module):
    """Images in [0, 1], of any size, to `[batch, features]`.

    Args:
        blueprint: What to build.
        folder: Where the weights are. None gives random ones.
    """

    def __init__(self, blueprint: Blueprint, folder: Path | None = None) -> None:
        super().__init__()
        self.blueprint = blueprint
        build = _LIBRARIES[blueprint.library].build
        with _explaining(f"{blueprint.name} cannot be loaded"):
            self.network = build(blueprint.config, blueprint.image_size, folder)
        self.to(memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        if folder is None:
            open_residual_branches(self)

    @classmethod
    def load(cls, name: str, image_size: int | None) -> Self:
        files = ModelFiles(name)
        with seeded(0):  # So that a run draws the same numbers as one that restores the model.
            blueprint = Blueprint.read(files, image_size)
            encoder = cls(replace(blueprint, sha256=files.fetch_weights()), files.folder)
        height, width = blueprint.preprocessing.crop
        with _explaining(f"{name} fails on images of {height}×{width}"), torch.no_grad():
            encoder(torch.zeros(1, 1, height, width))
        return encoder

    def forward(self, images: Tensor) -> Tensor:
        self.require_images(images.shape[1:])
        if not torch.compiler.is_compiling() and (images.is_cpu or not self.training):
            self._require_unit_range(images)
        blueprint = self.blueprint
        pixels, is_resized = blueprint.preprocessing(images), blueprint.image_size is not None
        return _LIBRARIES[blueprint.library].features(self.network, pixels, is_resized)

    def require_images(self, shape: Sequence[int]) -> None:
        channels = sorted({1, len(self.blueprint.preprocessing.mean)})
        if len(shape) != 3 or shape[0] not in channels:
            raise InputError(
                f"{self.blueprint.name} takes images of shape [{' or '.join(map(str, channels))}, "
                f"height, width], and each input has the shape {list(shape)}. Give it such images."
            )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def freeze_unused(self) -> None:
        """Such as a classifier or a mask token. DDP would wait for their gradients."""
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        output = self(torch.zeros(1, 1, *self.blueprint.preprocessing.crop)).sum()
        gradients = torch.autograd.grad(output, weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_(gradient is not None)

    def _require_unit_range(self, images: Tensor) -> None:
        low, high = map(float, images.detach().aminmax())
        if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
            raise InputError(
                f"The images range from {low:.3g} to {high:.3g}, and {self.blueprint.name} "
                "standardises them itself. Give it uint8, or floats from 0 to 1."
            )


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Damaged or unusual files can raise nearly anything.
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        cure = "Check that its files are whole and belong together, and that it takes this size."
        raise InputError(f"{problem} ({reason}). {cure}") from error
