"""Noticing inputs that are far from a run's training data.

An input is far if its nearest training input is well beyond where that of nearly every held-out
input is. Each input is judged alone, so a short piece or a single class of the data is not far.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_atlas.contracts import LabelledData, PairData, Split, inputs_of
from lightning_atlas.errors import AtlasWarning, InputError
from lightning_atlas.evaluation.digests import has_weights, parameter_norms
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.evaluation.subject import Subject, held_still
from lightning_atlas.storage import check_format, load_tensors, save_tensors

SAMPLE_FILE, SAMPLE_FORMAT = "training_sample.pt", 1

_WIDTH = 64
_QUANTILE, _MARGIN = 0.99, 1.5
_JUDGED_PER_BATCH = 32
_CAUSES = {"levels": "their channels' means, spreads and roughness", "features": "their features"}


class TrainingSample(Callback):
    """Saves a summary of some training inputs when the test ends, for `FarInputs`."""

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = datamodule_of(trainer)
        if not isinstance(data, PairData):
            return
        folder = Path(trainer.log_dir or trainer.default_root_dir)  # A collective.
        # A module whose output is not `[batch, features]` can still be trained and tested.
        with held_still(pl_module, trainer) as subject, suppress(InputError):
            if trainer.is_global_zero:
                save_tensors(_sample_content(subject, data), folder / SAMPLE_FILE)


class FarInputs:
    """Watches the inputs of `model`, loaded from `checkpoint`, and says if most are far."""

    def __init__(self, checkpoint: Path, model: nn.Module) -> None:
        self._spaces: dict[str, dict[str, Tensor]] = {}
        if (path := checkpoint.absolute().parent.parent / SAMPLE_FILE).is_file():
            try:
                self._spaces = _read_spaces(path, model)
            except InputError as error:
                message = f"Inputs far from the training data may go unnoticed. {error}"
                warnings.warn(message, AtlasWarning, stacklevel=2)
        self._is_far: dict[str, list[Tensor]] = {}

    def see(self, subject: Subject, inputs: Tensor, features: Tensor | None = None) -> None:
        """Judge some rows of a batch. Pass its features if they are at hand."""
        rows = slice(None, None, 1 + (len(inputs) - 1) // _JUDGED_PER_BATCH)
        for name, space in self._spaces.items():
            if name == "levels":
                values = _levels(inputs[rows])
            else:
                values = subject.features(inputs[rows]) if features is None else features[rows]
            if values.shape[1] == len(space["projection"]):  # A model may take several sizes.
                is_far = _distances(values, space) > space["limit"]
                self._is_far.setdefault(name, []).append(is_far)

    def doubts(self) -> list[str]:
        """A warning about the inputs since the last call, or none."""
        shares = {name: float(torch.cat(far).float().mean()) for name, far in self._is_far.items()}
        self._is_far = {}
        return [
            f"The inputs are far from the training data: {share:.0%} are, by {_CAUSES[name]}. The "
            "outputs, and a probe of them, may mean little. Check the units, gain and preparation. "
            "`lightning-atlas test` on this data measures the shift."
            for name, share in shares.items()
            if share > 0.5
        ][:1]


def _read_spaces(path: Path, model: nn.Module) -> dict[str, dict[str, Tensor]]:
    content = load_tensors(path)
    check_format(content.get("format"), SAMPLE_FORMAT, path)
    if not has_weights(model, content["parameter_norms"]):
        del content["spaces"]["features"]
    return content["spaces"]


def _sample_content(subject: Subject, data: Any) -> dict[str, Any]:
    def described(*splits: Split) -> dict[str, Tensor]:
        batches = (inputs for split in splits for inputs in _some_inputs(data, split))
        levels, features = zip(*((_levels(x), subject.features(x)) for x in batches), strict=True)
        return {"levels": torch.cat(levels), "features": torch.cat(features).cpu()}

    train, held_out = described("train"), described("val", "test")
    return {
        "format": SAMPLE_FORMAT,
        "spaces": {name: _space(train[name], held_out[name]) for name in train},
        "parameter_norms": parameter_norms(subject.module),
    }


def _some_inputs(data: Any, split: Split) -> Iterator[Tensor]:
    """Views, and labelled inputs too: those may be whole images, as `predict` gets them."""
    yield from map(inputs_of, data.pair_batches(split, 1536 if split == "train" else 288))
    if isinstance(data, LabelledData) and data.label_variables():
        batches, count = data.labelled_batches(split), 3 if split == "train" else 1
        if isinstance(batches, Sequence):
            batches = [batches[len(batches) * index // count] for index in range(count)]
        yield from map(inputs_of, islice(batches, count))


def _levels(inputs: Tensor) -> Tensor:
    """Each channel's mean, spread and roughness, in a row. A plain vector stays as it is."""
    values = inputs.cpu().float() / (255 if inputs.dtype == torch.uint8 else 1)
    if values.ndim <= 2:
        return values.reshape(len(values), -1)
    spread, mean = torch.std_mean(values.flatten(2), dim=2, correction=0)
    steps = values.diff(dim=-1).abs().flatten(2).mean(2).nan_to_num()  # A window may be one row.
    return torch.cat([mean, (spread + 0.01).log(), (steps + 0.01).log()], dim=1)


def _space(train: Tensor, held_out: Tensor) -> dict[str, Tensor]:
    """The training rows, and the distance from them beyond which a row is far."""
    width = train.shape[1]
    projection = torch.eye(width) if width <= _WIDTH else torch.randn(width, _WIDTH)
    space = {"projection": projection, "rows": train.float() @ projection}
    usual = _distances(held_out, space).quantile(_QUANTILE)
    floor = 0.1 * space["rows"].var(0, correction=0).sum().sqrt()  # If held-out rows are repeats.
    return space | {"limit": _MARGIN * torch.maximum(usual, floor)}


def _distances(values: Tensor, space: dict[str, Tensor]) -> Tensor:
    projected = values.cpu().float() @ space["projection"]
    return torch.cdist(projected.double(), space["rows"].double()).amin(1).float()
