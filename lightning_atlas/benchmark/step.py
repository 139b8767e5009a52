"""A training step under a real Trainer, on real frames, against the plain one."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.flop_counter import FlopCounterMode

from lightning_atlas.benchmark.plain import PlainModel
from lightning_atlas.benchmark.timing import Row, median_seconds, now
from lightning_atlas.data import AtariARIDataModule
from lightning_atlas.gpu import FastPath
from lightning_atlas.methods import DIMUA, STDIM

_WARM_UP_BLOCKS = 3


class _BlockTimes(Callback):
    """When each block of steps ends, so loading is included. Within one, a GPU may run behind."""

    def __init__(self, block: int) -> None:
        self.block = block
        self.ends: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step % self.block == 0:
            self.ends.append(now(pl_module.device))


def run(device: torch.device) -> list[Row]:
    models: dict[str, STDIM | DIMUA] = {"DIM-UA 4×4096": DIMUA(), "ST-DIM 256": STDIM()}
    rows_of = _cpu_rows if device.type == "cpu" else _gpu_rows
    return [row for name, model in models.items() for row in rows_of(name, model, device)]


def _cpu_rows(name: str, model: STDIM | DIMUA, device: torch.device) -> Iterator[Row]:
    peak = _matrix_product_rate(device)
    plain = step_seconds(PlainModel(model), frames_of("Pong"), device, steps=10)
    # On the CPU our step depends on how much of the screen changes. River Raid scrolls.
    for game, reuse_windows in (("Pong", True), ("Riverraid", True), ("Pong", False)):
        ours, data = copy.deepcopy(model), frames_of(game)
        ours.encoder.reuse_windows = reuse_windows  # type: ignore[assignment]
        seconds = step_seconds(ours, data, device, steps=30)
        flops = _step_flops(ours, data)
        remark = (
            f"{flops / 1e9:.1f} GFLOP, at {flops / seconds / peak:.0%} of the matrix-product "
            f"rate ({peak / 1e9:,.0f} GFLOP/s); loading is {_load_seconds(data) / seconds:.1%}"
        )
        frames = game if reuse_windows else "every window computed"
        yield Row(f"{name} step, {frames}", seconds, plain, remark)


def _gpu_rows(name: str, model: STDIM | DIMUA, device: torch.device) -> Iterator[Row]:
    data = frames_of("Pong")
    plain = step_seconds(PlainModel(model), data, device, steps=20, block=2)
    plugins = {"default": None, "not compiled": FastPath(compile=False), "FastPath": FastPath()}
    for path, plugin in plugins.items():
        seconds = step_seconds(copy.deepcopy(model), data, device, 150, 10, plugin)
        remark = f"in use: {', '.join(sorted(plugin.in_use))}" if plugin else ""
        yield Row(f"{name} step, {path}", seconds, plain, remark)


def frames_of(game: str) -> AtariARIDataModule:
    return AtariARIDataModule(game, batch_size=64, pretrain_steps=16_000, probe_steps=4_000)


def step_seconds(
    model: LightningModule,
    data: Any,
    device: torch.device,
    steps: int,
    block: int = 1,
    plugin: FastPath | None = None,
) -> float:
    """The median over blocks of `block` steps, under a real Trainer that logs every tenth."""
    times = _BlockTimes(block)
    Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        max_steps=_WARM_UP_BLOCKS * block + steps,
        limit_val_batches=0,
        callbacks=[times],
        plugins=plugin,
        logger=False,
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(model, data)
    return median(end - start for start, end in pairwise(times.ends[_WARM_UP_BLOCKS - 1 :])) / block


def _load_seconds(data: AtariARIDataModule) -> float:
    batches = iter(data.train_dataloader())
    return median_seconds(lambda: next(batches), torch.device("cpu"), repeats=30)


def _step_flops(model: STDIM | DIMUA, data: AtariARIDataModule) -> int:
    """The operations that the step really performs in products and convolutions."""
    anchor, positive = next(iter(data.train_dataloader()))
    with FlopCounterMode(display=False) as counter:
        torch.stack(list(model.loss_terms(anchor, positive).values())).sum().backward()
    return counter.get_total_flops()


def _matrix_product_rate(device: torch.device) -> float:
    size = 2048
    matrix = torch.randn(size, size, device=device)
    return 2 * size**3 / median_seconds(lambda: matrix @ matrix, device, repeats=7)
