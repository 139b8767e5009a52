"""The host's work in a step, which a GPU has to wait for: loading, and our bookkeeping."""

from collections import deque
from itertools import islice, repeat
from math import inf
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor, nn

from lightning_atlas.benchmark.step import frames_of, step_seconds
from lightning_atlas.benchmark.timing import Row, median_seconds
from lightning_atlas.data.sampling import CPU, PairSource, TrainingLoader
from lightning_atlas.gpu import FastPath
from lightning_atlas.gpu.resident import Reader, ResidentTables
from lightning_atlas.methods.base import PairMethod

_BATCH_SIZE, _BATCHES, _STEPS, _ROUNDS = 64, 100, 100, 31


class _EmptyModule(LightningModule):
    """One weight, which is its own loss. It logs nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.weight.clone()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)


class _EmptyMethod(PairMethod):
    """The same as one of our methods, with three terms to log, like DIM-UA."""

    def __init__(self) -> None:
        super().__init__(nn.Identity(), None, None, learning_rate=1e-3)
        self.build([1])

    def build_heads(self, encoded: Any) -> None:
        self.weight = nn.Parameter(torch.zeros(()))

    def loss_terms(self, anchor: Tensor, positive: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(("first", "second", "third"), self.weight)


def run(device: torch.device) -> list[Row]:
    return [_loading(device), *_bookkeeping(device)]


def _loading(device: torch.device) -> Row:
    streamed = frames_of("Pong").pair_source("train")
    # With one pixel in each frame, all the loader's work is left but copying the pixels.
    whole, without_pixels = (
        _batch_seconds(_resident_pairs(device, side), device) for side in (None, 1)
    )
    remark = f"against decompressing them; with copying the pixels, {1e3 * whole:.3f} ms"
    job = f"Load {_BATCH_SIZE} resident pairs, without copying"
    return Row(job, without_pixels, _batch_seconds(streamed, CPU), remark)


def _resident_pairs(device: torch.device, side: int | None) -> PairSource:
    """Pairs from frames on `device`, which are cropped to `side` pixels each way."""
    data, tables = frames_of("Pong"), ResidentTables(device, inf, print)

    def resident(owner: object, name: str, num_rows: int, read: Reader) -> Reader:
        return tables.reader(owner, name, num_rows, lambda rows: read(rows)[..., :side, :side])

    data.resident = resident  # type: ignore[method-assign]
    return data.pair_source("train")


def _batch_seconds(source: PairSource, device: torch.device) -> float:
    loader = TrainingLoader(source, _BATCH_SIZE, key=[0])
    seconds = median_seconds(lambda: deque(islice(loader, _BATCHES), maxlen=1), device, repeats=5)
    return seconds / min(_BATCHES, len(loader))


def _bookkeeping(device: torch.device) -> list[Row]:
    views = torch.zeros(2, 1, device=device)
    batches = repeat((views, views))  # A loader that costs nothing.
    fast = FastPath(bf16=False, tf32=False, compile=False)  # They affect only the loss.
    cases = {
        "": (_EmptyModule, None),
        "with FastPath": (_EmptyMethod, fast),
        "by default": (_EmptyMethod, None),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(_ROUNDS):  # In turns, so that a change in the machine's load hits all alike.
        for name, (make, plugin) in cases.items():
            seconds[name].append(step_seconds(make(), batches, device, _STEPS, 10, plugin))
    empty = np.array(seconds.pop(""))
    rows = []
    for name, times in seconds.items():
        ratio = float(np.median(times / empty))  # Each ratio is from one round.
        remark = f"{ratio:.2f}× the step of an empty LightningModule"
        baseline = float(np.median(empty))
        rows.append(Row(f"Step around the loss, {name}", ratio * baseline, baseline, remark))
    return rows
