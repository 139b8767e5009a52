import os
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_atlas.cli import main
from lightning_atlas.commands import launch
from lightning_atlas.commands.train import TrainerCLI
from lightning_atlas.errors import InputError, warnings_of
from lightning_atlas.runs.signals import StopSignals

OVERLAY = {"strategy": "ddp", "devices": "auto", "sync_batchnorm": True}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
SBATCH = {"SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "4"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0"}


def settings(**given):
    defaults = {"accelerator": "auto", "strategy": "auto", "devices": 1, "num_nodes": 1}
    return SimpleNamespace(**defaults | {"sync_batchnorm": False, "precision": None} | given)


def options_for(variables, **given):
    with mock.patch.dict(os.environ, variables, clear=True):
        return launch.trainer_options(settings(**given))


@pytest.mark.parametrize(
    ("variables", "given", "devices"),
    [
        (TORCHRUN, {}, 4),
        (TORCHRUN, OVERLAY, 4),
        (TORCHRUN, {"devices": "0,2,4,6", "num_nodes": 2}, "0,2,4,6"),
        (SRUN, OVERLAY, 4),
        (SRUN, {"devices": 4}, 4),
    ],
)
def test_the_launcher_decides_the_number_of_processes(variables, given, devices):
    options = options_for(variables, **given)
    assert (options["devices"], options["num_nodes"]) == (devices, 2)


@pytest.mark.parametrize("variables", [{}, SBATCH, SRUN | {"SLURM_NTASKS": "1"}])
def test_a_single_process_is_left_alone(variables):
    assert options_for(variables) == {}


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        (TORCHRUN, {"devices": 2}, "torchrun started 4 .* trainer.devices is 2"),
        (SRUN, OVERLAY | {"num_nodes": 3}, "SLURM started 4 .* trainer.num_nodes is 3"),
        (SRUN | {"SLURM_NTASKS": "7"}, OVERLAY, "equally many"),
        (SRUN, {}, "each would train alone"),
        ({}, {"num_nodes": 2}, "nothing has started the other nodes"),
        ({}, {"strategy": "ddp_spawn"}, "--trainer.strategy ddp"),
        ({}, {"strategy": DDPStrategy(start_method="fork")}, "--trainer.strategy ddp"),
    ],
)
def test_a_launch_that_would_hang_or_mislead_is_refused(variables, given, message):
    with pytest.raises(InputError, match=message):
        options_for(variables, **given)


def test_a_missing_srun_is_named(capsys):
    options_for(SBATCH, **OVERLAY)
    assert "Put srun before" in capsys.readouterr().err


def test_tasks_that_are_not_given_for_each_node_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert main(["fit", "-c", "regions_spectral.yaml", "-c", "ddp.yaml"]) == 2
    assert "--ntasks-per-node=8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("has_gpus", "accelerator", "synchronised"),
    [(True, "auto", True), (True, "cpu", False), (False, "auto", False)],
)
def test_batch_norm_is_synchronised_on_gpus_alone(monkeypatch, has_gpus, accelerator, synchronised):
    monkeypatch.setattr(CUDAAccelerator, "is_available", lambda: has_gpus)
    options = options_for({}, accelerator=accelerator, **OVERLAY)
    assert (OVERLAY | options)["sync_batchnorm"] == synchronised


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ({}, "auto"),
        ({"accelerator": "mps"}, "mps"),
        (OVERLAY, "cpu"),
        ({"devices": 2}, "cpu"),
        ({"precision": "64-true"}, "cpu"),
    ],
)
def test_a_mac_keeps_its_gpu_unless_the_run_needs_ddp_or_float64(monkeypatch, given, chosen):
    monkeypatch.setattr(MPSAccelerator, "is_available", lambda: True)
    assert launch.accelerator(settings(**given)) == chosen


def test_the_command_hands_a_macs_gpu_to_lightning(monkeypatch):
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr("lightning.fabric.accelerators.MPSAccelerator.is_available", lambda: True)
    monkeypatch.setattr(MPSAccelerator, "parse_devices", staticmethod(lambda _: [0]))
    monkeypatch.setattr(MPSAccelerator, "get_parallel_devices", lambda *_: [torch.device("mps", 0)])
    cli = TrainerCLI(["fit", "-c", "regions_spectral.yaml"], StopSignals())
    assert cli.trainer.strategy.root_device.type == "mps"


@pytest.mark.parametrize(
    ("devices", "layer", "warns"),
    [(2, nn.BatchNorm2d(2), True), (1, nn.BatchNorm2d(2), False), (2, nn.GroupNorm(1, 2), False)],
)
def test_batch_norm_on_a_share_of_the_batch_gets_a_warning(make_trainer, devices, layer, warns):
    trainer = make_trainer(devices=devices)
    model = nn.Sequential(layer)
    with warnings.catch_warnings(action="ignore"):
        launch.warn_of_batch_norm(trainer, model)
    assert ["BatchNorm sees only" in own for own in warnings_of(model)] == [True] * warns


def test_batch_norm_is_looked_for_once_the_model_is_built_for_its_data(monkeypatch, tmp_path):
    shapes = []
    monkeypatch.setattr(launch, "warn_of_batch_norm", lambda _, own: shapes.append(own.input_shape))
    flags = ["--trainer.max_steps=1", "--trainer.callbacks=[]", "--data.ambient_dim=20"]
    flags += [f"--trainer.default_root_dir={tmp_path}", "--trainer.accelerator=cpu"]
    assert main(["fit", "--config=manifolds.yaml", *flags]) == 0
    assert shapes == [(20,)]
