"""What is known about a run, and how it goes into a checkpoint and a summary."""

import os
import platform
import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from importlib.metadata import version
from math import isfinite
from numbers import Real
from time import perf_counter
from typing import Any

import torch
from lightning import Trainer

from lightning_atlas import __version__
from lightning_atlas.contracts import HasBudget
from lightning_atlas.gpu.fast_path import fast_path_of
from lightning_atlas.reporting.findings import HasFindings
from lightning_atlas.reporting.provenance import Stage, other_data, other_training
from lightning_atlas.reporting.result_tables import main_metrics
from lightning_atlas.runs.python_settings import plain
from lightning_atlas.runs.resume import RUN_FORMAT, Change, Origin
from lightning_atlas.runs.training_history import (
    flat_settings,
    run_ended_at,
    stage_of,
    training_from_notes,
    unknown_training,
)

_BUDGET = ("steps", "global_batch_size", "training_seconds")


@dataclass
class RunRecord:
    """The last value of every metric, and the budget that the weights have had. None is unknown."""

    recipe: str = ""
    seed: int | None = None
    steps: int | None = None
    global_batch_size: int | None = None
    training_seconds: float = 0.0
    started: float = field(default_factory=perf_counter)
    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    weights: str | None = None
    """A digest of the weights that were scored."""
    training: dict[str, Any] = field(
        default_factory=lambda: {"seed": None, "is_final": False, "stages": []}
    )
    """The seed and the stages that made the weights, and whether training ended with them."""
    scored_on: Stage = field(default_factory=dict)
    difference_errors: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Only a run of the command line has these.
    commands: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    # A run from Python has these in place of a config, `val/` and `test/` names, and metrics.csv.
    observed: dict[str, Any] = field(default_factory=dict)
    splits: dict[str, dict[str, float]] = field(default_factory=dict)
    curves: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def of_command(
        cls,
        recipe: str,
        command: str,
        settings: dict[str, Any],
        origin: Origin | None,
        changes: list[Change],
    ) -> "RunRecord":
        """`changes` are how `settings` differ from those of `origin`, the checkpoint to load."""
        seed = settings.get("seed_everything")
        record = cls(recipe, seed, steps=0, commands=[command], settings=settings)
        record.scored_on = stage_of(flat_settings(settings))
        if origin:
            record.training = unknown_training(origin.steps)
            if origin.commands:
                trained = flat_settings(origin.settings)
                record.training = training_from_notes(trained, origin.notes, origin.steps)
            record.training["is_final"] |= run_ended_at(origin.path, origin.steps)
            record.steps, record.notes = origin.steps, list(origin.notes)
            record.commands = [*origin.commands, command]
            if changes:
                record.notes.append(f"After step {origin.steps}: {'; '.join(map(str, changes))}.")
        return record

    def inherit(self, earlier: Mapping[str, Any]) -> None:
        """`earlier` is a summary, or what `saved` put into a checkpoint."""
        names = ("seed", "metrics", "observed", "splits", "curves", "training", "scored_on")
        vars(self).update({name: deepcopy(earlier[name]) for name in names if name in earlier})
        self.difference_errors = dict(earlier.get("difference_errors", {}))

    def load_training(self, saved: Mapping[str, Any]) -> None:
        """For a command: prefer the checkpoint's own record to the one rebuilt from its notes."""
        if "training" in saved:
            is_final = saved["training"]["is_final"] or self.training["is_final"]
            self.training = deepcopy(saved["training"]) | {"is_final": is_final}

    def begin_stage(self) -> None:
        """Call it at a run's first training step. The data is the one that will be scored."""
        stages, stage = self.training["stages"], self.scored_on
        if not stages:
            self.training["seed"] = self.seed
        elif not other_data(stages[-1], stage) and not other_training(stages[-1], stage):
            stages.pop()
        stages.append(stage | {"until_step": self.steps})

    def drop_scores(self, split: str) -> None:
        for name in self.splits.pop(split, {}):
            self.difference_errors.pop(f"{split}/{name}", None)
            for prefix in (f"{split}/", f"{split}_"):
                self.metrics.pop(prefix + name, None)

    def add_losses(self, trainer: Trainer, outputs: Any) -> None:
        """Extend the training curves. `outputs` is what `training_step` returned."""
        losses = numbers_in(trainer.callback_metrics, r"train/loss(/.*)?")
        returned = numbers_in(outputs if isinstance(outputs, dict) else {"loss": outputs}, "loss")
        if returned:  # Lightning has divided it by the number of accumulated batches.
            losses["train/loss"] = returned["loss"] * trainer.accumulate_grad_batches
        for name, value in losses.items():
            if isfinite(value):
                self.curves.setdefault(name, {})[str(trainer.global_step)] = value

    def add_scores(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Keep what a validation or a test logged, whether or not its names say the split."""
        split = "test" if trainer.testing else "val"
        scores = {re.sub(f"^{split}[/_]", "", n): v for n, v in scores.items() if isfinite(v)}
        self.splits[split] = scores
        drawn = {"loss", *main_metrics(scores, True), *main_metrics(scores, False)}
        for name, value in scores.items():
            if trainer.state.fn == "fit" and name.removeprefix("untrained/") in drawn:
                self.curves.setdefault(f"val/{name}", {})[str(trainer.global_step)] = value

    def add_errors(self, trainer: Any) -> None:
        """Keep the standard errors of the validation or test that has just ended."""
        prefix = "test/" if trainer.testing else "val/"
        errors = {k: v for k, v in self.difference_errors.items() if not k.startswith(prefix)}
        for callback in trainer.callbacks:
            errors |= getattr(getattr(callback, "findings", None), "difference_errors", {})
        self.difference_errors = errors

    def budget(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _BUDGET}

    def load_budget(self, budget: Mapping[str, Any]) -> None:
        vars(self).update({name: budget[name] for name in _BUDGET if budget.get(name) is not None})

    def saved(self) -> dict[str, Any]:
        """What a checkpoint holds beside the budget."""
        names = ("recipe", "commands", "settings", "metrics", "notes", "seed")
        record = {name: getattr(self, name) for name in names}
        record |= deepcopy({"training": self.training, "scored_on": self.scored_on})
        return {"format": RUN_FORMAT} | record | self._python_entries()

    def summary(self, trainer: Trainer) -> dict[str, Any]:
        model, data = trainer.lightning_module, getattr(trainer, "datamodule", None)
        sources = [model, *trainer.callbacks]  # type: ignore[attr-defined]
        found = [source.findings for source in sources if isinstance(source, HasFindings)]
        broken = [name for name, value in self.metrics.items() if not isfinite(value)]
        warnings = [message for findings in found for message in findings.warnings]
        data_budget = dict(data.budget()) if isinstance(data, HasBudget) else {}
        warnings += data_budget.pop("split_warnings", [])
        if broken:
            warnings.append(f"Not finite, and left out of the summary: {', '.join(broken)}.")
        notes = self.notes + [note for findings in found for note in findings.notes]
        budget = self.budget() | {"seconds": perf_counter() - self.started}
        if self.steps is None:
            budget["training_seconds"] = None
        return {
            "recipe": self.recipe or type(model).__name__,
            "command": self.commands[-1] if self.commands else "",
            "earlier_commands": self.commands[:-1],
            "seed": self.seed,
            "weights": self.weights,
            "training": self.training,
            "scored_on": self.scored_on,
            "metrics": {n: v for n, v in sorted(self.metrics.items()) if n not in broken},
            "difference_errors": self.difference_errors,
            "method": type(model).__name__,
            "model": plain(dict(model.hparams)),
            "data_module": "DataLoader" if data is None else type(data).__name__,
            "data": data_budget,
            "budget": budget,
            "notes": list(dict.fromkeys(notes)),
            "warnings": list(dict.fromkeys(warnings)),
            "tables": {name: rows for f in found for name, rows in f.tables.items()},
            "versions": _versions(),
            "hardware": _hardware(trainer),
        } | self._python_entries()

    def _python_entries(self) -> dict[str, Any]:
        names = () if self.commands else ("observed", "splits", "curves")
        return {name: getattr(self, name) for name in names}


def numbers_in(metrics: Mapping[str, Any], pattern: str = "(?s).*") -> dict[str, float]:
    """The scalars whose names match. Reading one from a GPU waits for it, so ask for few."""
    return {
        name: float(value.detach() if torch.is_tensor(value) else value)
        for name, value in metrics.items()
        if re.fullmatch(pattern, name)
        and (isinstance(value, Real) or (torch.is_tensor(value) and value.numel() == 1))
    }


def data_fingerprint(trainer: Trainer) -> str | None:
    """Only data at a path has one here: collected or generated data differs from seed to seed."""
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, HasBudget) and getattr(data, "path", None) and not hasattr(data, "game"):
        return data.budget().get("fingerprint")
    return None


def is_end_of_training(trainer: Trainer) -> bool:
    epochs = trainer.current_epoch + trainer.is_last_batch
    is_last_epoch = 0 <= (-1 if trainer.max_epochs is None else trainer.max_epochs) <= epochs
    return trainer.should_stop or is_last_epoch or trainer.global_step == trainer.max_steps


def global_batch_size(trainer: Trainer) -> int | None:
    for source in (trainer.train_dataloader, getattr(trainer, "datamodule", None)):
        if type(size := getattr(source, "batch_size", None)) is int:
            return size * trainer.world_size * trainer.accumulate_grad_batches
    return None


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
