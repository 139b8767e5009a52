"""Tiny runs through the command line, and callbacks that disturb them."""

import csv
import json
import signal

import torch
import yaml
from lightning import Callback

from lightning_atlas.cli import main
from lightning_atlas.runs.metrics_log import read_rows

STEPS = 12


def write_recipe(folder):
    """SpIN has running averages, and the recipe has a scheduler and two validations."""
    scheduler = {
        "class_path": "torch.optim.lr_scheduler.CosineAnnealingLR",
        "init_args": {"T_max": "${trainer.max_steps}"},
    }
    recipe = {
        "seed_everything": 3,
        "checkpoint_every_n_steps": 4,
        "model": {
            "class_path": "lightning_atlas.methods.SpIN",
            "init_args": {"num_eigenfunctions": 3, "lr_scheduler": scheduler},
        },
        "data": {
            "class_path": "lightning_atlas.data.RegionsDataModule",
            "init_args": {"batch_size": 16},
        },
        "trainer": {
            "accelerator": "cpu",
            "default_root_dir": str(folder / "runs"),
            "max_steps": STEPS,
            "val_check_interval": 6,
            "check_val_every_n_epoch": None,
            "limit_val_batches": 1,
            "limit_test_batches": 2,
            "log_every_n_steps": 2,
            "enable_progress_bar": False,
            "callbacks": [{"class_path": "tests.runs.runs.Disturbance"}],
        },
    }
    path = folder / "tiny.yaml"
    path.write_text(yaml.safe_dump(recipe))
    return path


def atlas(*words):
    return main([str(word) for word in words])


def last(folder):
    return folder / "checkpoints" / "last.ckpt"


def checkpoint(folder):
    return torch.load(last(folder), weights_only=True)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def rows(folder):
    """Each logged number with its step. The test split is scored after the steps, at none."""
    with (folder / "metrics.csv").open() as file:
        table = list(csv.DictReader(file))
    return [
        (None if name.startswith("test/") else int(row["step"]), name, float(cell))
        for row in table
        for name, cell in row.items()
        if cell and name not in ("step", "epoch")
    ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(folder, reference):
    ours, theirs = (checkpoint(own)["state_dict"] for own in (folder, reference))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert summary(folder)["metrics"] == summary(reference)["metrics"]
    assert rows(folder) == rows(reference)
    assert summary(folder)["curves"] == summary(reference)["curves"]
    assert summary(folder)["results"] == summary(reference)["results"]
    ours, theirs = (read_rows(own / "metrics.csv")[-1] for own in (folder, reference))
    assert (ours["epoch"], ours["step"]) == (theirs["epoch"], theirs["step"])  # Of the test.


class Disturbance(Callback):
    """Does what `plan` says, by hook and by the number of finished steps. Each happens once."""

    plan = {}  # noqa: RUF012

    def on_after_backward(self, trainer, module):
        self._act("step", trainer, module)

    def on_validation_epoch_end(self, trainer, module):
        self._act("validation", trainer, module)

    def on_test_epoch_end(self, trainer, module):
        self._act("test", trainer, module)

    def _act(self, hook, trainer, module):
        if action := self.plan.pop((hook, trainer.global_step), None):
            action(module)


def sending(number):
    return lambda _: signal.raise_signal(number)
