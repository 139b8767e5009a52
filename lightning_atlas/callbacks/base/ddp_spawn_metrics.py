"""Keeping `ddp_spawn` and `ddp_notebook` from hanging when they return many metrics.

Rank 0 returns its metrics through a pipe, which Lightning reads only after every process has
ended. If the metrics overfill the pipe, rank 0 blocks for ever.
"""

import io
import pickle
from typing import Any

import torch
from lightning import Trainer

from lightning_atlas import compat
from lightning_atlas.errors import InputError, warn

_PIPE_BYTES = 60_000  # A pipe holds 65,536 bytes, and Lightning sends a little other data.


def fit_metrics_into_pipe(trainer: Trainer, stage: str) -> None:
    """Drop the most detailed of `trainer.callback_metrics` until the rest can be returned."""
    if not compat.trains_in_copies(trainer.strategy):
        return
    metrics: dict[str, Any] = trainer.callback_metrics
    # `validate` and `test` return every metric as well, as a float that takes far less room.
    returned = {} if stage == "fit" else dict.fromkeys(metrics, 0.0)
    room = _PIPE_BYTES - len(pickle.dumps(returned))
    if room < _size({}):
        raise InputError(
            f"A strategy that spawns or forks cannot return {len(metrics):,} metrics. They are in "
            'the loggers. Use strategy="ddp", or log fewer.'
        )
    if _size(metrics) <= room:
        return
    by_importance = sorted(metrics, key=lambda name: (name[-1].isdigit(), name.count("/"), name))
    while (size := _size(metrics)) > room:
        for _ in range(max(len(metrics) * (size - room) // size, 1)):
            del metrics[by_importance.pop()]
    if trainer.is_global_zero:
        warn(
            trainer,
            "A strategy that spawns or forks cannot return this many metrics, so the most detailed "
            'are left out of trainer.callback_metrics. Read the loggers, or use strategy="ddp".',
        )


def _size(metrics: dict[str, Any]) -> int:
    file = io.BytesIO()
    torch.save(metrics, file)
    return file.tell()
