"""Gathering what a run's summary needs from its Trainer."""

import os
import platform
from importlib.metadata import version
from math import isfinite
from time import perf_counter
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_atlas import __version__
from lightning_atlas.contracts import HasBudget
from lightning_atlas.gpu.fast_path import fast_path_of
from lightning_atlas.reporting.findings import HasFindings
from lightning_atlas.runs.resume import RUN_FORMAT, RUN_KEY, Change, Origin


class RunRecord(Callback):
    """Remembers the last value of every metric, and the budget that the weights have had.

    Args:
        origin: The checkpoint that the command starts from.
        changes: How the command's `settings` differ from that checkpoint's.
    """

    def __init__(
        self,
        recipe: str,
        command: str,
        settings: dict[str, Any],
        origin: Origin | None,
        changes: list[Change],
    ) -> None:
        self.recipe, self.settings, self._origin = recipe, settings, origin
        self.commands = [*(origin.commands if origin else ()), command]
        self.notes = list(origin.notes if origin else ())
        if origin and changes:
            self.notes.append(f"After step {origin.steps}: {'; '.join(map(str, changes))}.")
        self.metrics: dict[str, float] = {}
        self.steps = 0
        self.global_batch_size: int | None = None
        self.training_seconds = 0.0
        self._started = self._step_started = perf_counter()

    def state_dict(self) -> dict[str, Any]:
        names = ("steps", "global_batch_size", "training_seconds")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._keep_metrics(trainer, pl_module)
        names = ("recipe", "commands", "settings", "metrics", "notes")
        checkpoint[RUN_KEY] = {"format": RUN_FORMAT} | {name: getattr(self, name) for name in names}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._origin:
            self.metrics = dict(self._origin.metrics)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if batch_size := getattr(_datamodule(trainer), "batch_size", None):
            batches = trainer.world_size * trainer.accumulate_grad_batches
            self.global_batch_size = batch_size * batches
        self._step_started = perf_counter()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.steps = trainer.global_step
        self.training_seconds += perf_counter() - self._step_started
        self._step_started = perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._keep_metrics(trainer, pl_module)
        self._step_started = perf_counter()

    def _keep_metrics(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}

    on_train_end = on_test_end = _keep_metrics

    def summary(self, trainer: Trainer) -> dict[str, Any]:
        model, data = trainer.lightning_module, _datamodule(trainer)
        found = [c.findings for c in trainer.callbacks if isinstance(c, HasFindings)]  # type: ignore[attr-defined]
        broken = [name for name, value in self.metrics.items() if not isfinite(value)]
        warnings = [message for findings in found for message in findings.warnings]
        if broken:
            warnings.append(f"Not finite, and left out of the summary: {', '.join(broken)}.")
        notes = self.notes + [note for findings in found for note in findings.notes]
        return {
            "recipe": self.recipe,
            "command": self.commands[-1],
            "earlier_commands": self.commands[:-1],
            "seed": self.settings.get("seed_everything"),
            "metrics": {n: v for n, v in sorted(self.metrics.items()) if n not in broken},
            "method": type(model).__name__,
            "model": dict(model.hparams),
            "data_module": type(data).__name__,
            "data": data.budget() if isinstance(data, HasBudget) else {},
            "budget": self.state_dict() | {"seconds": perf_counter() - self._started},
            "notes": list(dict.fromkeys(notes)),
            "warnings": list(dict.fromkeys(warnings)),
            "tables": {name: rows for f in found for name, rows in f.tables.items()},
            "versions": _versions(),
            "hardware": _hardware(trainer),
        }


def _datamodule(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)


def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "lightning", "numpy", "ale-py")}
    return {"lightning-atlas": __version__, "python": platform.python_version(), **libraries}


def _hardware(trainer: Trainer) -> dict[str, Any]:
    device, fast_path = trainer.strategy.root_device, fast_path_of(trainer)
    parts = {"fast_path": ", ".join(sorted(fast_path.in_use)) or "none"} if fast_path else {}
    return parts | {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": trainer.world_size,
        "precision": trainer.precision,
        "cpu_cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
    }
