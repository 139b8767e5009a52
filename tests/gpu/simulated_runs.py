"""Tiny recipes on the simulated device: python -m tests.gpu.simulated_runs FOLDER [RECIPE ...]

It writes each run's test scores, or its error, to FOLDER/outcomes.json.
"""

import gc
import inspect
import json
import logging
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import torch
import yaml
from lightning import Trainer, seed_everything
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_atlas.callbacks.base import Measurement
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.gpu import FastPath
from lightning_atlas.methods import KernelContrastive, Pretrained
from lightning_atlas.recipes.finding import is_recipe, shipped_configs
from tests import pretrained_models, tiny
from tests.gpu import simulated_device

WHERE_SET = {"embedding_dim": 8, "num_edges": 32, "num_shapes": 16, "num_cells": 16, "T_max": 2}
WHERE_SET |= {"eigenfunctions": 3, "num_components": 4, "num_landmarks": 16, "compare_top": [2]}
EVERYWHERE = {"num_charts": 2, "chart_dim": 8, "feature_dim": 8, "num_fitted_frames": 32}
EVERYWHERE |= {"num_pairs": 48, "num_held_out_pairs": 32, "num_samples": 32, "bank_size": 32}
EVERYWHERE |= {"max_epochs": 1, "whitened_max_epochs": 1, "max_probe_windows": 64}
EVERYWHERE |= {"batch_size": 32, "max_probe_images": 32, "num_workers": 0}
# These have the slow callbacks of another recipe, which runs them on the same kind of data.
UNMEASURED = ("atari_fast", "dim_ua_", "st_dim", "simclr")


class SmallFrames(AtariARIDataModule):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        if torch.is_tensor(batch):
            return batch[..., ::8, ::8] if batch.ndim == 4 else batch
        return [self.on_before_batch_transfer(part, dataloader_idx) for part in batch]


class BriefLBFGS(torch.optim.LBFGS):
    """A probe's thousands of small steps would be slow on this device."""

    def __init__(self, weights, **options):
        super().__init__(weights, **options | {"max_iter": 2})


class MixesDevices(KernelContrastive):
    def kernel(self, left, right):
        return super().kernel(left, right) * torch.ones(len(right))


class NeedsFloat64(KernelContrastive):
    def predict_step(self, *arguments):
        return super().predict_step(*arguments).double()


class MakesAnArray(KernelContrastive):
    def test_step(self, batch, batch_idx):
        batch[0].numpy()


def stand_ins(folder):
    """By class, the arguments that put small local files in the place of real ones."""
    images = tiny.write_images(folder / "images", ["train/a", "train/b", "test/a", "test/b"], 20)
    header, *rows = tiny.write_heartbeats(folder / "ecg.csv", 1600).read_text().splitlines()
    for start in range(0, len(rows), 400):
        (subject := folder / "recordings" / f"subject{start}").mkdir(parents=True)
        (subject / "ecg.csv").write_text("\n".join([header, *rows[start : start + 400]]))
    regions = [[0, 3, 0, 3], [2, 5, 0, 3], [0, 3, 2, 5], [2, 5, 2, 5], [1, 4, 1, 4]]
    (layout := folder / "a.json").write_text(
        json.dumps({"grid_size": [5, 5], "rectangles": regions})
    )
    pretrained_models.save("timm_resnet", folder / "model")
    recordings = {"path": folder / "recordings", "label_columns": ["beat_phase"], "window": 16}
    return {
        "AtariARIDataModule": {"data_dir": folder, **tiny.BOXING},
        "CIFAR10DataModule": {"data_dir": images},
        "ImageFolderDataModule": {"path": images},
        "MNISTDataModule": {"data_dir": tiny.write_mnist(folder), "num_images": 64},
        "RegionsDataModule": {"layout": layout},
        "SequenceDataModule": recordings,
        "TrajectoryDataModule": {
            "path": tiny.write_episodes(folder / "e.npz", 20),
            "image_size": 24,
        },
        "Pretrained": {"name": folder / "model"},
    }


def build(entry, files, classes):
    """What a recipe's `{class_path, init_args}` describes, but small."""
    if not (isinstance(entry, dict) and "class_path" in entry):
        return entry
    kind = resolve_name(entry["class_path"])
    given = entry.get("init_args", {}).items()
    arguments = {name: WHERE_SET.get(name, build(value, files, classes)) for name, value in given}
    accepted = inspect.signature(kind).parameters
    arguments |= {name: value for name, value in EVERYWHERE.items() if name in accepted}
    arguments |= files.get(kind.__name__, {})
    if issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
        return partial(kind, **arguments)
    return classes.get(kind, kind)(**arguments)


def run(recipe, files, folder, has_float64, method=KernelContrastive):
    """With float64 the data is kept on the device, and without it the data is streamed."""
    seed_everything(0, verbose=False)
    config = yaml.safe_load(shipped_configs()[recipe].read_bytes())
    classes = {AtariARIDataModule: SmallFrames, KernelContrastive: method}
    measurements = [] if recipe.startswith(UNMEASURED) else config["trainer"]["callbacks"]
    entries = config["model"], config["data"], *measurements
    model, data, *callbacks = (build(entry, files, classes) for entry in entries)
    trainer = Trainer(
        strategy=SingleDeviceStrategy(
            simulated_device.DEVICE, simulated_device.SimulatedAccelerator()
        ),
        plugins=FastPath() if has_float64 else None,
        callbacks=callbacks,
        max_steps=2,
        val_check_interval=2,
        check_val_every_n_epoch=None,
        limit_val_batches=0 if has_float64 else 1,  # Testing runs the same code.
        limit_test_batches=1,
        limit_predict_batches=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    )
    with simulated_device.float64(has_float64):
        if not isinstance(model, Pretrained):
            trainer.fit(model, data)
        (scores,) = trainer.test(model, data, verbose=False)
        has_loader = is_overridden("predict_dataloader", data)  # The toy tasks have none.
        (features,) = trainer.predict(model, data if has_loader else data.test_dataloader())
    assert trainer.strategy.root_device == simulated_device.DEVICE
    assert not callbacks or any("/untrained/" in name for name in scores)
    return scores | {"predicted": float(features.abs().mean())}


def outcome(*arguments):
    try:
        return run(*arguments)
    except Exception:
        return traceback.format_exc()


def main(folder, *recipes):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    gc.freeze()  # Or each collection would go through all that the libraries have made.
    Measurement.draw = lambda *_, **__: None  # Figures would double the time.
    torch.optim.LBFGS = BriefLBFGS
    files = stand_ins(folder := Path(folder))
    recipes = recipes or [name for name, path in shipped_configs().items() if is_recipe(path)]
    cases = {recipe: (recipe, KernelContrastive) for recipe in recipes}
    for fault in (MixesDevices, NeedsFloat64, MakesAnArray):
        cases[fault.__name__] = "regions_spectral.yaml", fault
    outcomes = {
        name: [
            outcome(recipe, files, folder / f"{name}-{has}", has, method) for has in (True, False)
        ]
        for name, (recipe, method) in cases.items()
    }
    (folder / "outcomes.json").write_text(json.dumps(outcomes, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
