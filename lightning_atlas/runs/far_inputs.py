"""Noticing inputs that are far from a run's training data, by the levels of their channels.

An input is far if its nearest training input is well beyond where that of nearly every held-out
input is. Each input is judged alone, so a short piece or a single class of the data is not far.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lightning_atlas.contracts import LabelledData, PairData, Split, inputs_of
from lightning_atlas.errors import InputError
from lightning_atlas.evaluation.loaders import datamodule_of
from lightning_atlas.runs.folder import results_folder
from lightning_atlas.storage import check_format, load_tensors, run_folder_of, save_tensors

SAMPLE_FILE, SAMPLE_FORMAT = "training_sample.pt", 2

_WIDTH, _QUANTILE, _MARGIN, _JUDGED_PER_BATCH = 64, 0.99, 1.5, 32


class TrainingSample(Callback):
    """Saves the levels of some training inputs when the test ends, for `FarInputs`."""

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = datamodule_of(trainer)
        if isinstance(data, PairData) and trainer.is_global_zero:
            with suppress(InputError):  # Data that lacks a split can still be tested.
                held_out = torch.cat([_some_levels(data, "val"), _some_levels(data, "test")])
                spaces = {"levels": _space(_some_levels(data, "train"), held_out)}
                path = results_folder(trainer) / SAMPLE_FILE
                save_tensors({"format": SAMPLE_FORMAT, "spaces": spaces}, path)


class FarInputs:
    """Watches the inputs of the model in `checkpoint`, if its run saved a sample."""

    def __init__(self, checkpoint: Path) -> None:
        self._space: dict[str, Tensor] = {}
        self._is_far: list[Tensor] = []
        self._problems: list[str] = []
        if (path := run_folder_of(checkpoint) / SAMPLE_FILE).is_file():
            try:
                content = load_tensors(path)
                check_format(content.get("format"), SAMPLE_FORMAT, path)
                self._space = content["spaces"]["levels"]
            except InputError as error:
                self._problems = [f"Inputs far from the training data may go unnoticed. {error}"]

    def see(self, inputs: Tensor) -> None:
        """Judge some rows of a batch. Those of another size than in training are passed over."""
        levels = _levels(inputs[:: 1 + (len(inputs) - 1) // _JUDGED_PER_BATCH])
        if self._space and levels.shape[1] == len(self._space["projection"]):
            self._is_far.append(_distances(levels, self._space) > self._space["limit"])

    def doubts(self) -> list[str]:
        """A warning if most inputs since the last call were far."""
        share = float(torch.cat(self._is_far).float().mean()) if self._is_far else 0.0
        self._is_far = []
        message = (
            f"The inputs are far from the training data: {share:.0%} are, by their channels' "
            "means, spreads and roughness. The outputs may mean little. Check the units, gain and "
            "preparation. `lightning-atlas test` on this data measures the shift."
        )
        return [message] if share > 0.5 else self._problems


def _some_levels(data: Any, split: Split) -> Tensor:
    """Of views, and of labelled inputs too: those may be whole images, as `predict` gets them."""
    pairs, count = (1536, 3) if split == "train" else (288, 1)
    levels = [_levels(inputs_of(batch)) for batch in data.pair_batches(split, pairs)]
    if isinstance(data, LabelledData) and data.label_variables():
        batches = data.labelled_batches(split)
        if isinstance(batches, Sequence) and batches:
            batches = [batches[len(batches) * index // count] for index in range(count)]
        levels += [_levels(inputs_of(batch)) for batch in islice(batches, count)]
    return torch.cat(levels)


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
    width, generator = train.shape[1], torch.Generator().manual_seed(0)
    random = torch.randn(width, _WIDTH, generator=generator)
    projection = random if width > _WIDTH else torch.eye(width)
    space = {"projection": projection, "rows": train @ projection}
    usual = _distances(held_out, space).quantile(_QUANTILE)
    floor = 0.1 * space["rows"].var(0, correction=0).sum().sqrt()  # If held-out rows are repeats.
    return space | {"limit": _MARGIN * torch.maximum(usual, floor)}


def _distances(levels: Tensor, space: dict[str, Tensor]) -> Tensor:
    projected = levels @ space["projection"]
    return torch.cdist(projected.double(), space["rows"].double()).amin(1).float()
