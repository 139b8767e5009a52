"""Each mistake, through the command line. The `command` fixture checks the form of a refusal."""

import io
import os

import numpy as np
import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from PIL import Image

from lightning_atlas.cli import main
from lightning_atlas.commands import train as trainer_cli
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.recipes.finding import is_recipe, shipped_configs
from lightning_atlas.storage import load_tensors

REGIONS = "fit --config regions_spectral.yaml"
ATARI = "fit --config st_dim.yaml"
MLP = "--model.encoder lightning_atlas.networks.MLP --model.encoder.in_features"


def callback(name, arguments=""):
    return f"--trainer.callbacks '[{{class_path: {name}, init_args: {{{arguments}}}}}]'"


MISTAKES = {
    # Names
    "fit --config dim_au.yaml": "Did you mean 'dim_ua.yaml'",
    "fit --config .": "is a folder",
    "fit": "No config names a model",
    "test": "--ckpt_path",
    "fit dim_ua.yaml": "as in --config dim_ua.yaml",
    "fit --config paper/atari.yaml": "Start with a recipe",
    "fit --config images.yaml": "required: path",
    "fit --model VICReg": "names no data",
    f"{ATARI} --data.game Breakot": "Did you mean 'breakout'",
    f"{ATARI} --game Pong": "Did you mean '--data.game'",
    f"{REGIONS} --trainer.max_step 3": "Did you mean '--trainer.max_steps'",
    f"{REGIONS} --model.embeding_dim 3": "Did you mean 'embedding_dim'",
    f"{REGIONS} --model.batch_size 3": "Did you mean 'data.batch_size'",
    f"{REGIONS} --model.head linaer": "model.head cannot be 'linaer'. Did you mean 'linear'",
    f"{REGIONS} --model DIMAU": "Did you mean 'lightning_atlas.methods.DIMUA'",
    f"{REGIONS} --model torch.nn.Linear": "subclass of LightningModule",
    f"{REGIONS} --model.optimizer SGD --model.optimizer.momentun 1": "Did you mean 'momentum'",
    f"{REGIONS} --trainer.callbacks.num_pairs 9": "only the last callback",
    f"{ATARI} {callback('EarlyStopping', 'monitor: val_loss')}": "Did you mean 'val/loss'",
    # Values
    f"{REGIONS} --trainer.max_steps": "--trainer.max_steps: expected one argument",
    f"{REGIONS} --data.layout my file.json": "arguments: file.json",
    f"{REGIONS} --model.learning_rate 0,1": "model.learning_rate must be a number",
    f"{REGIONS} --model.learning_rate -1e-3": "learning_rate must be above 0",
    "fit --config dim_ua.yaml --model.membership_weight .nan": "membership_weight must be a finite",
    "fit --config dim_ua.yaml --model.num_charts 0": "num_charts must be at least 1",
    f"{REGIONS} --trainer.max_steps 0": "trainer.max_steps must be at least 1",
    f"{REGIONS} --trainer.max_steps -1": "T_max must be above 0",
    f"{REGIONS} --seed_everything -1": "seed_everything must be from 0",
    f"{REGIONS} --data.layout ''": "data.layout is empty",
    f"{ATARI} --data.data_dir ~no_such_user/x": "data.data_dir",
    f"{REGIONS} {MLP} 60 --model.encoder.widths [0]": "model.encoder.widths must be at least 1",
    f"{ATARI} --model.optimizer SGD --model.optimizer.lr -1": "SGD: Invalid learning rate",
    # The Trainer
    f"{REGIONS} --trainer.precision fp16": "16-mixed",
    f"{REGIONS} --trainer.strategy dpp": "Did you mean 'ddp'",
    f"{REGIONS} --trainer.devices 0": "devices",
    f"{REGIONS} --trainer.limit_val_batches 0.00001": "limit_val_batches",
    f"{ATARI} --config paper/atari.yaml --trainer.val_check_interval 5000": "at most 1562 steps",
    # Parts that don't fit together
    f"{ATARI} --data.batch_size 1": "global batch of 1",
    "fit --config simclr.yaml --data.batch_size 60000": "at most 50,000 pairs",
    f"{ATARI} --model.feature_dim 16": "at most 17 can come from 16 features",
    "fit --config mnist_spectral.yaml --model.embedding_dim 3": "num_components is 10",
    f"{ATARI} {MLP} 5": "MLP does not fit inputs of shape [1, 210, 160]",
    "fit --config simclr.yaml --model.encoder torch.nn.Identity": "must return [batch, features]",
    "fit --config mnist_spectral.yaml --model.loss nt_xent": "loss='nt_xent'",
    f"{ATARI} {callback('LinearProbe', 'per_chart: true')}": "per_chart needs a model with charts",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_refused_at_once(line, command):
    assert MISTAKES[line] in command(line)


TOO_LARGE = {
    "fit --config dim_ua.yaml --model.num_charts 1000": "num_charts=1000",
    "fit --config dim_ua.yaml --model.chart_dim 100000": "chart_dim=100000",
    "fit --config msimclr.yaml --model.num_charts 1000000": "num_charts=1000000",
    f"{REGIONS} --model.embedding_dim 10000000": "embedding_dim=10000000",
    f"{REGIONS} --model.embedding_dim 10000000000000": "embedding_dim=10000000000000",
    f"{ATARI} --data.batch_size 8000": "batch_size=8000",
    f"{REGIONS} --trainer.accelerator cpu --trainer.devices 100": "trainer.devices=100",
    f"{ATARI} --data.pretrain_steps 10000000000000": "pretrain_steps=10000000000000",
    f"{ATARI} --data.probe_steps 30000000": "256 features on 21,000,000 samples",
    f"{REGIONS} {callback('KernelPCA', 'solver: nystrom, num_landmarks: 100000')}": "num_landmarks",
    f"{REGIONS} {callback('KernelPCA', 'num_held_out_pairs: 1000000000')}": "num_held_out_pairs",
}


@pytest.mark.parametrize("line", TOO_LARGE)
def test_a_job_that_cannot_fit_is_refused_with_the_estimate(line, command):
    error = command(line)
    assert TOO_LARGE[line] in error
    assert "needs about" in error


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
PNG = saved(lambda file: Image.fromarray(PIXELS).save(file, "png"))
RECORDING, LAYOUT = "fit --config sequence.yaml --data.path", f"{REGIONS} --data.layout"


@pytest.mark.parametrize(
    ("start", "name", "content", "cause"),
    [
        (RECORDING, "my data.csv", b"", "is empty"),
        (RECORDING, "a.npy", saved(lambda file: np.save(file, PIXELS[0]))[:-9], "cut off"),
        (LAYOUT, "a.json", b'{"grid_size": [3, 3], "rectangles": [[0, 4, 0, 2]]}', "outside"),
        (LAYOUT, "a.json", b'{"grid_size": [9999, 9], "rectangles": [[0, 4, 0, 2]]}', "1 to 256"),
        (f"{ATARI} --data.annotations", "a.csv", b"", "no header"),
    ],
    ids=["empty", "cut off", "outside", "large grid", "annotations"],
)
def test_a_bad_file_is_refused_by_name(start, name, content, cause, command, tmp_path):
    (tmp_path / name).write_bytes(content)
    error = command(f"{start} '{name}'")
    assert name in error
    assert cause in error


def test_a_refusal_inside_the_trainer_leaves_earlier_folders_and_no_new_one(command, tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.png").write_bytes(PNG[:-500] if number == 7 else PNG)
    (tmp_path / "kept").mkdir()
    line = "fit --config images.yaml --data.path . --data.batch_size 4"
    assert "7.png" in command(f"{line} --trainer.default_root_dir kept/new/runs")


@pytest.fixture
def machine(monkeypatch):
    def pretend(mps):
        monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: False))
        monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: mps))
        monkeypatch.setattr(os, "cpu_count", lambda: 8)

    return pretend


def test_devices_that_are_not_there_are_refused(command, machine):
    machine(mps=False)
    assert "torch finds no GPU" in command(f"{REGIONS} --trainer.accelerator gpu")
    assert "8 cores and no GPU" in command(f"{REGIONS} --trainer.devices 9")


def test_a_mac_trains_on_its_cpu(command, machine, tmp_path):
    machine(mps=True)
    assert "no float64" in command(f"{REGIONS} --trainer.accelerator gpu")
    assert command(f"{REGIONS} --run_name mac") == "accepted"
    assert "accelerator: cpu" in (tmp_path / "runs/mac/config.yaml").read_text()


@pytest.mark.parametrize("name", [n for n, path in shipped_configs().items() if is_recipe(path)])
def test_every_recipe_is_accepted_with_one_step(name, command, tmp_path):
    flags = ""
    if name == "pretrained.yaml":  # It is for `test`.
        assert "nothing to fit" in command(f"fit --config {name} --data.path .")
        return
    if name.startswith(("sequence", "eeg")):
        np.save(tmp_path / "a.npy", np.random.default_rng(0).normal(size=(2000, 2)))
        flags = "--data.path a.npy --data.window 32 --data.group_by null"
    elif name == "trajectories.yaml":
        flags = "--data.env Pendulum-v1"
    elif name == "images.yaml":
        for number in range(20):
            (tmp_path / f"{number}.png").write_bytes(PNG)
        flags = "--data.path . --data.batch_size 4"
    elif name.startswith(("dim_ua", "st_dim")):  # Their heads take seconds to initialise.
        flags = f"--model.{'chart_dim' if name.startswith('dim_ua') else 'feature_dim'} 32"
    assert command(f"fit --config {name} --trainer.max_steps 1 {flags}") == "accepted"


def test_a_lack_of_disk_for_both_kinds_of_frames_is_found_before_either(tmp_path, monkeypatch):
    free = type("Usage", (), {"free": 3e9})
    monkeypatch.setattr("shutil.disk_usage", lambda _: free)
    assert AtariARIDataModule("Pong", tmp_path, pretrain_steps=10**6).outline()
    with pytest.raises(ValueError, match=r"about 4\.4 GB"):
        AtariARIDataModule("Pong", tmp_path, 64, 10**6, 10**6).prepare_data()


def test_the_rehearsal_changes_no_weight(tmp_path, monkeypatch):
    def train(name):
        flags = ["--trainer.max_steps=3", "--trainer.limit_test_batches=0", f"--run_name={name}"]
        assert main([*REGIONS.split(), *flags, f"--trainer.default_root_dir={tmp_path}"]) == 0
        return load_tensors(tmp_path / name / "checkpoints/last.ckpt")["state_dict"]

    rehearsed = train("rehearsed")
    monkeypatch.setattr(trainer_cli, "rehearse", lambda *_: None)
    torch.testing.assert_close(train("plain"), rehearsed, rtol=0, atol=0)
