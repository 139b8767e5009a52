"""The bytes of a DIM-UA step, as the kernel counts them, against the formula in the manual."""

import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning import Callback, Trainer
from torch.utils.data import DataLoader

from lightning_atlas import distributed
from lightning_atlas.commands import launch
from lightning_atlas.commands.check_ddp.local_processes import on_processes
from lightning_atlas.methods import DIMUA


def payloads(batch_size, num_charts, chart_dim):
    """The bytes of the gradients, and of one process's patches."""
    layers = (1, 32, 8), (32, 64, 4), (64, 128, 4), (128, 64, 3)
    encoder = sum((fan_in * size**2 + 1) * fan_out for fan_in, fan_out, size in layers)
    one_chart_and_the_gate = (3456 + 1) * (chart_dim + num_charts)
    scores = (chart_dim + 1) * 128 + (128 + 1) * 128
    return 4 * (encoder + one_chart_and_the_gate + scores), 4 * batch_size * 128 * 11 * 8


def bytes_sent(backend, processes, *model):
    gradients, patches = payloads(*model)
    passes = {"nccl": 2, "gloo": 3}[backend]  # Gloo's reduce-scatter is a whole all-reduce.
    return (processes - 1) * (2 * gradients / processes + passes * patches)


class Meter(Callback):
    def __init__(self):
        self.readings = []

    def on_train_batch_start(self, *_):
        torch.distributed.barrier()
        self.readings.append(psutil.Process().io_counters().write_chars)


def measure(batch_size, num_charts, chart_dim):
    torch.manual_seed(0)
    model, meter = DIMUA(num_charts, chart_dim), Meter()
    model.encoder.register_buffer("large_and_fixed", torch.zeros(2**20))
    overlay = {"accelerator": "cpu", "strategy": "ddp", "num_nodes": 1, "sync_batchnorm": True}
    overlay["devices"] = distributed.world_size()
    options = overlay | launch.trainer_options(SimpleNamespace(**overlay))
    frames = torch.zeros(batch_size, 1, 210, 160, dtype=torch.uint8)
    trainer = Trainer(
        max_epochs=1, limit_val_batches=0, callbacks=[meter], barebones=True, **options
    )
    trainer.fit(model, DataLoader([(frames, frames)] * 4 * overlay["devices"], batch_size=None))
    return (meter.readings[-1] - meter.readings[-3]) / 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of written bytes")
@pytest.mark.parametrize("processes", [2, 3])
def test_a_step_sends_gradients_and_patches_and_neither_chart_offsets_nor_buffers(processes):
    model = 8, 4, 32
    for sent in on_processes(processes, measure, *model):
        assert sent == pytest.approx(bytes_sent("gloo", processes, *model), rel=0.02)


def test_the_manual_states_the_formulas_figures():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "scale.md").read_text("utf-8")
    paper = 64, 4, 4096
    sent = [bytes_sent(*case, *paper) for case in (("gloo", 2), ("nccl", 8), ("nccl", 64))]
    for figure in (*payloads(*paper), *sent):
        assert f"{figure / 1e6:.1f} MB" in page
