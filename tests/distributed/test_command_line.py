"""One recipe at one global batch, under every launcher. All processes talk over loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from PIL import Image

from lightning_atlas.cli import main
from lightning_atlas.commands.check_ddp.local_processes import on_processes

GLOBAL_BATCH = 12
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index in range(131):
        path = folder / f"class{index % 2}" / f"{index}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(128 + 100 * (index % 2), size=(8, 8, 3), dtype="u1")).save(
            path
        )
    return folder


class Run:
    """Eleven steps of MSimCLR, whose loss has negatives, an MMD and noise, into a second epoch."""

    def __init__(self, folder, images, processes):
        self.root, self.notes, self.processes = folder / "runs", folder / "notes", processes
        self.notes.mkdir()
        encoder = {"in_channels": 3, "widths": [8]}
        spy = {"notes": str(self.notes), "watched": str(self.root)}
        settings = {
            "model": described(
                "lightning_atlas.methods.MSimCLR",
                num_charts=2,
                chart_dim=4,
                learning_rate=0.01,
                encoder=described("lightning_atlas.networks.encoders.ConvNet", **encoder),
            ),
            "data": described(
                "lightning_atlas.data.ImageFolderDataModule", path=str(images), image_size=8
            ),
            "trainer": {
                "accelerator": "cpu",
                "precision": "64-true",
                "max_steps": 11,
                "default_root_dir": str(self.root),
                "callbacks": [
                    described("lightning_atlas.callbacks.LinearProbe", max_epochs=2),
                    described("lightning_atlas.callbacks.AtlasMonitor", num_samples=31),
                    described("tests.distributed.spy.Spy", **spy),
                ],
            },
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(settings))
        self.arguments = ["fit", "--config", str(folder / "recipe.yaml")]
        self.arguments += ["--data.batch_size", str(GLOBAL_BATCH // processes)]

    def by_rank(self):
        return [torch.load(self.notes / f"{rank}.pt") for rank in range(self.processes)]

    def summary(self):
        (folder,) = self.root.iterdir()
        return json.loads((folder / "summary.json").read_text())

    def files(self):
        (folder,) = self.root.iterdir()
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def described(class_path, **init_args):
    return {"class_path": class_path, "init_args": init_args}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_together(*commands):
    """Each command's standard output. All must succeed."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | LOOPBACK | {"PYTHONPATH": path}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        started = []
        for command in commands:
            started.append(
                stack.enter_context(subprocess.Popen([sys.executable, *command], **options))
            )
            stack.callback(end, started[-1])
        outputs = [process.communicate(timeout=900)[0] for process in started]
        assert [process.returncode for process in started] == [0] * len(started)
        return outputs


def end(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def as_a_task(arguments, variables):
    """Run the command in the environment that `variables` give this process."""
    own = variables[int(os.environ.pop("LOCAL_RANK"))]
    del os.environ["NODE_RANK"]
    os.environ.update(LOOPBACK | own)
    return main(arguments)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, images):
    run = Run(tmp_path_factory.mktemp("alone"), images, 1)
    assert on_processes(1, as_a_task, run.arguments, [{}], accelerator=None) == [0]
    return run


def assert_same_run(run, alone):
    (expected,), (first, *others) = alone.by_rank(), run.by_rank()
    seen = torch.cat([own["batches"] for own in (first, *others)], dim=2)
    assert seen.shape[:3] == (11, 2, GLOBAL_BATCH)
    torch.testing.assert_close(seen, expected["batches"], rtol=0, atol=1e-6)
    for own in (first, *others):
        torch.testing.assert_close(own["weights"], expected["weights"], rtol=0, atol=1e-8)
        assert Path(own["folder"]) == next(run.root.iterdir())
    assert first["written"]
    assert [own["written"] for own in others] == [[]] * len(others)
    assert run.files() == alone.files()
    summary = run.summary()
    assert {"test/loss", "test/probe/f1", "test/atlas/entropy"} <= set(summary["metrics"])
    assert summary["metrics"] == pytest.approx(alone.summary()["metrics"], abs=1e-5)
    assert summary["hardware"]["processes"] == run.processes
    assert summary["budget"]["global_batch_size"] == GLOBAL_BATCH


def test_three_processes_under_lightnings_launcher(tmp_path, images, alone):
    run = Run(tmp_path, images, 3)
    overlay = ["--config", "ddp.yaml", "--trainer.devices", "3"]
    (output,) = run_together(["-m", "lightning_atlas", *run.arguments, *overlay])
    assert output.count("Run folder") == 1
    assert_same_run(run, alone)


def test_two_torchrun_nodes(tmp_path, images, alone):
    run = Run(tmp_path, images, 2)
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += [
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = ["-m", "lightning_atlas", *run.arguments, "--config", "ddp.yaml"]
    outputs = run_together(*[[*torchrun, f"--node-rank={node}", *command] for node in range(2)])
    assert [output.count("Run folder") for output in outputs] == [1, 0]
    assert_same_run(run, alone)


def test_two_nodes_with_slurms_variables(tmp_path, images, alone):
    run = Run(tmp_path, images, 2)
    job = {"JOB_ID": "7", "STEP_ID": "0", "NTASKS": "2", "NTASKS_PER_NODE": "1", "NNODES": "2"}
    tasks = [job | {"PROCID": rank, "NODEID": rank, "LOCALID": "0"} for rank in "01"]
    port = {"MASTER_PORT": free_port()}
    variables = [port | {f"SLURM_{name}": value for name, value in own.items()} for own in tasks]
    arguments = [*run.arguments, "--config", "ddp.yaml"]
    assert on_processes(2, as_a_task, arguments, variables, accelerator=None) == [0, 0]
    assert_same_run(run, alone)
