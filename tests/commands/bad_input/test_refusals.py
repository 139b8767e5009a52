"""Each mistake, through the command line. The `command` fixture checks the form of a refusal."""

import io

import numpy as np
import pytest
from lightning import Callback
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from PIL import Image

from lightning_atlas.recipes.finding import is_recipe, shipped_configs
from tests import tiny

REGIONS = "fit --config regions_spectral.yaml"
ATARI = "fit --config st_dim.yaml"
SPHERES = "fit --config manifolds.yaml"
MLP = "--model.encoder lightning_atlas.networks.MLP --model.encoder.in_features"


def callback(name, arguments=""):
    return f"--trainer.callbacks '[{{class_path: {name}, init_args: {{{arguments}}}}}]'"


MISTAKES = {
    # Names
    "fit --config dim_au.yaml": "Did you mean 'dim_ua.yaml'",
    "fit --config .": "There is no file '.'",
    "fit": "No config names a model",
    "test": "--ckpt_path",
    "fit dim_ua.yaml": "as in --config dim_ua.yaml",
    "fit --config paper/atari.yaml": "Start with a recipe",
    "fit --config images.yaml": "required: path",
    "fit --model VICReg": "names no data",
    f"{ATARI} --data.game Breakot": "Did you mean 'breakout'",
    f"{ATARI} --game Pong": "Did you mean 'data.game'",
    f"{REGIONS} --trainer.max_step 3": "Did you mean 'trainer.max_steps'",
    f"{REGIONS} --model.embeding_dim 3": "Did you mean 'model.embedding_dim'",
    f"{REGIONS} --model.batch_size 3": "Did you mean 'data.batch_size'",
    f"{REGIONS} --model.head linaer": "model.head cannot be 'linaer'. Choose from: 'linear'",
    f"{REGIONS} --model DIMAU": "'DIMAU' is not a class that can be imported",
    f"{REGIONS} --model torch.nn.Linear": "subclass of LightningModule",
    f"{REGIONS} --model.optimizer SGD --model.optimizer.momentun 1": "optimizer.momentum'?",
    f"{REGIONS} --trainer.callbacks.num_pairs 9": "callbacks.KernelPCA.num_pairs'",
    f"{REGIONS} --trainer.callbacks.KernelPAC.num_pairs 9": "Did you mean 'KernelPCA'",
    f"{REGIONS} --trainer.callbacks.spectrum.num_pair 9": "KernelPCA.num_pairs'",
    f"{REGIONS} --trainer.callbacks.KernelPCA.num_pairs x": "num_pairs must be a whole number",
    f"{REGIONS} --trainer.callbacks [] --trainer.callbacks.KernelPCA.ridge 1": "Add it with",
    # Values
    f"{REGIONS} --trainer.max_steps": "--trainer.max_steps: expected one argument",
    f"{REGIONS} --data.layout my file.json": "arguments: file.json",
    f"{REGIONS} --model.learning_rate 0,1": "model.learning_rate must be a number",
    f"{REGIONS} --model.learning_rate -1e-3": "learning_rate must be above 0",
    "fit --config dim_ua.yaml --model.membership_weight .nan": "membership_weight must be a finite",
    "fit --config dim_ua.yaml --model.num_charts 0": "num_charts must be at least 1",
    f"{REGIONS} --trainer.max_steps 0": "trainer.max_steps must be above 0",
    f"{REGIONS} --trainer.max_steps -1": "T_max must be above 0",
    f"{REGIONS} --seed_everything -1": "seed_everything must be from 0",
    f"{REGIONS} --seed_everything true": "seed_everything must be from 0",
    f"{REGIONS} --data.layout ''": "data.layout is empty",
    f"{REGIONS} --trainer.default_root_dir memory://runs": "Give a local path",
    f"{REGIONS} --figure_format eps": "figure_format cannot be 'eps'",
    f"{ATARI} --data.data_dir ~no_such_user/x": "data.data_dir",
    f"{REGIONS} {MLP} 60 --model.encoder.widths [0]": "widths must be at least 1",
    f"{REGIONS} --model.input_shape [0]": "input_shape must be above 0",
    f"{REGIONS} --model.optimizer SGD --model.optimizer.lr -1": "SGD: Invalid learning rate",
    # The Trainer
    f"{REGIONS} --trainer.precision fp16": "16-mixed",
    f"{REGIONS} --trainer.strategy dpp": "invalid strategy name",
    f"{REGIONS} --trainer.devices 0": "devices",
    f"{REGIONS} --trainer.limit_val_batches 0.00001": "limit_val_batches",
    f"{REGIONS} --trainer.check_val_every_n_epoch 1 --trainer.val_check_interval 5000": "interval",
    f"{REGIONS} --config gpu.yaml --trainer.precision 16-mixed": "precision",
    # Parts that don't fit together
    f"{REGIONS} --data.batch_size 1": "global batch of 1",
    f"{REGIONS} --model.embedding_dim 3": "num_components is 8",
    f"{REGIONS} {MLP} 5": "MLP does not fit inputs of shape [60]",
    "fit --config mnist_spectral.yaml --model.loss nt_xent": "loss='nt_xent'",
    f"{SPHERES} --model.chart_dim 2 {callback('KernelPCA')}": "at most 3 can come from 2 features",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_refused_at_once(line, command):
    assert MISTAKES[line] in command(line)


TOO_LARGE = {
    f"{SPHERES} --model.num_charts 100000000": "num_charts=100000000",
    f"{REGIONS} --model.embedding_dim 10000000": "Linear layer of shape [10000000,",
    f"{REGIONS} --trainer.accelerator cpu --trainer.devices 100": "trainer.devices=100",
    f"{REGIONS} {callback('KernelPCA', 'solver: nystrom, num_landmarks: 100000')}": "num_landmarks",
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
        (f"{ATARI} --data.annotations", "a.csv", b"", "is empty"),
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


def test_a_gpu_that_is_not_there_is_refused(command, monkeypatch):
    for accelerator in (CUDAAccelerator, MPSAccelerator):
        monkeypatch.setattr(accelerator, "is_available", staticmethod(lambda: False))
    assert "torch finds none" in command(f"{REGIONS} --trainer.accelerator gpu")


class Faulty(Callback):
    def setup(self, *_, **__):
        raise ValueError("a bug")


def test_an_error_outside_a_constructor_keeps_its_traceback(command):
    with pytest.raises(ValueError, match="a bug"):
        command(f"{REGIONS} --trainer.callbacks {__name__}.Faulty")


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
        flags = f"--data.path {tiny.write_episodes(tmp_path / 'a.npz')} --data.batch_size 4"
    elif name == "images.yaml":
        flags = f"--data.path {tiny.write_images(tmp_path, count=10)} --data.batch_size 4"
    elif name.startswith(("dim_ua", "st_dim")):  # Their heads take seconds to initialise.
        flags = f"--model.{'chart_dim' if name.startswith('dim_ua') else 'feature_dim'} 32"
    assert command(f"fit --config {name} --trainer.max_steps 1 {flags}") == "accepted"
