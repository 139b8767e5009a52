"""What `Pretrained` and a fine-tuned backbone share: a checkpoint that needs no other files."""

from collections.abc import Mapping
from typing import Any

from lightning_atlas.errors import InputError
from lightning_atlas.methods.base.pair_method import PairMethod
from lightning_atlas.networks.pretrained.encoder import Blueprint, PretrainedEncoder
from lightning_atlas.randomness import seeded
from lightning_atlas.storage import check_format

SAVED_START = "_saved_start"
"""The argument through which a checkpoint hands the pretrained model back to the constructor."""
_FORMAT = 1


class PretrainedStart(PairMethod):
    """A method that may start from a pretrained encoder, which `_start` keeps as it came."""

    _start: PretrainedEncoder | None = None
    _control_in_words: str

    def _load_start(
        self, name: str, image_size: int | None, saved: Mapping[str, Any] | None
    ) -> PretrainedEncoder:
        blueprint = blueprint_in(saved)
        if saved and blueprint and (blueprint.name, blueprint.image_size) == (name, image_size):
            with seeded(0):
                encoder = PretrainedEncoder(blueprint)
            encoder.load_state_dict(saved["weights"])
        else:
            encoder = PretrainedEncoder.load(name, image_size)
        vars(self)["_start"] = encoder  # Not a submodule, which would be trained and moved.
        return encoder

    @property
    def notes(self) -> list[str]:
        """For the report: where the weights came from, and what the control is."""
        if self._start is None:
            return []
        blueprint = self._start.blueprint
        shapes = self.input_shape or (), blueprint.preprocessing.crop
        given, resized = ("×".join(map(str, shape[-2:])) for shape in shapes)
        source = (
            f"The pretrained weights are from {blueprint.origin} (SHA-256 "
            f"{blueprint.sha256[:12]}). We cannot know what they were trained on, so they may "
            f"have seen the held-out images. Images of {given} reach the network at {resized}."
        )
        return [source, f"The `untrained` control is {self._control_in_words}."]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._start is not None:
            checkpoint.setdefault("hyper_parameters", {})[SAVED_START] = {
                "format": _FORMAT,
                "blueprint": self._start.blueprint.as_dict(),
                "weights": self._start.state_dict(),
            }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved = blueprint_in(checkpoint.get("hyper_parameters", {}).get(SAVED_START))
        ours = self._start.blueprint if self._start else None
        if saved and not (
            ours and (ours.sha256, ours.preprocessing) == (saved.sha256, saved.preprocessing)
        ):
            raise InputError(
                f"The checkpoint was made from {saved.origin}, and this model has other weights "
                f"or other preprocessing. Use {type(self).__name__}.load_from_checkpoint(path)."
            )


def blueprint_in(saved: Mapping[str, Any] | None) -> Blueprint | None:
    if saved is None:
        return None
    check_format(saved.get("format"), _FORMAT, "The checkpoint's pretrained model")
    return Blueprint.from_dict(saved["blueprint"])
